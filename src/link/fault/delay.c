#include "link/fault/delay.h"

#include <assert.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "link/link.h"

enum { MAX_PACKETS = 8192, MAX_REORDERED = 64 };

/* How long a reordered packet waits for one to overtake it. */
#define REORDER_TIMEOUT MICROSECONDS(250)
#define FULL_LINK_RETRY MICROSECONDS(100)
#define FULL_RING_LIMIT MILLISECONDS(10)

static struct delayed_packet *first_of(const struct list *list)
{
    return LIST_FIRST_ITEM(list, struct delayed_packet, node);
}

struct delayed_packet *delay_allocate(struct delay *delay)
{
    struct delayed_packet *delayed = first_of(&delay->spares);

    if (delayed) {
        list_remove(&delay->spares, &delayed->node);
        return delayed;
    }
    if (delay->allocated == MAX_PACKETS)
        return NULL;
    delayed = malloc(sizeof *delayed);
    if (delayed)
        delay->allocated++;
    return delayed;
}

void delay_free(struct delay *delay, struct delayed_packet *delayed)
{
    /* At the back, the spares would all take turns, and none would stay in the cache. */
    delayed->node = (struct list_node){.next = delay->spares.first, .linked = true};
    *(delay->spares.first ? &delay->spares.first->previous : &delay->spares.last) = &delayed->node;
    delay->spares.first = &delayed->node;
}

/* Builds the frame that UDP carries, or would. Damage spares the headers, so that a capture still decodes. */
static void build_frame(uint8_t frame[MAX_FRAME_SIZE], struct datagram *datagram, const struct delayed_packet *delayed,
                        bool recorded)
{
    struct frame_layout layout = frame_measure(&delayed->path, &delayed->packet);

    *datagram = (struct datagram){delayed->path, link_udp_fields(0), frame, layout.size};
    datagram->path.hop_limit = MAX(delayed->path.hop_limit, 1);
    frame_build(frame, &layout, &delayed->path, &delayed->packet);
    memcpy(frame + layout.payload, delayed->payload, delayed->packet.length);
    frame[layout.bth + BTH_VARIANT_BYTE] |= recorded ? BTH_RECORDED : 0;
    icrc_seal(&delayed->path, &datagram->udp, frame, &layout);
    if (!match_has(&delayed->match, FAULT_CORRUPT))
        return;

    /* One change in 65,536 would pass for another IP ID. Damage must not, so such a bit is put right again. */
    uint32_t length = delayed->packet.dest_qp == QPN_GSI ? 0 : delayed->packet.length;
    for (uint64_t state = delayed->match.noise;;) {
        uint64_t bit = random_next(&state);
        uint8_t *byte = frame + (length ? layout.payload + bit / 8 % length : layout.icrc + bit / 8 % ICRC_SIZE);
        struct udp_fields guess = datagram->udp;
        *byte ^= 1 << bit % 8;
        if (!icrc_check(&delayed->path, &guess, frame, &layout))
            return;
        *byte ^= 1 << bit % 8;
        length = 0;
    }
}

/* False if the link is full. */
static bool transmit(struct link_channel *channel, struct link_route *route, const struct staged_packet *staged)
{
    const struct link_ops *ops = channel->link->ops;

    if (ops->send_staged)
        return ops->send_staged(channel, route, staged);
    return staged->damaged || ops->send(channel, route, staged->path, staged->packet, &staged->payload) != 0;
}

/* A packet is recorded before it goes, so that no answer comes before it in the file. False if the link is full. */
static bool send_once(struct link_route *route, const struct delayed_packet *delayed, const struct fault_match *shown)
{
    struct links *links = route->links;
    struct link_channel *channel = link_current_channel(route);
    if (!channel)
        return true;
    const struct link_ops *ops = channel->link->ops;
    uint8_t frame[MAX_FRAME_SIZE];
    struct datagram datagram;
    char comment[MATCH_TEXT_SIZE];
    struct staged_packet staged = {
        .path = &delayed->path,
        .packet = &delayed->packet,
        .datagram = ops->shared ? NULL : &datagram,
        .recorded = recorder_is_shared_with(links, &delayed->path.destination, delayed->packet.dest_qp),
        .damaged = match_has(&delayed->match, FAULT_CORRUPT)};
    bool must_send = !match_has(shown, FAULT_DROP), recording = recorder_is_on(links);

    span_of_own(&staged.payload, delayed->payload, delayed->packet.length);
    if (must_send && ops->admit_staged && !ops->admit_staged(channel, &delayed->packet)) {
        /* A ring that is nearly full may take the packet all the same, and only trying tells. */
        if (!ops->shared || !transmit(channel, route, &staged))
            return false;
        must_send = false;
    }
    if (!ops->shared || recording)
        build_frame(frame, &datagram, delayed, staged.recorded);
    if (recording)
        recorder_sent(links, &datagram, match_describe(comment, shown));
    if (must_send)
        transmit(channel, route, &staged);
    return true;
}

