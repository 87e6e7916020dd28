#include "cli/lab/processes.h"

#include <errno.h>
#include <stdlib.h>

#include "cli/command.h"
#include "cli/lab/protocol.h"

static int ask(const struct lab_request *request)
{
    static int connection = -1;

    if (connection < 0)
        connection = lab_connect();
    lab_ask(connection, request);
    return connection;
}

int host_find_processes(unsigned host, struct listeners *found)
{
    if (!host)
        return inspection_find(found);

    int connection = ask(&(struct lab_request){.operation = LAB_LIST, .host = host});
    for (*found = (struct listeners){0};; found->count++) {
        found->items = reallocarray(found->items, found->count + 1, sizeof *found->items);
        require(found->items, "list a host's processes");
        lab_receive(connection, &found->items[found->count], sizeof *found->items, NULL);
        if (!found->items[found->count].port)
            return 0;
    }
}

int host_connect_to_process(unsigned host, const struct listener *listener, struct ucred *owner)
{
    struct lab_connected reply;
    int fd;

    if (!host)
        return inspection_connect(listener, owner);
    lab_receive(ask(&(struct lab_request){.operation = LAB_CONNECT, .host = host, .listener = *listener}), &reply,
                sizeof reply, &fd);
    if (owner)
        *owner = reply.owner;
    errno = reply.error ?: EMFILE;
    return fd;
}
