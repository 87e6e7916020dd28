/* Carries out the requests of protocol.h. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/lab/files.h"
#include "cli/lab/host.h"
#include "cli/lab/job.h"
#include "cli/lab/network.h"
#include "cli/lab/protocol.h"
#include "cli/lab/sysfs.h"
#include "diag/inspection.h"
#include "fabric/local.h"
#include "os/descriptor.h"

/* What grows with the square of the lab's size, or takes a process, waits for the first command on a host. */
static void run(const struct lab *lab, int connection, unsigned host)
{
    host_enter(lab, host);
    int lock = lock_path("/sys/class");
    if (!sysfs_copy_exists()) {
        network_add_neighbours(lab, host);
        sysfs_copy_write();
    }
    close(lock);
    job_serve(connection, host);
}

static void set_ports(const struct lab *lab, const struct lab_request *request)
{
    for (unsigned rail = 0; rail < lab->rails; rail++) {
        if (!(request->rails & 1U << rail))
            continue;
        network_set_port(lab, request->host, rail, !request->down);
        lab->state->down[request->host][rail] = request->down;
    }
    host_enter(lab, request->host);
    int lock = lock_path("/sys/class");
    if (sysfs_copy_exists())
        sysfs_copy_write();
    close(lock);
}

static void set_cuts(const struct lab *lab, const struct lab_request *request)
{
    const uint8_t *side = request->side;

    for (unsigned host = 1; host <= lab->hosts; host++) {
        bool changed = false;
        for (unsigned peer = 1; peer <= lab->hosts; peer++) {
            bool *cut = &lab->state->cut[host][peer];
            bool parted = side[host] && side[peer] && side[host] != side[peer];
            bool wanted = request->operation == LAB_PARTITION && (*cut || parted);
            changed |= *cut != wanted;
            *cut = wanted;
        }
        if (changed)
            network_filter(lab, host);
    }
}

static void change_links(const struct lab *lab, int connection, const struct lab_request *request)
{
    int lock = lock_path(LAB_STATE);

    (request->operation == LAB_PORT ? set_ports : set_cuts)(lab, request);
    close(lock);
    lab_send(connection, "", 1, -1);
}

static void list_processes(int connection)
{
    struct listeners found;

    errno = inspection_find(&found);
    require(!errno, "list a host's processes");
    for (size_t i = 0; i < found.count; i++)
        lab_send(connection, &found.items[i], sizeof *found.items, -1);
    lab_send(connection, &(struct listener){0}, sizeof(struct listener), -1);
    free(found.items);
}

static void connect_to_process(int connection, const struct listener *listener)
{
    struct lab_connected reply = {0};
    int fd = inspection_connect(listener, &reply.owner);

    reply.error = fd < 0 ? errno : 0;
    lab_send(connection, &reply, sizeof reply, fd);
    descriptor_close(fd);
}

void lab_serve(const struct lab *lab, int connection)
{
    struct lab_request request;
    int errors;

    for (;;) {
        if (local_receive(connection, &request, sizeof request, &errors) != sizeof request || request.host > lab->hosts)
            _exit(EXIT_SUCCESS);
        if (errors >= 0)
            dup3(errors, STDERR_FILENO, O_CLOEXEC);
        descriptor_close(errors);
        host_enter_network(lab, request.host);
        if (request.operation == LAB_RUN)
            run(lab, connection, request.host);
        else if (request.operation == LAB_LIST)
            list_processes(connection);
        else if (request.operation == LAB_CONNECT)
            connect_to_process(connection, &request.listener);
        else
            change_links(lab, connection, &request);
    }
}