static bool send_with_duplicate(struct link_route *route, const struct delayed_packet *delayed)
{
    struct fault_match original = delayed->match;

    original.actions &= ~FAULT_BIT(FAULT_DUP);
    if (!send_once(route, delayed, &original))
        return false;
    if (match_has(&delayed->match, FAULT_DUP))
        send_once(route, delayed, &delayed->match);
    return true;
}

static void enqueue(struct delay *delay, struct list *list, struct delayed_packet *delayed, uint64_t due)
{
    delayed->due = due;
    if (!list->first && due < delay->earliest)
        delay->earliest = due;
    list_append(list, &delayed->node);
}

static bool forward(struct delay *delay, struct delayed_packet *delayed, struct link_route *route, uint64_t now)
{
    if (match_has(&delayed->match, FAULT_DELAY)) {
        enqueue(delay, &delay->queues[delayed->match.delay_rule], delayed, now + delayed->match.delay);
        return true;
    }
    if (!send_with_duplicate(route, delayed))
        return false;
    delay_free(delay, delayed);
    return true;
}

static void end_reordering(struct delay *delay, struct delayed_packet *delayed, uint64_t now)
{
    assert(delay->reordered_count > 0);
    list_remove(&delay->reordered, &delayed->node);
    delay->reordered_count--;
    if (!forward(delay, delayed, &delayed->route, now))
        enqueue(delay, &delay->queues[MAX_FAULT_RULES], delayed, now);
}

static struct delayed_packet *find_reordered(struct delay *delay, uint32_t qp_number)
{
    LIST_EACH (struct delayed_packet, delayed, &delay->reordered, node)
        if (delayed->route.qp_number == qp_number)
            return delayed;
    return NULL;
}

bool delay_is_reordering(struct delay *delay, uint32_t qp_number)
{
    return find_reordered(delay, qp_number);
}

void delay_note_passed(struct delay *delay, uint32_t qp_number, uint64_t now)
{
    struct delayed_packet *delayed = find_reordered(delay, qp_number);
    if (delayed)
        end_reordering(delay, delayed, now);
}

bool delay_submit(struct delay *delay, struct delayed_packet *delayed, struct link_route *route, uint64_t now)
{
    bool dropped = match_has(&delayed->match, FAULT_DROP);

    delayed->route = *route;
    if (match_has(&delayed->match, FAULT_REORDER) && !find_reordered(delay, route->qp_number)) {
        if (delay->reordered_count == MAX_REORDERED)
            end_reordering(delay, first_of(&delay->reordered), now);
        delay->reordered_count++;
        enqueue(delay, &delay->reordered, delayed, now + REORDER_TIMEOUT);
        return true;
    }
    delayed->match.actions &= ~FAULT_BIT(FAULT_REORDER);
    if (!forward(delay, delayed, route, now))
        return false;
    if (!dropped)
        delay_note_passed(delay, route->qp_number, now);
    return true;
}

/* The packets behind it may be for other peers, which must not wait for one that has stopped reading its ring. */
static bool has_waited_too_long(const struct delayed_packet *delayed, uint64_t now)
{
    const struct link_channel *channel = link_current_channel(&delayed->route);

    return channel && channel->link->ops->shared && now > delayed->due + FULL_RING_LIMIT;
}

/* Returns when the queue next needs looking at. */
static uint64_t release_queue(struct delay *delay, struct list *queue, uint64_t now, uint64_t until)
{
    LIST_EACH (struct delayed_packet, delayed, queue, node) {
        if (delayed->due > until)
            return delayed->due;
        if (!send_with_duplicate(&delayed->route, delayed) && !has_waited_too_long(delayed, now))
            return now + FULL_LINK_RETRY;
        list_remove(queue, &delayed->node);
        delay_free(delay, delayed);
    }
    return NEVER;
}

void delay_release(struct delay *delay, uint64_t now, uint64_t until)
{
    while (delay->reordered.first && first_of(&delay->reordered)->due <= until)
        end_reordering(delay, first_of(&delay->reordered), now);

    uint64_t next = delay->reordered.first ? first_of(&delay->reordered)->due : NEVER;
    for (size_t i = 0; i < ARRAY_SIZE(delay->queues); i++) {
        uint64_t due = release_queue(delay, &delay->queues[i], now, until);
        next = MIN(next, due);
    }
    delay->earliest = next;
}

uint64_t delay_earliest(const struct delay *delay)
{
    return atomic_load_explicit(&delay->earliest, memory_order_relaxed);
}
