#include "diag/resources.h"

#include <errno.h>
#include <stdlib.h>

#include "fabric/local.h"
#include "os/descriptor.h"
#include "os/log.h"
#include "os/sys.h"

/* For each reply. A process that is stopped, as in a debugger, costs this much. */
enum { REPLY_TIMEOUT_SECONDS = 2 };

bool resources_add(struct resources *list, const struct resource *resource)
{
    if (list->count == list->capacity) {
        size_t capacity = 2 * list->capacity + 1;
        struct resource *items = reallocarray(list->items, capacity, sizeof *items);
        if (!items)
            return false;
        list->items = items;
        list->capacity = capacity;
    }
    list->items[list->count++] = *resource;
    return true;
}

/* Returns 0 or an errno: ECONNRESET if the process has ended. */
static int exchange(int fd, const struct inspection_request *request, struct inspection_reply *reply)
{
    struct timespec timeout = {.tv_sec = REPLY_TIMEOUT_SECONDS};
    int ready;

    if (local_send(fd, request, sizeof *request - 1, -1))
        return ECONNRESET;
    do
        ready = sys_ppoll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, &timeout);
    while (ready < 0 && errno == EINTR);
    if (ready <= 0)
        return ETIMEDOUT;
    memset(reply, 0, sizeof *reply);
    if (local_receive(fd, reply, sizeof *reply, NULL) <= 0)
        return ECONNRESET;
    if (reply->version != INSPECTION_VERSION || reply->count > RESOURCES_PER_REPLY)
        return EPROTO;
    return reply->refusal[0] ? ENOMEM : 0;
}

static int ask(int fd, pid_t pid, const char *interface, struct inspection_reply *reply, struct resources *list)
{
    struct inspection_request request = {.version = INSPECTION_VERSION, .question = INSPECT_RESOURCES};

    memcpy(request.text, interface, IF_NAMESIZE);
    do {
        int error = exchange(fd, &request, reply);
        if (error)
            return error;
        for (struct resource *resource = reply->resources; resource < reply->resources + reply->count; resource++) {
            if (resource->kind >= RESOURCE_KINDS)
                return EPROTO;
            resource->pid = pid;
            if (!resources_add(list, resource))
                return ENOMEM;
        }
        request.number = reply->next;
    } while (reply->count == RESOURCES_PER_REPLY);
    return 0;
}

/* A process that cannot be asked is left out. Returns an errno only if the whole list is in doubt. */
static int add_process(const struct listener *listener, const char *interface, struct inspection_reply *reply,
                       struct resources *list)
{
    struct ucred peer;
    size_t count = list->count;

    int fd = inspection_connect(listener, &peer);
    if (fd < 0)
        return errno == ECONNREFUSED || errno == EACCES || errno == EAGAIN ? 0 : errno;
    /* Linux too leaves out processes that have no ID in this PID namespace. */
    int error = peer.pid ? ask(fd, peer.pid, interface, reply, list) : 0;
    descriptor_close(fd);
    if (error)
        list->count = count;
    if (error == ETIMEDOUT)
        log_print(LOG_WARN, "process %d is stopped or does not answer, so its resources are left out", peer.pid);
    if (error == EPROTO)
        log_print(LOG_WARN, "process %d runs another version of uroce, so its resources are left out", peer.pid);
    return error == ENOMEM ? ENOMEM : 0;
}

int resources_of_fabric(const char *interface, struct resources *list)
{
    struct listeners listeners;

    int error = inspection_find(&listeners);
    if (error)
        return error;
    struct inspection_reply *reply = malloc(sizeof *reply);
    if (!reply)
        error = ENOMEM;
    for (size_t i = 0; i < listeners.count && !error; i++)
        if (listeners.items[i].port == settings()->port)
            error = add_process(&listeners.items[i], interface, reply, list);
    free(reply);
    free(listeners.items);
    return error;
}
