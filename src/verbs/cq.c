/* The life of completion queues and channels. */
#include "verbs/cq.h"

#include <stdlib.h>

#include "link/link.h"
#include "verbs/cq_events.h"
#include "verbs/pinning.h"
#include "verbs/placement.h"
#include "verbs/profile.h"
#include "verbs/unpolled.h"

enum {
    KNOWN_FIELDS =
        IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
    KNOWN_FLAGS = IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN,
    SMALLEST_CQE = 32, /* bytes, of the cards that are imitated */
};

static int destroy_channel(struct object *object)
{
    return device_destroy_comp_channel(&CONTAINER_OF(object, struct channel, object)->ibv);
}

static void inherit_channel(struct object *object)
{
    event_queue_renew(&CONTAINER_OF(object, struct channel, object)->events);
}

static int destroy_cq(struct object *object)
{
    return device_destroy_cq(&CONTAINER_OF(object, struct cq, object)->ibv);
}

static void inherit_cq(struct object *object)
{
    struct cq *cq = CONTAINER_OF(object, struct cq, object);
    lock_reset(&cq->lock);
    lock_reset(&cq->batch_lock);
    cq->event_slot = NULL;
    cq->events_taken = 0;
    cq_leave_shards(cq);
    cq->async_events.acknowledged = cq->async_events.delivered;
    cq->completion_events.acknowledged = cq->completion_events.delivered;
}

static const struct object_class channel_class = {"completion channel", OBJECT_CHANNEL, LIMIT_CQ, destroy_channel,
                                                  inherit_channel};
static const struct object_class cq_class = {"completion queue", OBJECT_CQ, LIMIT_CQ, destroy_cq, inherit_cq};

struct ibv_comp_channel *device_create_comp_channel(struct ibv_context *context)
{
    CONTROL_SCOPE();
    struct channel *channel = OBJECT_NEW(struct channel, &channel_class, context);
    if (!channel)
        return NULL;
    errno = event_queue_open(&channel->events);
    if (errno) {
        OBJECT_DELETE(channel);
        return NULL;
    }
    channel->events.find_event = channel_find_event;
    channel->sleeper = unpolled_new_sleeper();
    channel->ibv = (struct ibv_comp_channel){context, channel->events.socket.program_fd, 0};
    return &channel->ibv;
}

int device_destroy_comp_channel(struct ibv_comp_channel *ibv)
{
    CONTROL_SCOPE();
    struct channel *channel = channel_of(ibv);

    if (object_check(ibv, OBJECT_CHANNEL, "ibv_destroy_comp_channel"))
        return errno;
    if (object_check_unused(&channel->object, "ibv_destroy_comp_channel"))
        return EBUSY;
    event_queue_close(&channel->events);
    free(channel->sleeper);
    OBJECT_DELETE(channel);
    return 0;
}

int device_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
    struct sleeper *sleeper = channel_of(channel)->sleeper;

    if (sleeper)
        unpolled_note_sleep(sleeper);
    struct ibv_cq *element = event_get(&channel_of(channel)->events, &(uint8_t){0});
    if (sleeper)
        unpolled_note_wake(sleeper, element);
    if (!element)
        return -1;
    cq_note_event(cq_of(element));
    *cq = element;
    *cq_context = element->cq_context;
    return 0;
}

void device_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
    if (cq->channel)
        event_acknowledge(&channel_of(cq->channel)->events, &cq_of(cq)->completion_events, count);
}

static int check_size(int64_t entries, const char *verb)
{
    uint64_t limit = profile_get(PROFILE_MAX_CQE);

    if (entries >= 1 && profile_is_on())
        return profile_check_limit(verb, "cqe", (uint64_t)entries, PROFILE_MAX_CQE);
    if (entries >= 1 && (uint64_t)entries <= limit)
        return 0;
    return refuse(EINVAL, verb, "cqe is %lld, but must be 1 to %d", (long long)entries, (int)limit);
}

static uint32_t capacity_for(uint32_t entries)
{
    switch (profile_get(PROFILE_CQ_ROUNDING)) {
    case CQ_EXACT:
        return entries;
    case CQ_TWICE_PLUS_ONE:
        return MIN(2 * entries + 1, (uint32_t)profile_get(PROFILE_MAX_CQE));
    default:
        return round_up_power_of_two(entries + 1) - 1;
    }
}

/* Moves the entries to a new ring. Returns 0 or the errno that it has set. */
static int resize(struct cq *cq, uint32_t entries, const char *verb)
{
    uint32_t capacity = capacity_for(entries), slots = round_up_power_of_two(capacity + 1);
    size_t charged = profile_get(PROFILE_RINGS_ARE_PINNED) ? (size_t)capacity * SMALLEST_CQE : 0;
    struct queue_memory memory;

    if (charged && memlock_charge(charged, verb))
        return errno;
    if (!queue_memory_alloc(&memory, cq->parent, slots * sizeof(struct cq_entry))) {
        memlock_release(charged);
        return ENOMEM;
    }
    cq_lock(cq);
    bool fits = cq->count <= entries;
    if (fits) {
        struct queue_memory old = cq->memory;
        size_t old_charge = cq->charged;
        struct cq_entry *ring = memory.bytes;
        for (uint32_t i = 0; i < cq->count; i++)
            ring[i] = cq->entries[(cq->first + i) & cq->mask];
        cq->memory = memory;
        cq->entries = ring;
        cq->first = 0;
        cq->mask = slots - 1;
        cq->capacity = capacity;
        cq->ibv.cqe = (int)capacity;
        cq->charged = charged;
        memory = old;
        charged = old_charge;
    }
    lock_give(&cq->lock);
    queue_memory_free(&memory);
    memlock_release(charged);
    return fits ? 0 : refuse(EINVAL, verb, "the queue holds more than %u completions", entries);
}

