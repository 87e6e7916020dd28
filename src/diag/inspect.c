#include "diag/inspect.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "fabric/control_socket.h"
#include "fabric/local.h"
#include "link/fault/stage.h"
#include "os/control.h"
#include "os/descriptor.h"
#include "os/log.h"

enum { MAX_CLIENTS = 32 };

static struct worker *worker;
static const struct inspect_ops *owner;

/* A newcomer takes the place of the oldest, so clients that stall cannot keep others out. */
static struct client {
    struct watch watch;
    uint64_t serial; /* 0 in a free entry */
    struct resources snapshot;
} clients[MAX_CLIENTS];
static uint64_t serial;

#define REFUSE(reply, ...) ((void)snprintf((reply)->refusal, sizeof(reply)->refusal, __VA_ARGS__))

/* The next QP from `*index` on, or NULL. QPs may come and go between calls, so their numbers keep the place. */
static struct engine_qp *next_qp(uint32_t *index)
{
    for (uint32_t first = (uint32_t)worker->config.slot << 16; first && *index < QP_NUMBERS;) {
        struct engine_qp *eqp = worker_find_qp(worker, first | (*index)++);
        if (eqp)
            return eqp;
    }
    *index = QP_NUMBERS;
    return NULL;
}

static void report_qp(struct qp_report *report, struct engine_qp *eqp)
{
    const struct qp *qp = &eqp->qp;

    lock_take(&eqp->lock);
    report->number = qp->number;
    report->ordinal = eqp->route.qp_ordinal;
    report->device = (uint8_t)eqp->port->index;
    report->type = (uint8_t)qp->type;
    report->state = (uint8_t)qp->state;
    report->mtu = qp->mtu;
    report->connected = eqp->peer;
    report->peer_number = qp->attr.dest_qp_num;
    report->address = qp->path.source;
    report->peer_address = qp->path.destination;
    report->shared_memory = link_is_shared(&eqp->route);
    report->peer_is_local = link_is_local(&eqp->route) || owner->has_address(&qp->path.destination);
    report->sends = qp->sq.posted - qp->sq.released;
    report->max_sends = qp->sq.ring.max_wr;
    report->has_receive_queue = !qp->shares_receives && qp->service != SERVICE_XRC;
    report->receives = receive_queue_count(&qp->rq);
    report->max_receives = qp->rq.ring.max_wr;
    memcpy(report->counters, eqp->counters, sizeof report->counters);
    lock_give(&eqp->lock);
}

static void report_process(struct process_report *report)
{
    report->slot = worker->config.slot;
    report->format = (uint8_t)settings()->link;
    snprintf(report->faults, sizeof report->faults, "%s", stage_faults(&worker->links));
    owner->report_devices(report);

    uint32_t index = 0;
    for (struct engine_qp *eqp; (eqp = next_qp(&index));) {
        lock_take(&eqp->lock);
        for (enum counter counter = 0; counter < COUNTER_COUNT; counter++)
            report->devices[eqp->port->index].counters[counter] += eqp->counters[counter];
        lock_give(&eqp->lock);
    }
}

static void set_faults(const char *text, struct inspection_reply *reply)
{
    struct fault_error error;

    if (!stage_set_faults(&worker->links, text, &error))
        REFUSE(reply, "%s", error.text);
    else if (stage_faults(&worker->links)[0])
        log_print(LOG_INFO, "injecting faults: %s", stage_faults(&worker->links));
}

static bool fail_qp(struct engine_qp *eqp)
{
    worker_lock(worker);
    lock_take(&eqp->lock);
    bool alive = eqp->qp.state != IBV_QPS_RESET && eqp->qp.state != IBV_QPS_ERR;
    qp_fail(&eqp->qp, CAUSE_FORCED);
    lock_give(&eqp->lock);
    worker_unlock(worker);
    return alive;
}

static void fail_all_qps(struct inspection_reply *reply)
{
    uint32_t index = 0;

    for (struct engine_qp *eqp; (eqp = next_qp(&index));)
        if (fail_qp(eqp))
            reply->count++;
}

