/* The receiving end of the shared-memory link. All of it needs the worker's lock, or where it is for one shard that
 * shard's. */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>

#include "base/list.h"
#include "fabric/local.h"
#include "link/shm/shm.h"
#include "os/descriptor.h"

/* What one ring may deliver before the others, and our own sending, get their turn. */
enum { TURN_RECORDS = 64, TURN_SIZE = 128 << 10 };

static void discard(struct shm_inbound *inbound)
{
    struct shm_link *shm = inbound->shm;

    event_loop_close_watch(shm_loop(shm), &inbound->watch);
    shm_unmap(inbound->segment, inbound->maps);
    free(inbound->offered);
    for (unsigned i = 0; i < SHARDS; i++)
        list_remove(&shm->shards[i].readers, &inbound->readers[i].node);
    list_remove(&shm->inbound, &inbound->node);
    free(inbound);
}

/*
 * For a process that is short of memory or descriptors. Senders, those that wait to be accepted too, then use UDP
 * rather than lose packets in rings that nobody reads. The control socket soon takes the slot's name again, but without
 * a handler that name offers no rings. The next path that this process prepares undoes it.
 */
static void refuse_offers(struct shm_link *shm)
{
    shm->refuses_offers = true;
    control_socket_handle(CONTROL_OFFER_RING, NULL);
    control_socket_back_off();
}

void shm_resume_offers(struct shm_link *shm)
{
    if (!shm->refuses_offers)
        return;
    shm->refuses_offers = false;
    control_socket_handle(CONTROL_OFFER_RING, shm->serve_offer);
    control_socket_open(shm->slot);
}

static void read_wake_up(struct watch *watch)
{
    const struct shm_inbound *inbound = CONTAINER_OF(watch, struct shm_inbound, watch);
    char byte;

    ssize_t size = local_receive(watch->fd, &byte, sizeof byte, NULL);
    if (size == 0 || (size < 0 && errno != EAGAIN))
        event_loop_close_watch(shm_loop(inbound->shm), watch);
}

/* Takes over the connection. `file` is -1 if there was no room for its descriptor. */
static bool add_inbound(struct shm_link *shm, int connection, const struct shm_offer *offer, int file)
{
    struct shm_inbound *inbound = aligned_alloc(_Alignof(struct shm_inbound), sizeof *inbound);
    if (!inbound) {
        descriptor_close(connection);
        return false;
    }
    *inbound = (struct shm_inbound){.salt = offer->salt,
                                    .source = {.id = ++shm->inbound_ids,
                                               .path = {.source = offer->source,
                                                        .destination = offer->destination,
                                                        .source_lid = offer->source_lid,
                                                        .destination_lid = offer->destination_lid}},
                                    .shm = shm,
                                    .watch = {connection, read_wake_up}};
    inbound->segment = shm_map(file, inbound->maps);
    if (!inbound->segment || event_loop_add(shm_loop(shm), &inbound->watch, EPOLLIN)) {
        discard(inbound);
        return false;
    }
    list_append(&shm->inbound, &inbound->node);
    return true;
}

void shm_serve(struct link *link, int connection, const void *body, size_t size, int passed)
{
    struct shm_link *shm = shm_of(link);

    if (size != sizeof(struct shm_offer))
        descriptor_close(connection);
    else if (!add_inbound(shm, connection, body, passed))
        refuse_offers(shm);
    descriptor_close(passed);
}

bool shm_decode(struct arrival *arrival, const uint8_t *record, uint32_t size)
{
    if (size < sizeof(struct shm_prefix))
        return false;
    struct shm_prefix prefix = *(const volatile struct shm_prefix *)record;
    unsigned mtu_shift = prefix.mtu_and_format & SHM_MTU_MASK;

    arrival->path.format = prefix.mtu_and_format >> SHM_FORMAT_SHIFT & SHM_FORMAT_MASK;
    arrival->path.traffic_class = prefix.traffic_class;
    arrival->path.hop_limit = prefix.hop_limit;
    arrival->path.service_level = prefix.service_level & 0xf;
    arrival->path.global = prefix.service_level & SHM_GLOBAL;
    arrival->known_opcode = true;
    arrival->datagram = NULL;
    arrival->recorded = prefix.service_level & SHM_RECORDED;
    arrival->damaged = arrival->path.format & SHM_DAMAGED;
    arrival->path.format &= ~SHM_DAMAGED;
    if (arrival->path.format > LINK_OPA || (mtu_shift && (mtu_shift < 8 || 1U << mtu_shift > MAX_MTU)) ||
        packet_parse(&arrival->packet, record + sizeof prefix, size - sizeof prefix) != PARSE_OK)
        return false;

    /* Only data comes in runs. */
    enum operation operation = opcode_table[arrival->packet.opcode].operation;
    if (mtu_shift && (operation == OPERATION_SEND || operation == OPERATION_WRITE ||
                      operation == OPERATION_READ_RESPONSE || operation == OPERATION_TID))
        arrival->packet.mtu = (uint16_t)(1U << mtu_shift);
    return true;
}

