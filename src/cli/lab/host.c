#include "cli/lab/host.h"

#include <dirent.h>
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/lab/files.h"
#include "cli/lab/refusal.h"
#include "os/sys.h"

/* Where a mount is put together before it is moved to its place. */
#define STAGE LAB_FOLDER "/stage"

static void keep_namespaces(struct lab *lab, unsigned host)
{
    static const char *const paths[NAMESPACES] = {"/proc/self/ns/net", "/proc/self/ns/uts", "/proc/self/ns/ipc",
                                                  "/proc/self/ns/mnt"};

    for (enum namespace kind = 0; kind < NAMESPACES; kind++) {
        lab->namespaces[host][kind] = open(paths[kind], O_RDONLY | O_CLOEXEC);
        lab_require(lab->namespaces[host][kind] >= 0, "keep a host's namespaces");
    }
    lab->start_folders[host] = open("/proc/self/cwd", O_PATH | O_CLOEXEC);
    lab_require(lab->start_folders[host] >= 0, "keep the current directory");
}

void host_enter_network(const struct lab *lab, unsigned host)
{
    lab_require(setns(lab->namespaces[host][NAMESPACE_NET], CLONE_NEWNET) == 0, "enter a host's network");
}

void host_enter(const struct lab *lab, unsigned host)
{
    for (enum namespace kind = 0; kind < NAMESPACES; kind++)
        lab_require(setns(lab->namespaces[host][kind], 0) == 0, "enter a host");
    /* That has taken us to the root. A folder that we may not search is of no use, so an empty one does as well. */
    lab_require(fchdir(lab->start_folders[host]) == 0 || chdir(LAB_EMPTY) == 0, "enter the current directory");
}

static void share_state(struct lab *lab)
{
    int fd = open(LAB_STATE, O_RDWR | O_CREAT | O_CLOEXEC, 0644);

    lab_require(fd >= 0 && ftruncate(fd, sizeof *lab->state) == 0, "write the lab's state");
    lab->state = mmap(NULL, sizeof *lab->state, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    lab_require(lab->state != MAP_FAILED, "write the lab's state");
    close(fd);
    lab->state->hosts = lab->hosts;
    lab->state->rails = lab->rails;
}

static void name_hosts(const struct lab *lab)
{
    FILE *file = begin_file(LAB_FOLDER "/hosts", 0644);

    fputs("127.0.0.1 localhost\n::1 localhost ip6-localhost\n", file);
    for (unsigned host = 1; host <= lab->hosts; host++) {
        fprintf(file, "10.77.0.%u host%u host%u-rail0\n", host, host, host);
        for (unsigned rail = 1; rail < lab->rails; rail++)
            fprintf(file, "10.77.%u.%u host%u-rail%u\n", rail, host, host, rail);
    }
    end_file(file);
    bind_over(LAB_FOLDER "/hosts", "/etc/hosts");
}

/* A resolver that is reached by a file, as nscd and systemd's are, would answer from the machine's own network. */
static void resolve_by_file_only(void)
{
    FILE *old = fopen("/etc/nsswitch.conf", "re"), *file = begin_file(LAB_FOLDER "/nsswitch.conf", 0644);
    char *line = NULL;

    fputs("hosts: files\n", file);
    for (size_t size = 0; old && getline(&line, &size, old) > 0;)
        if (strncmp(line + strspn(line, " \t"), "hosts", strlen("hosts")) != 0)
            fputs(line, file);
    free(line);
    if (old)
        fclose(old);
    end_file(file);
    bind_over(LAB_FOLDER "/nsswitch.conf", "/etc/nsswitch.conf");
    bind_over("/dev/null", "/var/run/nscd/socket");
}

static void install_commands(void)
{
    char self[PATH_MAX];

    make_folder(LAB_BIN);
    lab_require(realpath("/proc/self/exe", self) && symlink(self, LAB_UROCE) == 0, "put uroce on the lab's PATH");
    write_file(LAB_BIN "/ssh", 0755, "#!/bin/sh\nexec " LAB_UROCE " lab-ssh \"$@\"\n");
}

void hosts_prepare(struct lab *lab)
{
    /* What the machine mounts later, as an automounter does, still appears here. */
    lab_require(mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) == 0, "mount anything for the lab");
    mount_again("proc", "/proc");
    mount_tmpfs("/dev/shm");
    make_folder(LAB_FOLDER);
    make_folder(LAB_FOLDER "/tmp");
    make_folder(STAGE);
    lab_require(mkdir(LAB_EMPTY, 0555) == 0, "make a folder for the lab");
    share_state(lab);
    name_hosts(lab);
    resolve_by_file_only();
    install_commands();
    keep_namespaces(lab, SWITCH);
}

static void move_stage(const char *target)
{
    lab_require(mount(STAGE, target, NULL, MS_MOVE, NULL) == 0, "move a mount for the lab");
}

/* A fresh sysfs shows our interfaces. Nothing can be added to it, so /sys/class becomes a tmpfs of its folders. */
static void mount_sysfs(void)
{
    bind_over("/sys/fs", STAGE);
    mount_again("sysfs", "/sys");
    move_stage("/sys/fs");

    DIR *classes = opendir("/sys/class");
    lab_require(classes, "read /sys/class");
    mount_tmpfs(STAGE);
    for (const struct dirent *entry; (entry = readdir(classes));) {
        if (entry->d_name[0] == '.' || strstr(entry->d_name, "infiniband"))
            continue;
        char *source = format_text("/sys/class/%s", entry->d_name), *target = format_text(STAGE "/%s", entry->d_name);
        make_folder(target);
        bind_over(source, target);
        free(source);
        free(target);
    }
    closedir(classes);
    chmod(STAGE, 0755);
    move_stage("/sys/class");
}

static void mount_shared_memory(void)
{
    mount_tmpfs(STAGE);
    make_folder(STAGE "/.uroce-lab");
    lab_require(mount(LAB_FOLDER, STAGE "/.uroce-lab", NULL, MS_BIND, NULL) == 0, "mount the lab's folder");
    move_stage("/dev/shm");
}

/* Takes over `text`. */
static void replace_file(const char *target, char *text)
{
    write_file(LAB_FOLDER "/new", 0444, "%s\n", text);
    bind_over(LAB_FOLDER "/new", target);
    unlink(LAB_FOLDER "/new");
    free(text);
}

/* UCX and MPI take processes with one boot ID to be on one machine, and then go round the device. */
static void give_identity(unsigned host)
{
    char *name = format_text("host%u", host), *temporary = format_text(LAB_FOLDER "/tmp/%s", name);
    unsigned long long high = sys_random(), low = sys_random();

    lab_require(sethostname(name, strlen(name)) == 0, "name a host");
    replace_file("/etc/hostname", name);
    replace_file("/etc/machine-id", format_text("%016llx%016llx", low, high));
    replace_file("/proc/sys/kernel/random/boot_id",
                 format_text("%08llx-%04llx-%04llx-%04llx-%012llx", high >> 32, high >> 16 & 0xffff, high & 0xffff,
                             low >> 48, low & 0xffffffffffff));
    make_folder(temporary);
    chmod(temporary, 01777);
    free(temporary);
}

void host_create(struct lab *lab, unsigned host)
{
    host_enter(lab, SWITCH);
    lab_require(unshare(CLONE_NEWNET | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWNS) == 0, "make a host's namespaces");
    keep_namespaces(lab, host);
    give_identity(host);
    mount_sysfs();
    mount_shared_memory();
}