int device_resize_cq(struct ibv_cq *cq, int entries)
{
    if (object_check(cq, OBJECT_CQ, "ibv_resize_cq") || check_size(entries, "ibv_resize_cq"))
        return errno;
    return resize(cq_of(cq), (uint32_t)entries, "ibv_resize_cq");
}

static int check_attributes(struct ibv_context *context, const struct ibv_cq_init_attr_ex *attr, uint32_t flags)
{
    const char *verb = "ibv_create_cq";

    if (check_size((int32_t)attr->cqe, verb))
        return EINVAL;
    if (attr->comp_vector >= COMPLETION_VECTORS)
        return refuse(EINVAL, verb, "comp_vector must be below %d", COMPLETION_VECTORS);
    if (attr->channel && object_check(attr->channel, OBJECT_CHANNEL, verb))
        return errno;
    if (attr->channel && attr->channel->context != context)
        return refuse(EINVAL, verb, "the channel belongs to another context");
    if (attr->comp_mask & ~(uint32_t)(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD) ||
        (attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_PD && !attr->parent_domain))
        return refuse(EINVAL, verb, "comp_mask %#x is not valid", attr->comp_mask);
    if (attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_PD && object_check(attr->parent_domain, OBJECT_PD, verb))
        return errno;
    if (attr->wc_flags & ~(uint64_t)KNOWN_FIELDS)
        return refuse(EOPNOTSUPP, verb, "wc_flags %#llx are not supported",
                      attr->wc_flags & ~(unsigned long long)KNOWN_FIELDS);
    if (flags & ~(uint32_t)KNOWN_FLAGS)
        return refuse(EOPNOTSUPP, verb, "flags %#x are not supported", flags & ~(uint32_t)KNOWN_FLAGS);
    return 0;
}

static void observe(struct cq *cq)
{
    cq->checked = settings()->check;
    cq->observed = cq->checked || profile_is_on();
    cq->notifies_on_arm = profile_get(PROFILE_EVENT_ON_ARM);
    cq->error_completion = (uint8_t)profile_get(PROFILE_ERROR_COMPLETION);
    cq->short_receive_status = (uint8_t)profile_get(PROFILE_SHORT_RECEIVE_STATUS);
    unpolled_follow(cq);
}

static struct ibv_cq_ex *create(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
    CONTROL_SCOPE();
    static unsigned created;
    uint32_t flags = attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS ? attr->flags : 0;

    struct cq *cq = check_attributes(context, attr, flags) ? NULL : OBJECT_NEW(struct cq, &cq_class, context);
    if (!cq)
        return NULL;
    cq->parent = attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_PD ? pd_of(attr->parent_domain) : NULL;
    if (resize(cq, attr->cqe, "ibv_create_cq")) {
        OBJECT_DELETE(cq);
        return NULL;
    }
    cq->ibv.context = context;
    cq->ibv.channel = attr->channel;
    cq->ibv.cq_context = attr->cq_context;
    cq->ibv.handle = cq->object.handle;
    cq->ignores_overrun = flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN;
    cq->timestamps = attr->wc_flags & ~(uint64_t)IBV_WC_STANDARD_FLAGS;
    observe(cq);
    cq->vector = (uint8_t)attr->comp_vector;
    cq->shards = 1;
    cq->tx_queue = created++ % LINK_TX_QUEUES;
    cq->async_events.element = cq->completion_events.element = &cq->ibv;
    cq_set_polling_operations(&cq->extended);
    if (cq->parent)
        cq->parent->object.users++;
    if (attr->channel)
        attr->channel->refcnt = (int)++channel_of(attr->channel)->object.users;
    return &cq->extended;
}

struct ibv_cq_ex *cq_create_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
    return profile_require("ibv_create_cq_ex", PROFILE_EXTENDED_CQ) ? NULL : create(context, attr);
}

struct ibv_cq *device_create_cq(struct ibv_context *context, int entries, void *cq_context,
                                struct ibv_comp_channel *channel, int vector)
{
    struct ibv_cq_init_attr_ex attr = {
        .cqe = (uint32_t)entries, .cq_context = cq_context, .channel = channel, .comp_vector = (uint32_t)vector};
    return ibv_cq_ex_to_cq(create(context, &attr));
}

int device_destroy_cq(struct ibv_cq *ibv)
{
    if (object_check(ibv, OBJECT_CQ, "ibv_destroy_cq"))
        return errno;
    struct cq *cq = cq_of(ibv);
    struct context *context = cq->object.context;

    control_lock();
    int error = object_check_unused(&cq->object, "ibv_destroy_cq");
    control_unlock();
    if (error)
        return error;
    cq_close_event_slot(cq);
    event_source_retire(&context->async, &cq->async_events, !context->closing);
    if (ibv->channel)
        event_source_retire(&channel_of(ibv->channel)->events, &cq->completion_events, !context->closing);
    cq_close_event_slot(cq);

    CONTROL_SCOPE();
    if (ibv->channel)
        ibv->channel->refcnt = (int)--channel_of(ibv->channel)->object.users;
    queue_memory_free(&cq->memory);
    memlock_release(cq->charged);
    free(cq->purged);
    LIST_EACH (struct late_bytes, late, &cq->late_bytes, node)
        free(late);
    unpolled_forget(cq);
    cq_leave_shards(cq);
    if (cq->parent)
        cq->parent->object.users--;
    OBJECT_DELETE(cq);
    return 0;
}