/* How a ring is read. */
struct reading {
    unsigned most_records;
    uint64_t most_bytes, now;
    bool *needs_worker; /* NULL if the worker's lock is held */
};

/* These two are false if the packet needs the worker's lock, which is not held. */
static bool take_packet(struct shm_inbound *inbound, unsigned shard, const uint8_t *bytes, uint32_t size,
                        const struct reading *reading)
{
    struct links *links = inbound->shm->link.links;
    struct arrival arrival;

    arrival.path = inbound->source.path;
    arrival.port = inbound->source.port;
    bool valid = shm_decode(&arrival, bytes, size) && qpn_shard(packet_qpn(&arrival.packet)) == shard;
    if (reading->needs_worker)
        return valid && !arrival.damaged && links->shard_receiver(links, &arrival, reading->now);
    if (valid && !arrival.damaged) {
        links->receiver(links, &arrival, reading->now);
        return true;
    }
    if (valid)
        recorder_arrived(links, &arrival);
    port_count(arrival.port, valid ? COUNTER_BAD_ICRC : COUNTER_DROPPED_PACKETS, 1);
    return true;
}

/* An ACK that comes with a request may be taken twice, which does no harm. */
static bool take_record(struct shm_inbound *inbound, unsigned shard, const uint8_t *record, uint32_t size,
                        const struct reading *reading)
{
    struct shm_prefix prefix = *(const volatile struct shm_prefix *)record;

    if (!inbound->source.port)
        return !reading->needs_worker;
    inbound->shm->shards[shard].interest = shm_interest(prefix);
    if (size > sizeof prefix + ACK_SIZE && prefix.service_level & SHM_WITH_ACK) {
        uint8_t ack[sizeof prefix + ACK_SIZE];
        size -= ACK_SIZE;
        memcpy(ack, &prefix, sizeof prefix);
        memcpy(ack + sizeof prefix, record + size, ACK_SIZE);
        if (!take_packet(inbound, shard, ack, sizeof ack, reading))
            return false;
    }
    return take_packet(inbound, shard, record, size, reading);
}

static unsigned read_ring(struct shm_inbound *inbound, unsigned shard, const struct reading *reading)
{
    struct ring_reader *reader = &inbound->readers[shard].ring;
    uint64_t bytes = 0;
    unsigned taken = 0;

    for (uint32_t size; taken < reading->most_records && bytes < reading->most_bytes; taken++) {
        const uint8_t *record = ring_peek(reader, &size);
        if (!record)
            break;
        inbound->shm->shards[shard].reading = inbound;
        bool is_taken = take_record(inbound, shard, record, size, reading);
        inbound->shm->shards[shard].reading = NULL;
        if (!is_taken) {
            assert(reading->needs_worker);
            *reading->needs_worker = true;
            break;
        }
        ring_consume(reader);
        bytes += ring_footprint(size);
    }
    return taken;
}

/* A ring's bit is set before its first record, so whoever must see that record sees the bit. */
static unsigned rings_in_use(const struct shm_inbound *inbound)
{
    return atomic_load_explicit(&inbound->segment->rings_in_use, memory_order_relaxed) % (1U << SHARDS);
}

/* A failure hangs up on the writer. With no room for one ring we cannot map its next segment, so it will use UDP. */
static bool open_reader(struct shm_inbound *inbound, unsigned shard)
{
    struct shm_reader *reader = &inbound->readers[shard];

    if (!shm_map_whole_ring(&inbound->maps[shard])) {
        event_loop_close_watch(shm_loop(inbound->shm), &inbound->watch);
        return false;
    }
    *reader = (struct shm_reader){.ring = ring_reader_of(inbound->maps[shard].ring, inbound->salt), .inbound = inbound};
    list_append(&inbound->shm->shards[shard].readers, &reader->node);
    return true;
}

static bool may_have_record(const struct shm_reader *reader)
{
    return !reader->node.linked || ring_has_next(&reader->ring);
}

