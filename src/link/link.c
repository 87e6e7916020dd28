/* Passes each call on to the links that have an operation for it. */
#include "link/link.h"

#include <assert.h>
#include <errno.h>

#include "os/descriptor.h"

enum { ALL_TX_QUEUES = (1 << LINK_TX_QUEUES) - 1 };

/* Declares `item` and visits each link that has the operation, in order of preference. */
#define EACH_LINK_WITH(operation, item, links)                                                                         \
    for (struct link *const *at = (links)->list, *const *end = at + link_count(links), *item;                          \
         at < end && (item = *at, true); at++)                                                                         \
        if (item->ops->operation)

/* The TX queues that this thread has added to. `links` is only compared, so it may have gone. */
static _Thread_local struct {
    const struct links *links;
    unsigned tx_queues;
} unflushed;

static unsigned link_count(const struct links *links)
{
    return atomic_load_explicit(&links->count, memory_order_acquire);
}

static void reset_all_but_stage(struct links *links, link_receiver *receiver)
{
    memset(links, 0, offsetof(struct links, recorder));
    links->receiver = receiver;
    links->loop.fd = -1;
}

void links_init(struct links *links, link_receiver *receiver)
{
    reset_all_but_stage(links, receiver);
    memset(&links->recorder, 0, sizeof links->recorder);
    stage_init(&links->stage);
}

void links_add(struct links *links, struct link *link, const struct link_ops *ops)
{
    unsigned count = link_count(links);

    assert(count < LINK_MAX_LINKS && ops->find_channel && ops->capacity && ops->send);
    *link = (struct link){.ops = ops, .links = links};
    links->list[count] = link;
    atomic_store_explicit(&links->count, count + 1, memory_order_release);
}

void link_serve(struct links *links, enum control_request request, int connection, const void *body, size_t size,
                int passed)
{
    EACH_LINK_WITH (serve, link, links) {
        if (link->ops->request == request) {
            link->ops->serve(link, connection, body, size, passed);
            return;
        }
    }
    descriptor_close(connection);
    descriptor_close(passed);
}

void links_before_fork(struct links *links)
{
    stage_before_fork(links);
    EACH_LINK_WITH (before_fork, link, links)
        link->ops->before_fork(link);
}

void links_after_fork(struct links *links, bool in_child)
{
    if (in_child)
        reset_all_but_stage(links, links->receiver);
    EACH_LINK_WITH (after_fork_in_parent, link, links)
        link->ops->after_fork_in_parent(link);
    stage_after_fork(links, in_child);
}

struct port *link_find_port(const struct links *links, const struct gid *address)
{
    unsigned count = atomic_load_explicit(&links->address_count, memory_order_acquire);

    for (unsigned i = 0; i < count; i++)
        if (gid_equal(&links->addresses[i].gid, address))
            return links->addresses[i].port;
    return NULL;
}

int link_add_address(struct links *links, struct port *port, const struct gid *address, unsigned scope)
{
    unsigned count = links->address_count;
    bool is_new = !link_find_port(links, address);

    if (is_new && count == LINK_MAX_ADDRESSES)
        return ENOMEM;
    if (is_new)
        recorder_add_address(links, address);
    EACH_LINK_WITH (add_address, link, links) {
        int error = link->ops->add_address(link, port, address, scope);
        if (error)
            return error;
    }
    if (is_new) {
        links->addresses[count] = (struct local_address){*address, port};
        atomic_store_explicit(&links->address_count, count + 1, memory_order_release);
    }
    return 0;
}

int link_join_group(struct links *links, struct port *port, const struct gid *group, unsigned scope)
{
    EACH_LINK_WITH (join_group, link, links) {
        int error = link->ops->join_group(link, port, group, scope);
        if (error)
            return error;
    }
    return 0;
}

void link_leave_group(struct links *links, struct port *port, const struct gid *group)
{
    EACH_LINK_WITH (leave_group, link, links)
        link->ops->leave_group(link, port, group);
}

void link_move_groups(struct links *links, struct port *port, unsigned scope)
{
    EACH_LINK_WITH (move_groups, link, links)
        link->ops->move_groups(link, port, scope);
}

bool link_prepare(struct links *links, const struct path *path, unsigned scope)
{
    bool took_events = false;

    EACH_LINK_WITH (prepare, link, links)
        took_events |= link->ops->prepare(link, path, scope);
    return took_events;
}

bool link_find_route(struct links *links, struct link_route *route, const struct path *path, uint32_t dest_qp)
{
    struct link_channel *channel = NULL;
    unsigned found = 0;

    route->links = links;
    route->position = 0;
    EACH_LINK_WITH (find_channel, link, links) {
        channel = link->ops->find_channel(link, path, qpn_slot(dest_qp));
        if (channel)
            route->channels[found++] = channel;
    }
    while (found < LINK_MAX_LINKS)
        route->channels[found++] = NULL;
    return channel;
}

