#include "diag/inspect.h"

#include <stdio.h>
#include <stdlib.h>

#include "diag/inspection.h"
#include "diag/resources.h"
#include "fabric/local.h"
#include "fabric/reception.h"
#include "link/fault/stage.h"
#include "os/log.h"
#include "os/sys.h"
#include "verbs/adapter.h"
#include "verbs/qp.h"

enum { MAX_CLIENTS = 32 };

static struct reception reception;
/* A newcomer takes the place of the oldest, so clients that stall cannot keep others out. */
static struct client {
    struct watch watch;
    uint64_t serial; /* 0 in a free entry */
    struct resources snapshot;
} clients[MAX_CLIENTS];
static uint64_t serial;

#define REFUSE(reply, ...) ((void)snprintf((reply)->refusal, sizeof(reply)->refusal, __VA_ARGS__))

/* The next QP from `*index` on, or NULL. QPs may come and go between calls, so their numbers keep the place. */
static struct verbs_qp *next_qp(uint32_t *index)
{
    for (uint32_t first = (uint32_t)fabric_slot() << 16; first && *index < QP_NUMBERS;) {
        struct verbs_qp *vqp = verbs_qp_find(first | (*index)++);
        if (vqp)
            return vqp;
    }
    *index = QP_NUMBERS;
    return NULL;
}

static void report_qp(struct qp_report *report, struct verbs_qp *vqp)
{
    const struct qp *qp = &vqp->engine.qp;

    lock_take(&vqp->engine.lock);
    report->number = qp->number;
    report->ordinal = vqp->engine.route.qp_ordinal;
    report->device = (uint8_t)vqp->device->port.index;
    report->type = (uint8_t)qp->type;
    report->state = (uint8_t)qp->state;
    report->mtu = qp->mtu;
    report->connected = vqp->engine.peer;
    report->peer_number = qp->attr.dest_qp_num;
    report->address = qp->path.source;
    report->peer_address = qp->path.destination;
    report->shared_memory = link_is_shared(&vqp->engine.route);
    report->peer_is_local = link_is_local(&vqp->engine.route) || device_with_gid(&qp->path.destination, NULL);
    report->sends = qp->sq.posted - qp->sq.released;
    report->max_sends = qp->sq.ring.max_wr;
    report->has_receive_queue = !qp->shares_receives && qp->service != SERVICE_XRC;
    report->receives = receive_queue_count(&qp->rq);
    report->max_receives = qp->rq.ring.max_wr;
    memcpy(report->counters, vqp->engine.counters, sizeof report->counters);
    lock_give(&vqp->engine.lock);
}

static void report_process(struct process_report *report)
{
    report->slot = fabric_slot();
    report->format = (uint8_t)settings()->link;
    report->device_count = device_count();
    snprintf(report->faults, sizeof report->faults, "%s", stage_faults(&adapter_worker()->links));
    for (unsigned i = 0; i < device_count(); i++) {
        const struct device *device = device_at(i);
        struct device_report *entry = &report->devices[i];
        snprintf(entry->name, sizeof entry->name, "%.15s", device->ibv.name);
        memcpy(entry->netdev, device->netdev.name, sizeof entry->netdev);
        entry->down = device->port.down;
        entry->forced_down = device->forced_down;
        for (enum counter counter = 0; counter < COUNTER_COUNT; counter++)
            entry->counters[counter] = port_counter(&device->port, counter);
    }
    /* device_counter would go through the QPs once for each counter. */
    uint32_t index = 0;
    for (struct verbs_qp *vqp; (vqp = next_qp(&index));) {
        lock_take(&vqp->engine.lock);
        for (enum counter counter = 0; counter < COUNTER_COUNT; counter++)
            report->devices[vqp->device->port.index].counters[counter] += vqp->engine.counters[counter];
        lock_give(&vqp->engine.lock);
    }
}

static void set_faults(const char *text, struct inspection_reply *reply)
{
    struct fault_error error;

    if (!stage_set_faults(&adapter_worker()->links, text, &error))
        REFUSE(reply, "%s", error.text);
    else if (stage_faults(&adapter_worker()->links)[0])
        log_print(LOG_INFO, "injecting faults: %s", stage_faults(&adapter_worker()->links));
}