static unsigned read_rings(struct link *link, unsigned most_records, uint64_t most_bytes, uint64_t now)
{
    unsigned total = 0;

    LIST_EACH (struct shm_inbound, inbound, &shm_of(link)->inbound, node) {
        bool is_broken = false, has_more = false;
        for (unsigned rings = rings_in_use(inbound); rings; rings &= rings - 1) {
            unsigned shard = (unsigned)__builtin_ctz(rings);
            struct ring_reader *reader = &inbound->readers[shard].ring;
            if ((!inbound->readers[shard].node.linked && !open_reader(inbound, shard)) || !ring_has_next(reader))
                continue;
            if (!inbound->source.port)
                inbound->source.port = link_find_port(link->links, &inbound->source.path.destination);
            unsigned taken = read_ring(inbound, shard, &(struct reading){most_records, most_bytes, now, NULL});
            total += taken;
            is_broken |= reader->broken;
            has_more |= taken && ring_has_next(reader);
        }
        if (is_broken || (inbound->watch.fd < 0 && !has_more))
            discard(inbound);
    }
    return total;
}

/* A second turn would take much of a stream the slow way. One record is enough to open and to close rings. */
unsigned shm_receive(struct link *link, uint64_t now)
{
    return read_rings(link, link->links->rings_had_turn ? 1 : TURN_RECORDS, TURN_SIZE, now);
}

unsigned shm_receive_shard(struct link *link, unsigned shard, bool *needs_worker, uint64_t now)
{
    unsigned taken = 0;

    LIST_EACH (struct shm_reader, reader, &shm_of(link)->shards[shard].readers, node)
        taken += read_ring(reader->inbound, shard, &(struct reading){TURN_RECORDS, TURN_SIZE, now, needs_worker});
    return taken;
}

unsigned shm_drain(struct link *link, uint64_t now)
{
    return read_rings(link, UINT_MAX, RING_SIZE, now);
}

ALWAYS_INLINE bool shm_decode_short(struct short_arrival *arrival, uint8_t opcode, const uint8_t *record, uint32_t size)
{
    const uint8_t *bytes = record + sizeof(struct shm_prefix);
    struct short_packet *packet = &arrival->packet;

    if (size < sizeof(struct shm_prefix) + BTH_SIZE)
        return false;
    size -= sizeof(struct shm_prefix);
    struct shm_prefix prefix = *(const volatile struct shm_prefix *)record;
    /* A damaged record has a format that no worker has. */
    arrival->mtu_and_format = prefix.mtu_and_format & ~SHM_ACK_UNWATCHED;
    if ((prefix.traffic_class & ECN_MASK) == ECN_CONGESTED)
        return false;
    packet->has_request = opcode != OPCODE_ACKNOWLEDGE;
    packet->has_ack = !packet->has_request || prefix.service_level & SHM_WITH_ACK;
    if (!packet->has_request)
        return size == ACK_SIZE && !(prefix.service_level & SHM_WITH_ACK) && short_parse_ack(packet, bytes);
    packet->interest = shm_interest(prefix);
    if (!packet->has_ack)
        return short_parse_request(packet, opcode, bytes, size);
    if (size < BTH_SIZE + ACK_SIZE || !short_parse_ack(packet, bytes + size - ACK_SIZE))
        return false;
    uint32_t acknowledged_qp = packet->dest_qp;
    return short_parse_request(packet, opcode, bytes, size - ACK_SIZE) && packet->dest_qp == acknowledged_qp;
}

static struct shm_reader *reader_at(const struct link_cursor *cursor)
{
    return CONTAINER_OF(cursor->at, struct shm_reader, node);
}

static void next_reader(struct link_cursor *cursor)
{
    cursor->at = reader_at(cursor)->node.next;
    cursor->taken = 0;
}

ALWAYS_INLINE bool shm_peek(struct link *link, struct link_cursor *cursor)
{
    if (!cursor->at)
        cursor->at = shm_of(link)->shards[cursor->shard].readers.first;
    else if (unlikely(cursor->taken == TURN_RECORDS))
        next_reader(cursor);
    for (; cursor->at; next_reader(cursor)) {
        cursor->bytes = ring_peek(&reader_at(cursor)->ring, &cursor->size);
        if (cursor->bytes) {
            /* Even the shortest record has a cache line. */
            cursor->opcode = cursor->bytes[sizeof(struct shm_prefix)];
            return true;
        }
    }
    return false;
}