static void fail_one_qp(uint32_t number, struct inspection_reply *reply)
{
    struct engine_qp *eqp = worker_find_qp(worker, number);

    if (!eqp)
        REFUSE(reply, "it has no QP %#x; 'uroce stat' lists its QPs", number);
    else if (fail_qp(eqp))
        reply->count = 1;
    else
        REFUSE(reply, "QP %#x is in RESET or ERR already", number);
}

static void drop_snapshot(struct client *client)
{
    free(client->snapshot.items);
    client->snapshot = (struct resources){0};
}

static bool take_snapshot(struct client *client, const char *interface)
{
    drop_snapshot(client);
    return owner->list_resources(interface, &client->snapshot);
}

static void report_resources(struct client *client, const struct inspection_request *request,
                             struct inspection_reply *reply)
{
    if (request->number == 0 && !take_snapshot(client, request->text)) {
        REFUSE(reply, "it is out of memory");
        return;
    }
    reply->next = request->number;
    while (reply->count < RESOURCES_PER_REPLY && reply->next < client->snapshot.count)
        reply->resources[reply->count++] = client->snapshot.items[reply->next++];
}

/* Returns the size of the reply. */
static size_t answer(struct client *client, const struct inspection_request *request, struct inspection_reply *reply)
{
    switch (request->question) {
    case INSPECT_QPS:
        reply->next = request->number;
        for (struct engine_qp *eqp; reply->count < QPS_PER_REPLY && (eqp = next_qp(&reply->next));)
            report_qp(&reply->qps[reply->count++], eqp);
        return offsetof(struct inspection_reply, qps) + reply->count * sizeof *reply->qps;
    case INSPECT_RESOURCES:
        report_resources(client, request, reply);
        return offsetof(struct inspection_reply, resources) + reply->count * sizeof *reply->resources;
    case INSPECT_SET_FAULTS:
        set_faults(request->text, reply);
        break;
    case INSPECT_PORT_DOWN:
    case INSPECT_PORT_UP:
    case INSPECT_FAIL_DEVICE:
    case INSPECT_REMOVE_DEVICE:
    case INSPECT_ADD_DEVICE:
        owner->change_devices(request, reply);
        break;
    case INSPECT_FAIL_QP:
        if (request->number)
            fail_one_qp(request->number, reply);
        else
            fail_all_qps(reply);
        break;
    default:
        break;
    }
    report_process(&reply->process);
    return offsetof(struct inspection_reply, process) + sizeof reply->process;
}

static void close_client(struct client *client)
{
    watch_close(&client->watch);
    drop_snapshot(client);
    client->serial = 0;
}

static void serve(struct watch *watch)
{
    struct client *client = CONTAINER_OF(watch, struct client, watch);
    struct inspection_request request = {0};

    ssize_t size = local_receive(watch->fd, &request, sizeof request - 1, NULL);
    if (size < 0 && errno == EAGAIN)
        return;
    bool sent = false;
    /* A client that gave up, while we were stopped, has told its user that nothing was done. */
    bool is_waiting = size > 0 && !local_is_hung_up(watch->fd);
    struct inspection_reply *reply = is_waiting ? calloc(1, sizeof *reply) : NULL;
    if (reply) {
        reply->version = INSPECTION_VERSION;
        size_t used = request.version == INSPECTION_VERSION ? answer(client, &request, reply) : sizeof reply->version;
        sent = local_send(watch->fd, reply, used, -1) == 0;
        free(reply);
    }
    if (!sent)
        close_client(client);
}

static void add_client(int fd, const void *body, size_t size, int passed)
{
    struct client *client = clients;

    descriptor_close(passed);
    for (struct client *other = clients; other < clients + MAX_CLIENTS; other++)
        if (other->serial < client->serial)
            client = other;
    if (client->serial)
        close_client(client);
    *client = (struct client){.watch = {fd, serve}, .serial = ++serial};
    if (watch_add(&client->watch))
        close_client(client);
}

void inspect_start(struct worker *inspected, const struct inspect_ops *ops)
{
    worker = inspected;
    owner = ops;
    for (struct client *client = clients; client < clients + MAX_CLIENTS; client++)
        drop_snapshot(client);
    memset(clients, 0, sizeof clients);
    control_socket_handle(CONTROL_INSPECT, add_client);
}
