#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/finding.h"
#include "cli/launch.h"
#include "cli/machine.h"
#include "cli/probe.h"
#include "os/log.h"
#include "wire/frame.h"

enum { AMPLE_BUFFER = 4 << 20 };

extern const struct command doctor_command;

static bool check_mtu(const struct netdev *netdev)
{
    unsigned mtu = frame_largest_mtu(settings()->link, netdev->mtu);
    if (!mtu)
        return finding(VERDICT_FAIL, "MTU", "%u is too small for any RDMA packet; run 'ip link set %s mtu 1500'",
                       netdev->mtu, netdev->name);
    bool largest = mtu == MAX_MTU;
    return finding(largest ? VERDICT_OK : VERDICT_NOTE, "MTU", "%u, for an RDMA MTU of %u%s", netdev->mtu, mtu,
                   largest ? "" : "; 9000 along the whole path would be faster");
}

static bool check_interface(const char *name)
{
    struct netdev netdev;
    problem_text problem;
    if (!machine_has_interface(name, &netdev, problem) || !machine_interface_is_ready(&netdev, problem))
        return finding(VERDICT_FAIL, "interface", "%s", problem);
    finding(VERDICT_OK, "interface", "%s is up, and %s is %s%s", name,
            settings()->adapter ? "its first address" : "GID 0", gid_text(&netdev.gids[0]).text,
            netdev.loopback ? "; to reach other hosts, use --netdev" : "");
    bool fits = check_mtu(&netdev);
    if (!machine_port_is_usable(&netdev, problem))
        return finding(VERDICT_FAIL, "port", "%s", problem);
    struct ucred broker;
    if (machine_find_broker(&broker))
        finding(VERDICT_OK, "port", "UDP %u is held by a uroce broker, process %d", settings()->port, broker.pid);
    else
        finding(VERDICT_OK, "port", "UDP %u is free", settings()->port);
    return fits;
}

/* Asks a socket, because a container may not show net.core.rmem_max. The kernel reports twice what it granted. */
static void check_socket_buffers(void)
{
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), size = (int)settings()->receive_buffer ?: INT_MAX / 2;
    if (setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &size, sizeof size) < 0 ||
        getsockopt(fd, SOL_SOCKET, SO_RCVBUF, &size, &(socklen_t){sizeof size}) < 0)
        finding(VERDICT_NOTE, "buffers", "cannot size a UDP socket's buffer: %m");
    else if (size / 2 >= AMPLE_BUFFER)
        finding(VERDICT_OK, "buffers", "a socket may buffer %d KiB", size / 2 / 1024);
    else
        finding(VERDICT_NOTE, "buffers",
                "a socket may buffer only %d KiB; 'sysctl net.core.rmem_max=%d' makes UDP faster", size / 2 / 1024,
                AMPLE_BUFFER);
    close(fd);
}

/* The file is called libibverbs.so.1.ABI.RELEASE.PATCH. */
static int report_if_libibverbs(struct dl_phdr_info *object, size_t size, void *unused)
{
    char path[PATH_MAX], release[16];
    if (!strstr(object->dlpi_name, "libibverbs.so") || !realpath(object->dlpi_name, path))
        return 0;
    if (sscanf(strrchr(path, '/'), "/libibverbs.so.1.%*u.%15s", release) == 1)
        return finding(VERDICT_OK, "rdma-core", "version %s, from %s", release, path);
    return finding(VERDICT_NOTE, "rdma-core", "the name of %s does not give its version", path);
}

/* Runs one of our own commands under the preload, without its output. */
static bool succeeds(const char *command)
{
    pid_t child = fork();
    if (child == 0) {
        dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDOUT_FILENO);
        launch_self(command);
        _exit(EXIT_FAILURE);
    }
    int status;
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

static bool check_machine(void)
{
    bool usable = true;
    for (unsigned i = 0; i < settings()->netdev_count; i++)
        usable &= check_interface(settings()->netdevs[i]);
    check_socket_buffers();
    dl_iterate_phdr(report_if_libibverbs, NULL);
    if (!usable)
        return finding(VERDICT_FAIL, "transfer", "not tried; mend the failures above first");
    if (!succeeds("transfer"))
        return finding(VERDICT_FAIL, "transfer", "failed; 'uroce demo --log debug' shows more");
    finding(VERDICT_OK, "transfer", "SEND, WRITE and READ between two processes delivered every byte");
    if (!succeeds("connect"))
        return finding(VERDICT_FAIL, "rdma_cm", "failed; 'uroce doctor --log debug' shows more");
    return finding(VERDICT_OK, "rdma_cm", "librdmacm made a connection, and ended it");
}

static int doctor(int argc, char **argv)
{
    bool listens = false;
    while (command_next_option(&doctor_command, argc, argv) == 'l')
        listens = true;
    int allowed = listens ? 0 : 1;
    if (argc - optind > allowed)
        command_usage_error(&doctor_command, "unexpected argument '%s'", argv[optind + allowed]);
    if (listens) {
        probe_listen();
        return EXIT_FAILURE;
    }
    return (optind < argc ? probe_peer(argv[optind]) : check_machine()) ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command doctor_command = {
    .name = "doctor",
    .arguments = "[OPTIONS] [PEER | --listen]",
    .summary = "Check this machine, or the path to another, and say what to do",
    .help = "  --listen              answer 'uroce doctor PEER', on every interface unless --netdev is given\n",
    .options = (const struct option[]){{"listen", no_argument, NULL, 'l'}, {0}},
    .settings = "netdev wire port group link log",
    .main = doctor,
};