ALWAYS_INLINE bool shm_parse(const struct link_cursor *cursor, uint8_t opcode, struct short_arrival *arrival)
{
    arrival->source = &reader_at(cursor)->inbound->source;
    return shm_decode_short(arrival, opcode, cursor->bytes, cursor->size);
}

ALWAYS_INLINE void shm_consume(struct link_cursor *cursor)
{
    ring_consume(&reader_at(cursor)->ring);
    cursor->taken++;
}

/* Of two QPs with one remainder, only the later is paused. */
void shm_pause(struct link *link, uint32_t qp_number, bool paused)
{
    LIST_EACH (struct shm_inbound, inbound, &shm_of(link)->inbound, node) {
        _Atomic uint32_t *entry = &inbound->segment->paused[qp_number % SHM_PAUSED_QPS];
        if (paused || *entry == qp_number)
            atomic_store_explicit(entry, paused ? qp_number : 0, memory_order_relaxed);
    }
}

static _Atomic uint32_t *delivered_entry(const struct shm_inbound *inbound, const struct qp *qp)
{
    return &inbound->segment->delivered[qp->attr.dest_qp_num % SHM_WRITER_QPS];
}

bool shm_prepare_ack(struct link *link, struct link_route *route, const struct qp *qp)
{
    const struct shm_inbound *inbound = shm_of(link)->shards[qpn_shard(qp->number)].reading;

    /* This maps the page, and changes nothing. */
    if (inbound)
        atomic_fetch_or((volatile _Atomic uint32_t *)delivered_entry(inbound, qp), 0);
    return inbound;
}

static ALWAYS_INLINE void record_delivery(const struct shm_inbound *inbound, struct link_route *route,
                                          const struct qp *qp, uint32_t psn, enum ack_interest interest)
{
    route->ack_is_urgent = false;
    route->ack_interest |= interest;
    route->ring_record.word = delivered_entry(inbound, qp);
    route->ring_record.value = SHM_DELIVERED | psn;
    /* Release: the message is in place before its sender can learn that. */
    atomic_store_explicit(route->ring_record.word, route->ring_record.value, memory_order_release);
}

bool shm_record_ack(struct link *link, struct link_route *route, const struct qp *qp, uint32_t psn,
                    const struct packet *extension_ack)
{
    const struct shm_shard *shard = &shm_of(link)->shards[qpn_shard(qp->number)];

    if (!shard->reading || extension_ack)
        return false;
    record_delivery(shard->reading, route, qp, psn, shard->interest);
    return true;
}

ALWAYS_INLINE void shm_record_predicted(struct link_cursor *cursor, struct link_route *route, const struct qp *qp,
                                        const struct short_packet *packet)
{
    record_delivery(reader_at(cursor)->inbound, route, qp, packet->psn, packet->interest);
}

/* The entry may be another QP's by now, if the writer's has been connected anew. */
void shm_forget_ack(struct link *link, struct link_route *route)
{
    LIST_EACH (struct shm_inbound, inbound, &shm_of(link)->inbound, node) {
        const struct shm_segment *segment = inbound->segment;
        if ((uintptr_t)route->ring_record.word - (uintptr_t)segment->delivered < sizeof segment->delivered)
            atomic_compare_exchange_strong(route->ring_record.word, &route->ring_record.value, 0);
    }
    route->ring_record.word = NULL;
}

static void set_sleep(struct link *link, enum shm_sleep sleep)
{
    LIST_EACH (struct shm_inbound, inbound, &shm_of(link)->inbound, node)
        if (atomic_load_explicit(&inbound->segment->reader_asleep, memory_order_relaxed) != sleep)
            atomic_store_explicit(&inbound->segment->reader_asleep, sleep, memory_order_relaxed);
}

int shm_prepare_sleep(struct link *link, struct pollfd *fds, bool listening, uint64_t until)
{
    if (!listening) {
        set_sleep(link, SHM_AWAKE);
        return 0;
    }
    set_sleep(link, link->links->event_slots.has_lease ? SHM_ASLEEP_BRIEFLY : SHM_ASLEEP);
    atomic_thread_fence(memory_order_seq_cst);
    LIST_EACH (struct shm_inbound, inbound, &shm_of(link)->inbound, node)
        for (unsigned rings = rings_in_use(inbound); rings; rings &= rings - 1)
            if (may_have_record(&inbound->readers[__builtin_ctz(rings)]))
                return -1;
    return 0;
}

void shm_wake(struct link *link, const struct pollfd *fds, int count, uint64_t now)
{
    set_sleep(link, SHM_AWAKE);
}
