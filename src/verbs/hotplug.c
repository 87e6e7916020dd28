#include "verbs/hotplug.h"

#include <stdlib.h>

#include "diag/explain.h"
#include "diag/trace.h"
#include "os/log.h"
#include "verbs/adapter.h"
#include "verbs/qp.h"

/* A device that has been added again. It is never freed, because programs keep the pointer. */
struct listing {
    struct ibv_device ibv;
    uint8_t private_to_libibverbs[sizeof((struct device *)NULL)->private_to_libibverbs];
    struct device *device;
    uint32_t kernel_index;
    struct listing *older;
};

/* By the device's index. Written under the control lock. */
static struct {
    struct listing *_Atomic listing; /* NULL until it is added again */
    _Atomic bool removed;
    bool failed;
} states[MAX_DEVICES];

static _Atomic bool has_failed_contexts;
static const struct device_client *client;

bool device_is_present(const struct device *device)
{
    return !states[device->port.index].removed;
}

bool device_has_failed(const struct device *device)
{
    return states[device->port.index].failed;
}

bool hotplug_has_failed_contexts(void)
{
    return has_failed_contexts;
}

uint32_t device_kernel_index(const struct device *device)
{
    const struct listing *listing = states[device->port.index].listing;
    return listing ? listing->kernel_index : device->port.index;
}

unsigned present_device_count(void)
{
    unsigned count = 0;

    for (unsigned i = 0; i < device_count(); i++)
        count += device_is_present(device_at(i));
    return count;
}

struct device *present_device_at(unsigned position)
{
    for (unsigned i = 0; i < device_count(); i++)
        if (device_is_present(device_at(i)) && position-- == 0)
            return device_at(i);
    return device_at(0);
}

struct ibv_device *device_listing(struct device *device)
{
    struct listing *listing = states[device->port.index].listing;
    return listing ? &listing->ibv : &device->ibv;
}

struct device *device_of_listing(struct ibv_device *ibv)
{
    for (unsigned i = 0; i < device_count(); i++)
        if (ibv == &device_at(i)->ibv)
            return device_at(i);
    return CONTAINER_OF(ibv, struct listing, ibv)->device;
}

uint32_t listing_kernel_index(struct ibv_device *ibv)
{
    const struct device *device = device_of_listing(ibv);
    return ibv == &device->ibv ? device->port.index : CONTAINER_OF(ibv, struct listing, ibv)->kernel_index;
}

/* The QP raises no event of its own, since the device's stands for them all. */
static void flush_qp(struct verbs_qp *vqp)
{
    struct qp *qp = &vqp->engine.qp;

    worker_lock(adapter_worker());
    lock_take(&vqp->engine.lock);
    if (qp->state != IBV_QPS_RESET && qp->state != IBV_QPS_ERR) {
        trace_state(qp, IBV_QPS_ERR);
        explain_transition(&vqp->diag, IBV_QPS_ERR);
        engine_qp_modify(&vqp->engine, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE, NULL, NULL);
    }
    lock_give(&vqp->engine.lock);
    worker_unlock(adapter_worker());
}

/* DEVICE_FATAL comes after the flush, and from a driver that has gone it is the last event. */
static void fail_context(struct context *context, enum context_health health)
{
    if (context->health >= health)
        return;
    context->health = health;
    has_failed_contexts = true;
    LIST_EACH (struct object, object, &context->objects, node)
        if (object->class->kind == OBJECT_QP)
            flush_qp(CONTAINER_OF(object, struct verbs_qp, object));
    event_raise(&context->async, &context->port_events, IBV_EVENT_DEVICE_FATAL);
    if (health != CONTEXT_DISASSOCIATED)
        return;
    event_queue_end(&context->async, false);
    LIST_EACH (struct object, object, &context->objects, node)
        if (object->class->kind == OBJECT_CHANNEL)
            event_queue_end(&CONTAINER_OF(object, struct channel, object)->events, true);
}

void hotplug_fail(struct device *device)
{
    log_print(LOG_WARN, "%s has failed: the failure was injected by `uroce fault`", device->ibv.name);
    states[device->port.index].failed = true;
    LIST_EACH (struct context, context, &device->contexts, node)
        fail_context(context, CONTEXT_FAILED);
}

void hotplug_remove(struct device *device)
{
    log_print(LOG_WARN, "%s has been removed: the removal was injected by `uroce fault`", device->ibv.name);
    /* First, while the device can still tell the peers. */
    if (client)
        client->remove(device);
    states[device->port.index].removed = true;
    LIST_EACH (struct context, context, &device->contexts, node)
        fail_context(context, CONTEXT_DISASSOCIATED);
}

int hotplug_add(struct device *device)
{
    static uint32_t additions;
    struct listing *listing = calloc(1, sizeof *listing);

    if (!listing)
        return ENOMEM;
    if (device_is_present(device))
        hotplug_remove(device);
    listing->ibv = device->ibv;
    listing->device = device;
    listing->older = states[device->port.index].listing;
    listing->kernel_index = device_count() + additions++;
    states[device->port.index].listing = listing;
    states[device->port.index].failed = false;
    states[device->port.index].removed = false;
    log_print(LOG_INFO, "%s has been added", device->ibv.name);
    return 0;
}

void hotplug_set_client(const struct device_client *new_client)
{
    client = new_client;
}

void hotplug_interfaces_changed(void)
{
    if (client)
        client->interfaces_changed();
}
