#include "link/fault/delay.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "link/capture/recorder.h"
#include "link/shm/shm.h"
#include "link/udp/udp.h"

enum { MAX_PARCELS = 8192, MAX_OVERTAKEN = 64 };

/* How long a reordered packet waits for one to overtake it. */
#define OVERTAKING_PATIENCE MICROSECONDS(250)
#define FULL_LINK_RETRY MICROSECONDS(100)

/* Each delay rule has a line, in which packets keep their order whatever their jitter. The last has no delay. */
static struct list lines[MAX_FAULT_RULES + 1];
static struct list overtaken;
static unsigned overtaken_count;
/* Parcels are never given back to malloc, which a signal handler may have interrupted. */
static struct list spares;
static unsigned parcel_count;
static _Atomic uint64_t earliest = NEVER;

static struct parcel *first_of(const struct list *list)
{
    return LIST_FIRST_ITEM(list, struct parcel, node);
}

struct parcel *parcel_new(void)
{
    struct parcel *parcel = first_of(&spares);

    if (parcel)
        list_remove(&spares, &parcel->node);
    else if (parcel_count < MAX_PARCELS && (parcel = malloc(sizeof *parcel)))
        parcel_count++;
    return parcel;
}

void parcel_free(struct parcel *parcel)
{
    /* At the back, the spares would all take turns, and none would stay in the cache. */
    parcel->node = (struct list_node){.next = spares.first, .linked = true};
    *(spares.first ? &spares.first->previous : &spares.last) = &parcel->node;
    spares.first = &parcel->node;
}

/* Builds the frame that UDP carries, or would. Damage spares the headers, so that a capture still decodes. */
static void build_frame(uint8_t frame[MAX_FRAME_SIZE], struct datagram *datagram, const struct parcel *parcel,
                        bool recorded)
{
    struct frame_layout layout = frame_measure(&parcel->path, &parcel->packet);

    *datagram = (struct datagram){parcel->path, udp_lone_fields(), frame, layout.size};
    datagram->path.hop_limit = MAX(parcel->path.hop_limit, 1);
    frame_build(frame, &layout, &parcel->path, &parcel->packet);
    memcpy(frame + layout.payload, parcel->payload, parcel->packet.length);
    frame[layout.bth + BTH_VARIANT_BYTE] |= recorded ? BTH_RECORDED : 0;
    icrc_seal(&parcel->path, &datagram->udp, frame, &layout);
    if (!verdict_has(&parcel->verdict, FAULT_CORRUPT))
        return;

    /* One change in 65,536 would pass for another IP ID. Damage must not, so such a bit is put right again. */
    uint32_t length = parcel->packet.dest_qp == QPN_GSI ? 0 : parcel->packet.length;
    for (uint64_t state = parcel->verdict.noise;;) {
        uint64_t bit = random_next(&state);
        uint8_t *byte = frame + (length ? layout.payload + bit / 8 % length : layout.icrc + bit / 8 % ICRC_SIZE);
        struct udp_fields guess = datagram->udp;
        *byte ^= 1 << bit % 8;
        if (!icrc_check(&parcel->path, &guess, frame, &layout))
            return;
        *byte ^= 1 << bit % 8;
        length = 0;
    }
}

static int send_shared(struct link_route *route, const struct parcel *parcel, bool recorded)
{
    struct path path = parcel->path;
    struct span payload;

    path.format |= verdict_has(&parcel->verdict, FAULT_CORRUPT) ? SHM_DAMAGED : 0;
    path.service_level |= recorded ? SHM_RECORDED : 0;
    span_of_own(&payload, parcel->payload, parcel->packet.length);
    return shm_send(route, &path, &parcel->packet, &payload);
}

/* A packet is recorded before it goes, so that no answer comes before it in the file. False if the link is full. */
static bool send_once(struct link_route *route, const struct parcel *parcel, const struct verdict *shown)
{
    uint8_t frame[MAX_FRAME_SIZE];
    struct datagram datagram;
    char comment[VERDICT_TEXT_SIZE];
    bool shared = link_is_shared(route), dropped = verdict_has(shown, FAULT_DROP);
    bool recorded = recorder_is_shared_with(&parcel->path.destination, parcel->packet.dest_qp);

    if (!dropped && !shared && !udp_may_send(route->socket, &parcel->packet))
        return false;
    bool sent = !dropped && shared && !shm_has_room(route->shared);
    if (sent && send_shared(route, parcel, recorded) == 0)
        return false;
    if (!shared || recorder_is_on())
        build_frame(frame, &datagram, parcel, recorded);
    if (recorder_is_on())
        recorder_sent(&datagram, verdict_describe(comment, shown));
    if (dropped || sent)
        return true;
    if (shared)
        send_shared(route, parcel, recorded);
    else
        udp_send_frame(route->socket, route->lane, &datagram);
    return true;
}