static void set_port(const char *name, bool down, struct inspection_reply *reply)
{
    for (unsigned i = 0; i < device_count(); i++) {
        struct device *device = device_at(i);
        if (*name && strcmp(name, device->ibv.name) != 0 && strcmp(name, device->netdev.name) != 0)
            continue;
        device->forced_down = down;
        device_refresh(device);
        reply->count++;
    }
    if (!reply->count)
        REFUSE(reply, "it has no device of that name; 'uroce stat' lists its devices");
}

static bool fail_qp(struct verbs_qp *vqp)
{
    worker_lock(adapter_worker());
    lock_take(&vqp->engine.lock);
    bool alive = vqp->engine.qp.state != IBV_QPS_RESET && vqp->engine.qp.state != IBV_QPS_ERR;
    qp_fail(&vqp->engine.qp, CAUSE_FORCED);
    lock_give(&vqp->engine.lock);
    worker_unlock(adapter_worker());
    return alive;
}

static void fail_qps(uint32_t number, struct inspection_reply *reply)
{
    uint32_t index = 0;
    struct verbs_qp *vqp;

    if (!number) {
        while ((vqp = next_qp(&index)))
            reply->count += fail_qp(vqp);
    } else if (!(vqp = verbs_qp_find(number))) {
        REFUSE(reply, "it has no QP %#x; 'uroce stat' lists its QPs", number);
    } else if (!(reply->count = fail_qp(vqp))) {
        REFUSE(reply, "QP %#x is in RESET or ERR already", number);
    }
}

static void drop_snapshot(struct client *client)
{
    free(client->snapshot.items);
    client->snapshot = (struct resources){0};
}

static bool take_snapshot(struct client *client, const char *interface)
{
    drop_snapshot(client);
    for (unsigned i = 0; i < device_count(); i++)
        if (strcmp(interface, settings()->netdevs[i]) == 0)
            return resources_of_process(device_at(i), &client->snapshot);
    return true;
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
        for (struct verbs_qp *vqp; reply->count < QPS_PER_REPLY && (vqp = next_qp(&reply->next));)
            report_qp(&reply->qps[reply->count++], vqp);
        return offsetof(struct inspection_reply, qps) + reply->count * sizeof *reply->qps;
    case INSPECT_RESOURCES:
        report_resources(client, request, reply);
        return offsetof(struct inspection_reply, resources) + reply->count * sizeof *reply->resources;
    case INSPECT_SET_FAULTS:
        set_faults(request->text, reply);
        break;
    case INSPECT_PORT_DOWN:
    case INSPECT_PORT_UP:
        set_port(request->text, request->question == INSPECT_PORT_DOWN, reply);
        break;
    case INSPECT_FAIL_QP:
        fail_qps(request->number, reply);
        break;
    default:
        break;
    }
    report_process(&reply->process);
    return offsetof(struct inspection_reply, process) + sizeof reply->process;
}

static void dismiss(struct client *client)
{
    watch_close(&client->watch);
    drop_snapshot(client);
    client->serial = 0;
}

static void serve(struct watch *watch)
{
    struct client *client = CONTAINER_OF(watch, struct client, watch);
    struct inspection_request request = {0};
    struct inspection_reply *reply;

    ssize_t size = local_receive(watch->fd, &request, sizeof request - 1, NULL);
    if (size < 0 && errno == EAGAIN)
        return;
    bool sent = false;
    /* A client that gave up, while we were stopped, has told its user that nothing was done. */
    if (size > 0 && !local_is_hung_up(watch->fd) && (reply = calloc(1, sizeof *reply))) {
        reply->version = INSPECTION_VERSION;
        size_t used = request.version == INSPECTION_VERSION ? answer(client, &request, reply) : sizeof reply->version;
        sent = local_send(watch->fd, reply, used, -1) == 0;
        free(reply);
    }
    if (!sent)
        dismiss(client);
}

static void admit(int fd)
{
    struct client *client = clients;
    for (struct client *other = clients; other < clients + MAX_CLIENTS; other++)
        client = other->serial < client->serial ? other : client;
    if (client->serial)
        dismiss(client);
    *client = (struct client){.watch = {fd, serve}, .serial = ++serial};
    if (watch_add(&client->watch))
        dismiss(client);
}

void inspect_listen(void)
{
    char name[48];

    for (struct client *client = clients; client < clients + MAX_CLIENTS; client++)
        drop_snapshot(client);
    memset(clients, 0, sizeof clients);
    snprintf(name, sizeof name, INSPECTION_NAME "%d.%x", getpid(), (uint32_t)sys_random());
    reception_open(&reception, name, admit);
}