void link_copy_route(struct link_route *to, const struct link_route *from)
{
    struct link_route copy = {.links = from->links,
                              .tx_queue = to->tx_queue,
                              .shard = to->shard,
                              .broker_record = to->broker_record,
                              .ring_record = to->ring_record,
                              .qp_number = to->qp_number,
                              .qp_ordinal = to->qp_ordinal};

    memcpy(copy.channels, from->channels, sizeof copy.channels);
    *to = copy;
}

static bool is_connected(const struct link_channel *channel)
{
    const struct link_ops *ops = channel->link->ops;
    return !ops->is_connected || ops->is_connected(channel);
}

struct link_channel *link_current_channel(const struct link_route *route)
{
    for (unsigned i = 0; i < LINK_MAX_LINKS && route->channels[i]; i++)
        if (is_connected(route->channels[i]))
            return route->channels[i];
    return NULL;
}

bool link_is_local(const struct link_route *route)
{
    return route->channels[0] && route->channels[0]->link->ops->shared;
}

bool link_is_shared(const struct link_route *route)
{
    return link_is_local(route) && is_connected(route->channels[0]);
}

uint32_t link_capacity(const struct link_route *route)
{
    const struct link_channel *channel = link_current_channel(route);
    return channel ? channel->link->ops->capacity(channel) : 0;
}

const struct packet *link_take_held_ack(struct link_route *route, struct packet *ack)
{
    bool held = route->ack_state == ACK_HELD;

    route->ack_state = ACK_NOT_HELD;
    return held && packet_parse(ack, route->ack, sizeof route->ack) == PARSE_OK ? ack : NULL;
}

int link_send_unstaged(struct link_route *route, const struct path *path, const struct packet *run,
                       const struct span *payload)
{
    assert(route->tx_queue < LINK_TX_QUEUES);
    if (route->ack_state == ACK_TO_BE_HELD && run->opcode == OPCODE_ACKNOWLEDGE) {
        packet_build(route->ack, run);
        route->ack_state = ACK_HELD;
        return 1;
    }
    for (unsigned i = 0; i < LINK_MAX_LINKS && route->channels[i]; i++) {
        struct link_channel *channel = route->channels[i];
        int taken = channel->link->ops->send(channel, route, path, run, payload);
        if (taken != LINK_NOT_CONNECTED)
            return taken;
    }
    return (int)packet_count(run); /* lost */
}

static bool is_staged(const struct link_route *route)
{
    return route->links && stage_is_on(route->links);
}

int link_send(struct link_route *route, const struct path *path, const struct packet *run, const struct span *payload)
{
    return is_staged(route) ? stage_send(route, path, run, payload) : link_send_unstaged(route, path, run, payload);
}

void link_hold_ack(struct link_route *route)
{
    assert(route->ack_state == ACK_NOT_HELD);
    if (!is_staged(route))
        route->ack_state = ACK_TO_BE_HELD;
}

bool link_release_ack(struct link_route *route, const struct path *path)
{
    static const struct span nothing;
    struct packet ack;

    return !link_take_held_ack(route, &ack) || link_send_unstaged(route, path, &ack, &nothing) != 0;
}

void link_note_unflushed(struct links *links, unsigned tx_queue)
{
    if (!unflushed.tx_queues)
        unflushed.links = links;
    if (unflushed.links == links)
        unflushed.tx_queues |= 1U << tx_queue;
    else
        atomic_fetch_or(&links->unflushed, 1U << tx_queue);
}

static bool has_unflushed_for_all(const struct links *links)
{
    return atomic_load_explicit(&links->unflushed, memory_order_relaxed);
}

bool link_has_unflushed(const struct links *links)
{
    return (unflushed.tx_queues && unflushed.links == links) || has_unflushed_for_all(links);
}

static unsigned take_unflushed(struct links *links)
{
    unsigned tx_queues = has_unflushed_for_all(links) ? atomic_exchange(&links->unflushed, 0) : 0;

    if (unflushed.links == links) {
        tx_queues |= unflushed.tx_queues;
        unflushed.tx_queues = 0;
    }
    return tx_queues;
}

static bool flush(struct links *links, unsigned tx_queues, const struct timespec *limit)
{
    bool any = false;

    EACH_LINK_WITH (flush, link, links)
        any |= link->ops->flush(link, tx_queues, limit);
    return any;
}