static bool send_parcel(struct link_route *route, const struct parcel *parcel)
{
    struct verdict original = parcel->verdict;

    original.actions &= ~FAULT_BIT(FAULT_DUP);
    if (!send_once(route, parcel, &original))
        return false;
    if (verdict_has(&parcel->verdict, FAULT_DUP))
        send_once(route, parcel, &parcel->verdict);
    return true;
}

static void enqueue(struct list *list, struct parcel *parcel, uint64_t due)
{
    parcel->due = due;
    if (!list->first && due < earliest)
        earliest = due;
    list_append(list, &parcel->node);
}

static bool forward(struct parcel *parcel, struct link_route *route, uint64_t now)
{
    if (verdict_has(&parcel->verdict, FAULT_DELAY)) {
        enqueue(&lines[parcel->verdict.delay_rule], parcel, now + parcel->verdict.delay);
        return true;
    }
    if (!send_parcel(route, parcel))
        return false;
    parcel_free(parcel);
    return true;
}

static void end_overtaking(struct parcel *parcel, uint64_t now)
{
    list_remove(&overtaken, &parcel->node);
    overtaken_count--;
    if (!forward(parcel, &parcel->route, now))
        enqueue(&lines[MAX_FAULT_RULES], parcel, now);
}

static struct parcel *find_overtaken(uint32_t qp_number)
{
    LIST_EACH (struct parcel, parcel, &overtaken, node)
        if (parcel->route.qp_number == qp_number)
            return parcel;
    return NULL;
}

bool hold_awaits_overtaking(uint32_t qp_number)
{
    return find_overtaken(qp_number);
}

void hold_note_passed(uint32_t qp_number, uint64_t now)
{
    struct parcel *parcel = find_overtaken(qp_number);
    if (parcel)
        end_overtaking(parcel, now);
}

bool hold_submit(struct parcel *parcel, struct link_route *route, uint64_t now)
{
    bool dropped = verdict_has(&parcel->verdict, FAULT_DROP);

    parcel->route = *route;
    if (verdict_has(&parcel->verdict, FAULT_REORDER) && !find_overtaken(route->qp_number)) {
        if (overtaken_count == MAX_OVERTAKEN)
            end_overtaking(first_of(&overtaken), now);
        overtaken_count++;
        enqueue(&overtaken, parcel, now + OVERTAKING_PATIENCE);
        return true;
    }
    parcel->verdict.actions &= ~FAULT_BIT(FAULT_REORDER);
    if (!forward(parcel, route, now))
        return false;
    if (!dropped)
        hold_note_passed(route->qp_number, now);
    return true;
}

/* Returns when the line next needs looking at. */
static uint64_t release_line(struct list *line, uint64_t now, uint64_t until)
{
    LIST_EACH (struct parcel, parcel, line, node) {
        if (parcel->due > until)
            return parcel->due;
        if (!send_parcel(&parcel->route, parcel))
            return now + FULL_LINK_RETRY;
        list_remove(line, &parcel->node);
        parcel_free(parcel);
    }
    return NEVER;
}

void hold_release(uint64_t now, uint64_t until)
{
    while (overtaken.first && first_of(&overtaken)->due <= until)
        end_overtaking(first_of(&overtaken), now);

    uint64_t next = overtaken.first ? first_of(&overtaken)->due : NEVER;
    for (size_t i = 0; i < ARRAY_SIZE(lines); i++) {
        uint64_t due = release_line(&lines[i], now, until);
        next = MIN(next, due);
    }
    earliest = next;
}

uint64_t hold_earliest(void)
{
    return atomic_load_explicit(&earliest, memory_order_relaxed);
}

static void discard(struct list *list)
{
    LIST_EACH (struct parcel, parcel, list, node)
        parcel_free(parcel);
    *list = (struct list){0};
}

void hold_forget(void)
{
    for (size_t i = 0; i < ARRAY_SIZE(lines); i++)
        discard(&lines[i]);
    discard(&overtaken);
    overtaken_count = 0;
    earliest = NEVER;
}
