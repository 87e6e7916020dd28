/* Writes records into a sender's rings. */
#include "fabric/local.h"
#include "link/shm/shm.h"
#include "os/clock.h"

/* Long enough to spread a record's cost, and short enough that the two copies overlap. */
enum { RECORD_PAYLOAD = 32 << 10 };

/* Unreliable packets wait this long for a reader that has stopped, and are then dropped. */
#define UNRELIABLE_TIMEOUT MILLISECONDS(1000)

static struct shm_writer *lock_writer(struct shm_sender *sender, unsigned shard)
{
    lock_take(&sender->writers[shard].lock);
    return &sender->writers[shard];
}

bool shm_take_recorded_ack(struct link_channel *channel, uint32_t qp_number, uint32_t *psn)
{
    struct shm_writer *writer = lock_writer(shm_sender_of(channel), 0);
    uint32_t entry = writer->segment ? atomic_exchange(&writer->segment->delivered[qp_number % SHM_WRITER_QPS], 0) : 0;

    lock_give(&writer->lock);
    if (entry)
        *psn = entry & PSN_MASK;
    return entry;
}

enum silence_cause shm_explain_silence(struct link_channel *channel, const struct link_route *route,
                                       const struct path *path, uint8_t slot, uint64_t heard_at, uint64_t now)
{
    struct shm_sender *sender = shm_sender_of(channel);
    struct shm_writer *writer = lock_writer(sender, route->shard);
    uint64_t staged = sender->staged_positions[route->qp_number % SHM_STAGED_POSITIONS];
    bool is_unread =
        writer->segment && (ring_is_unread(&writer->ring, route->position) || ring_is_unread(&writer->ring, staged));

    /* The hang-up may be unread, or the program may have closed the socket behind our back. */
    is_unread = is_unread && !local_is_hung_up(sender->watch.fd);
    lock_give(&writer->lock);
    return is_unread ? SILENCE_UNREAD : SILENCE_UNEXPLAINED;
}

static struct shm_prefix prefix_of(const struct path *path, uint32_t mtu)
{
    return (struct shm_prefix){.mtu_and_format = link_mtu_and_format(mtu, path->format),
                               .traffic_class = path->traffic_class,
                               .hop_limit = path->hop_limit,
                               .service_level = path->service_level | (path->global ? SHM_GLOBAL : 0)};
}

/* False if the sender is not connected, or has no room to map the ring. */
static bool open_ring(struct shm_sender *sender, struct shm_writer *writer)
{
    ptrdiff_t shard = writer - sender->writers;

    if (!writer->ring.ring && writer->segment && shm_map_whole_ring(&sender->maps[shard])) {
        writer->ring.ring = sender->maps[shard].ring;
        writer->segment->rings_in_use |= 1U << shard;
    }
    return writer->ring.ring;
}

static struct ring_record *reserve(struct shm_sender *sender, struct shm_writer *writer, uint32_t size)
{
    struct shm_link *shm = shm_of(sender->channel.link);

    struct ring_record *record = ring_reserve(&writer->ring, size);
    if (writer->ring.touched > SHM_QUIET_BYTES && !shm->has_long_ring)
        shm->has_long_ring = true;
    return record;
}

/* Pairs with the fence in shm_prepare_sleep: either the reader sees the record or we see that it sleeps. */
static ALWAYS_INLINE bool reader_sleeps(const struct shm_writer *writer)
{
    atomic_thread_fence(memory_order_seq_cst);
    return atomic_load_explicit(&writer->segment->reader_asleep, memory_order_relaxed);
}

static bool shows_pause(const struct shm_segment *segment, uint32_t qp_number)
{
    return atomic_load_explicit(&segment->paused[qp_number % SHM_PAUSED_QPS], memory_order_relaxed) == qp_number;
}

static struct shm_news news_of(const struct link_route *route, const struct packet *run, bool carries_ack)
{
    bool is_rc = (run->opcode & SERVICE_MASK) == SERVICE_RC && !stage_is_on(route->links);
    bool is_ack = is_rc && run->opcode == OPCODE_ACKNOWLEDGE && (run->syndrome & SYNDROME_KIND_MASK) == SYNDROME_ACK;
    bool takes_receive =
        opcode_table[run->opcode].operation == OPERATION_SEND || opcode_has(run->opcode, HAS_IMMEDIATE);
    bool completes = is_rc && takes_receive && opcode_has(run->opcode, ENDS_MESSAGE) && !run->resent;
    /* Only whole messages say what they expect. */
    uint32_t ack_psn = is_ack ? run->psn : get_be32(route->ack + BTH_SIZE - 4);
    bool ends_message = route->ring_record.value == (SHM_DELIVERED | ack_psn);