void link_flush(struct links *links)
{
    if (link_has_unflushed(links))
        flush(links, take_unflushed(links), NULL);
}

bool link_flush_all(struct links *links, const struct timespec *limit)
{
    take_unflushed(links);
    return flush(links, ALL_TX_QUEUES, limit);
}

void link_settle(struct link_route *route)
{
    if (route->links)
        flush(route->links, 1U << route->tx_queue, NULL);
}

enum silence_cause link_explain_silence(const struct link_route *route, const struct path *path, uint32_t dest_qp,
                                        uint64_t heard_at, uint64_t now)
{
    struct link_channel *channel = link_current_channel(route);

    if (!channel || !channel->link->ops->explain_silence)
        return SILENCE_UNEXPLAINED;
    return channel->link->ops->explain_silence(channel, route, path, qpn_slot(dest_qp), heard_at, now);
}

unsigned link_receive(struct links *links, uint64_t now)
{
    unsigned taken = 0;

    if (stage_is_on(links))
        stage_release(links, now);
    EACH_LINK_WITH (receive, link, links)
        taken += link->ops->receive(link, now);
    return taken;
}

unsigned link_receive_shard(struct links *links, unsigned shard, bool *needs_worker, uint64_t now)
{
    return links->list[0]->ops->receive_shard(links->list[0], shard, needs_worker, now);
}

unsigned link_drain(struct links *links, uint64_t now)
{
    unsigned taken = 0;

    EACH_LINK_WITH (drain, link, links)
        taken += link->ops->drain(link, now);
    return taken;
}

void link_pause(struct links *links, uint32_t qp_number, bool paused)
{
    EACH_LINK_WITH (pause, link, links)
        link->ops->pause(link, qp_number, paused);
}

void link_prepare_ack(struct link_route *route, const struct qp *qp)
{
    EACH_LINK_WITH (prepare_ack, link, route->links)
        if (link->ops->prepare_ack(link, route, qp))
            return;
}

void link_record_ack(struct link_route *route, const struct qp *qp, uint32_t psn, const struct packet *extension_ack)
{
    EACH_LINK_WITH (record_ack, link, route->links)
        if (link->ops->record_ack(link, route, qp, psn, extension_ack))
            return;
}

void link_forget_ack(struct link_route *route)
{
    if (!route->links)
        return;
    EACH_LINK_WITH (forget_ack, link, route->links)
        link->ops->forget_ack(link, route);
}

bool link_take_recorded_ack(const struct link_route *route, uint32_t *psn)
{
    struct link_channel *channel = route->channels[0];

    return channel && channel->link->ops->take_recorded_ack &&
           channel->link->ops->take_recorded_ack(channel, route->qp_number, psn);
}

void link_offer_events(struct links *links, uint32_t qp_number, struct event_slot *const slots[2])
{
    EACH_LINK_WITH (offer_events, link, links)
        link->ops->offer_events(link, qp_number, slots);
}

void link_withdraw_events(struct links *links, uint32_t qp_number)
{
    _Atomic uint8_t *slots = links->event_slots.table->qps[qp_number % EVENT_TABLE_QPS];

    slots[0] = slots[1] = 0;
}

bool link_is_polled(struct links *links, uint64_t now)
{
    EACH_LINK_WITH (receive, link, links)
        if (!link->ops->peek && (!link->ops->is_polled || link->ops->is_polled(link, now)))
            return true;
    return false;
}

uint64_t link_tidy(struct links *links, uint64_t now)
{
    uint64_t next = event_slots_check(&links->event_slots, now);

    EACH_LINK_WITH (tidy, link, links)
        next = MIN(next, link->ops->tidy(link, now));
    return next;
}

int link_prepare_sleep(struct links *links, struct pollfd fds[LINK_MAX_DESCRIPTORS], bool listening, uint64_t until)
{
    int count = 1;

    fds[0] = (struct pollfd){.fd = links->loop.fd, .events = POLLIN};
    EACH_LINK_WITH (prepare_sleep, link, links) {
        link->descriptors = link->ops->prepare_sleep(link, fds + count, listening, until);
        if (link->descriptors < 0)
            return -1;
        count += link->descriptors;
    }
    assert(count <= LINK_MAX_DESCRIPTORS);
    return count;
}

void link_wake(struct links *links, const struct pollfd *fds, int count, uint64_t now)
{
    int done = 1;

    if (count <= 0)
        return;
    EACH_LINK_WITH (wake, link, links) {
        link->ops->wake(link, fds + done, link->descriptors, now);
        done += link->descriptors;
    }
    assert(done <= count);
    if (fds[0].revents)
        event_loop_dispatch(&links->loop, EVENT_LOOP_MAX_BATCH);
}