    return (struct shm_news){.dest_qp = run->dest_qp,
                             .has_other = !is_ack && !completes,
                             .completes = completes,
                             .solicited = run->solicited,
                             .has_ack = is_ack || carries_ack,
                             .interest = route->ack_interest | (ends_message ? 0 : ACK_AWAITED)};
}

/* Returns 1, 0 if the ring is full, or EMIT_FAULT. */
static int write_record(struct shm_sender *sender, struct shm_writer *writer, struct link_route *route,
                        const struct path *path, const struct packet *run, const struct span *payload, uint32_t offset)
{
    bool carries_ack = route->ack_state == ACK_HELD;
    uint32_t head_size = sizeof(struct shm_prefix) + opcode_table[run->opcode].header_size;
    uint32_t size = head_size + run->length + (carries_ack ? ACK_SIZE : 0);

    struct ring_record *record = reserve(sender, writer, size);
    route->position = writer->ring.position;
    if (!record)
        return 0;
    uint8_t *data = record->bytes + head_size;
    if (run->length >= STREAMING_MIN_LENGTH ? !streaming_read(&writer->streaming, payload, offset, data, run->length)
                                            : run->length && !span_read(payload, offset, data, run->length, NULL))
        return EMIT_FAULT;
    struct shm_prefix prefix = prefix_of(path, run->mtu);
    prefix.service_level |= (carries_ack ? SHM_WITH_ACK : 0) | (run->signaled ? SHM_ACK_COMPLETES : 0);
    memcpy(record->bytes, &prefix, sizeof prefix);
    packet_build(record->bytes + sizeof prefix, run);
    if (carries_ack) {
        memcpy(data + run->length, route->ack, ACK_SIZE);
        route->ack_state = ACK_NOT_HELD;
    }
    ring_commit(&writer->ring, record, size);
    route->position = writer->ring.position;
    if (reader_sleeps(writer))
        shm_wake_reader(sender, writer, news_of(route, run, carries_ack));
    if (carries_ack || opcode_has(run->opcode, IS_RESPONSE))
        route->ack_interest = ACK_UNWATCHED;
    return 1;
}

static int write_run(struct shm_sender *sender, struct shm_writer *writer, struct link_route *route,
                     const struct path *path, const struct packet *run, const struct span *payload)
{
    uint32_t count = packet_count(run), done = 0;

    if (run->length <= RECORD_PAYLOAD) {
        int result = write_record(sender, writer, route, path, run, payload, 0);
        return result > 0 ? (int)count : result;
    }
    while (done < count) {
        struct packet part = *run;
        uint32_t packets = MIN(count - done, RECORD_PAYLOAD / run->mtu);
        packet_narrow(&part, done, packets);
        /* The ring may fill before the run ends, and an ACK costs little here. */
        part.ack_request = run->ack_request;
        int result = write_record(sender, writer, route, path, &part, payload, done * run->mtu);
        if (result == EMIT_FAULT || (result <= 0 && done == 0))
            return result;
        if (result <= 0)
            break;
        done += packets;
    }
    return (int)done;
}

/* Notes whether an unreliable packet has found the ring full. */
static bool has_been_full_too_long(struct shm_sender *sender, bool full)
{
    uint64_t since = atomic_load_explicit(&sender->full_since, memory_order_relaxed);

    if (full && since)
        return clock_now() > since + UNRELIABLE_TIMEOUT;
    if (full || since)
        atomic_store_explicit(&sender->full_since, full ? clock_now() : 0, memory_order_relaxed);
    return false;
}

static bool is_paused(const struct shm_writer *writer, const struct packet *run)
{
    return opcode_is_unreliable(run->opcode) && shows_pause(writer->segment, run->dest_qp);
}

int shm_send(struct link_channel *channel, struct link_route *route, const struct path *path, const struct packet *run,
             const struct span *payload)
{
    struct shm_sender *sender = shm_sender_of(channel);
    int taken = LINK_NOT_CONNECTED;

    route->shard = (uint8_t)qpn_shard(packet_qpn(run));
    struct shm_writer *writer = lock_writer(sender, route->shard);
    if (open_ring(sender, writer))
        taken = is_paused(writer, run) ? 0 : write_run(sender, writer, route, path, run, payload);
    lock_give(&writer->lock);
    if (opcode_is_unreliable(run->opcode) && has_been_full_too_long(sender, taken == 0))
        return (int)packet_count(run);
    return taken;
}

static NOINLINE struct ring_record *reserve_slowly(struct shm_sender *sender, struct shm_writer *writer, uint32_t size)
{
    return open_ring(sender, writer) ? reserve(sender, writer, size) : NULL;
}

void shm_prepare_predicted(struct link_channel *channel, struct link_route *route, const struct qp *qp)
{
    struct shm_prefix prefix = prefix_of(&qp->path, qp->mtu);

    route->predicted.writer = &shm_sender_of(channel)->writers[route->shard];
    route->predicted.prefix = get_le32((const uint8_t *)&prefix);
}

static ALWAYS_INLINE bool build_short(struct ring_record *record, uint32_t prefix, const struct short_packet *packet)
{
    enum { SERVICE_LEVEL_SHIFT = 8 * offsetof(struct shm_prefix, service_level) };
    static const uint32_t interests[] = {[ACK_UNWATCHED] = SHM_ACK_UNWATCHED,
                                         [ACK_AWAITED] = 0,
                                         [ACK_COMPLETES] = SHM_ACK_COMPLETES << SERVICE_LEVEL_SHIFT};
    uint8_t *at = record->bytes + sizeof(struct shm_prefix);

    if (packet->has_request) {
        prefix |= interests[packet->interest];
        if (packet->has_ack)
            prefix |= SHM_WITH_ACK << SERVICE_LEVEL_SHIFT;
        at = short_build_request(at, packet);
    }
    put_le32(record->bytes, prefix);
    if (packet->has_ack)
        short_build_ack(packet->has_request ? at + packet->length : at, packet);
    return !packet->has_request || memory_read(at, packet->payload, packet->length);
}

static ALWAYS_INLINE struct shm_news news_of_short(const struct link_route *route, const struct short_packet *packet)
{
    bool completes = packet->has_request && short_takes_receive(packet->opcode);

    return (struct shm_news){.dest_qp = packet->dest_qp,
                             .has_other = packet->has_request && !completes,
                             .completes = completes,
                             .solicited = completes && packet->solicited,
                             .has_ack = packet->has_ack,
                             .interest = route->ack_interest};
}

ALWAYS_INLINE bool shm_send_predicted(struct link_channel *channel, struct link_route *route, const struct qp *qp,
                                      const struct short_packet *packet)
{
    struct shm_sender *sender = shm_sender_of(channel);
    struct shm_writer *writer = route->predicted.writer;
    struct ring_writer *ring = &writer->ring;
    uint32_t size = sizeof(struct shm_prefix) + (packet->has_ack ? ACK_SIZE : 0);

    if (packet->has_request)
        size += short_header_size(packet->opcode) + packet->length;
    lock_take_nested(&writer->lock);
    struct ring_record *record = ring_fits_at_once(ring, size) ? ring_record_at(ring->ring, ring->position)
                                                               : reserve_slowly(sender, writer, size);
    bool is_sent = record && build_short(record, route->predicted.prefix, packet);
    if (likely(is_sent)) {
        ring_commit(ring, record, size);
        route->position = ring->position;
        if (unlikely(reader_sleeps(writer)))
            shm_wake_reader(sender, writer, news_of_short(route, packet));
        if (packet->has_ack)
            route->ack_interest = ACK_UNWATCHED;
    }
    lock_give_nested(&writer->lock);
    return is_sent;
}

/* Sure unless another thread sends first, or the reader pauses the QP meanwhile. */
bool shm_admit_staged(struct link_channel *channel, const struct packet *packet)
{
    struct shm_sender *sender = shm_sender_of(channel);
    struct shm_writer *writer = lock_writer(sender, qpn_shard(packet_qpn(packet)));
    bool admits =
        !open_ring(sender, writer) ||
        (!is_paused(writer, packet) && reserve(sender, writer, sizeof(struct shm_prefix) + MAX_HEADER_SIZE + MAX_MTU));

    lock_give(&writer->lock);
    return admits;
}

bool shm_send_staged(struct link_channel *channel, struct link_route *route, const struct staged_packet *staged)
{
    struct path path = *staged->path;

    if (staged->damaged)
        path.format |= SHM_DAMAGED;
    if (staged->recorded)
        path.service_level |= SHM_RECORDED;
    bool taken = shm_send(channel, route, &path, staged->packet, &staged->payload) != 0;
    shm_sender_of(channel)->staged_positions[route->qp_number % SHM_STAGED_POSITIONS] = route->position;
    return taken;
}
