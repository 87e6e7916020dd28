/* The sending end of the shared-memory link. */
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "fabric/local.h"
#include "link/shm/shm.h"
#include "link/shm/streaming.h"
#include "os/block_signals.h"
#include "os/clock.h"
#include "os/descriptor.h"
#include "os/netdev.h"
#include "os/sys.h"
#include "os/thread.h"

/* Long enough to spread a record's cost, and short enough that the two copies overlap. */
enum { RECORD_PAYLOAD = 32 << 10 };

enum { STAGED_POSITIONS = 128 };

#define RECONNECT_INTERVAL MILLISECONDS(100)
/* Unreliable packets wait this long for a reader that has stopped, and are then dropped. */
#define UNRELIABLE_TIMEOUT MILLISECONDS(1000)

struct shm_sender {
    _Alignas(64) struct ring_writer writer;
    _Atomic uint64_t full_since; /* 0 unless the last unreliable packet found no room */
    struct link_channel channel;
    struct streaming streaming;
    struct watch watch;
    struct gid source, destination;
    uint64_t failed_at, failed_epoch;
    struct shm_sender *next;
    /* A delayed packet leaves by a copy of its route, so its position is kept here, at its QP number's remainder. */
    _Atomic uint64_t staged_positions[STAGED_POSITIONS];
};

static struct shm_sender *sender_of(const struct link_channel *channel)
{
    return CONTAINER_OF(channel, struct shm_sender, channel);
}

static bool is_local(struct shm_link *shm, const struct gid *address)
{
    unsigned count = atomic_load_explicit(&shm->local_count, memory_order_acquire);
    for (unsigned i = 0; i < count; i++)
        if (gid_equal(&shm->local_addresses[i], address))
            return true;
    return false;
}

static bool add_if_local(struct shm_link *shm, const struct gid *address, unsigned scope)
{
    unsigned count = shm->local_count;
    struct route route;

    if (count == SHM_MAX_LOCAL_ADDRESSES)
        return false;
    if (!link_find_port(shm->link.links, address) && (netdev_route(address, scope, &route) || !route.local))
        return false;
    shm->local_addresses[count] = *address;
    atomic_store_explicit(&shm->local_count, count + 1, memory_order_release);
    return true;
}

bool shm_prepare(struct link *link, const struct path *path, unsigned scope)
{
    struct shm_link *shm = shm_of(link);
    const struct gid *destination = &path->destination;

    if (gid_is_multicast(destination))
        return false;
    if (!is_local(shm, destination) && !add_if_local(shm, destination, scope))
        return false;
    shm_resume_offers(shm);
    /* The slot may have a new owner, whose predecessor's hang-up is still unread. */
    bool took_events = event_loop_dispatch(shm_loop(shm), EVENT_LOOP_MAX_BATCH);
    shm->epoch++;
    return took_events;
}

static void disconnect(struct watch *watch)
{
    struct shm_sender *sender = CONTAINER_OF(watch, struct shm_sender, watch);
    struct shm_link *shm = shm_of(sender->channel.link);
    struct links *links = shm->link.links;

    if (links->before_disconnect)
        links->before_disconnect(links, &sender->channel);
    lock_take(&shm->lock);
    while (!ring_writer_close(&sender->writer))
        sched_yield();
    event_loop_close_watch(shm_loop(shm), watch);
    shm_unmap(sender->writer.ring);
    sender->failed_at = 0;
    lock_give(&shm->lock);
}

/* Sealed, so that the reader cannot be made to fault by a change of size. */
static int make_ring_file(void)
{
    BLOCK_SIGNALS_SCOPE();
    int fd = descriptor_adopt((int)syscall(SYS_memfd_create, "uroce-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (fd >= 0 && (syscall(SYS_ftruncate, fd, sizeof(struct ring)) ||
                    syscall(SYS_fcntl, fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))) {
        descriptor_close(fd);
        return -1;
    }
    return fd;
}

static bool connect_ring(struct shm_link *shm, struct shm_sender *sender, const struct path *path, uint8_t slot)
{
    sender->watch = (struct watch){control_socket_connect(slot, CONTROL_OFFER_RING), disconnect};
    if (sender->watch.fd < 0)
        return false;

    struct shm_offer offer;
    memset(&offer, 0, sizeof offer);
    offer.salt = sys_random() | 1;
    offer.source = path->source;
    offer.destination = path->destination;
    offer.source_lid = path->source_lid;
    offer.destination_lid = path->destination_lid;
    int file = make_ring_file();
    struct ring *ring = file < 0 ? NULL : shm_map(file);
    bool connected = ring &&
                     control_socket_send(sender->watch.fd, CONTROL_OFFER_RING, &offer, sizeof offer, file) == 0 &&
                     event_loop_add(shm_loop(shm), &sender->watch, EPOLLIN) == 0;
    descriptor_close(file);
    if (connected) {
        ring_writer_open(&sender->writer, ring, offer.salt);
    } else {
        shm_unmap(ring);
        event_loop_close_watch(shm_loop(shm), &sender->watch);
    }
    return connected;
}

static struct shm_sender *look_up(struct shm_link *shm, const struct path *path, uint8_t slot)
{
    struct shm_sender *sender = atomic_load_explicit(&shm->senders[slot], memory_order_acquire);
    while (sender &&
           !(gid_equal(&sender->source, &path->source) && gid_equal(&sender->destination, &path->destination)))
        sender = sender->next;
    return sender;
}

static struct shm_sender *find_or_add(struct shm_link *shm, const struct path *path, uint8_t slot)
{
    struct shm_sender *sender = look_up(shm, path, slot);
    if (sender)
        return sender;
    assert(lock_is_held(&shm->lock));
    sender = aligned_alloc(_Alignof(struct shm_sender), sizeof *sender);
    if (!sender)
        return NULL;
    *sender = (struct shm_sender){
        .channel = {&shm->link}, .source = path->source, .destination = path->destination, .next = shm->senders[slot]};
    atomic_store_explicit(&shm->senders[slot], sender, memory_order_release);
    return sender;
}

static bool should_connect(const struct shm_link *shm, const struct shm_sender *sender, uint64_t now)
{
    if (ring_writer_is_open(&sender->writer))
        return false;
    return sender->failed_epoch != shm->epoch || now >= sender->failed_at + RECONNECT_INTERVAL;
}

struct link_channel *shm_find_channel(struct link *link, const struct path *path, uint8_t slot)
{
    struct shm_link *shm = shm_of(link);
    struct shm_sender *sender = look_up(shm, path, slot);
    if (sender && ring_writer_is_open(&sender->writer))
        return &sender->channel;
    if (!sender && (slot == 0 || !is_local(shm, &path->destination)))
        return NULL;

    int saved_errno = errno;
    uint64_t now = clock_now();
    lock_take(&shm->lock);
    sender = find_or_add(shm, path, slot);
    if (sender && should_connect(shm, sender, now) && !connect_ring(shm, sender, path, slot)) {
        sender->failed_at = now;
        sender->failed_epoch = shm->epoch;
    }
    lock_give(&shm->lock);
    errno = saved_errno;
    return sender ? &sender->channel : NULL;
}

bool shm_is_connected(const struct link_channel *channel)
{
    return ring_writer_is_open(&sender_of(channel)->writer);
}

/* If the reader has stopped, the ring fills and the other threads leave it. */
void shm_settle(struct link_channel *channel, const struct link_route *route)
{
    while (ring_may_be_unpublished(&sender_of(channel)->writer, route->position))
        thread_yield();
}

bool shm_take_recorded_ack(struct link_channel *channel, uint32_t qp_number, uint32_t *psn)
{
    uint32_t entry = ring_take_delivered(&sender_of(channel)->writer, qp_number);

    if (entry)
        *psn = entry & PSN_MASK;
    return entry;
}

enum silence_cause shm_explain_silence(struct link_channel *channel, const struct link_route *route,
                                       const struct path *path, uint8_t slot, uint64_t heard_at, uint64_t now)
{
    struct shm_sender *sender = sender_of(channel);
    bool is_unread = ring_is_unread(&sender->writer, route->position) ||
                     ring_is_unread(&sender->writer, sender->staged_positions[route->qp_number % STAGED_POSITIONS]);

    /* The hang-up may be unread, or the program may have closed the socket behind our back. */
    return is_unread && !local_is_hung_up(sender->watch.fd) ? SILENCE_UNREAD : SILENCE_UNEXPLAINED;
}

static void wake_reader(struct ring_writer *writer)
{
    const struct shm_sender *sender = CONTAINER_OF(writer, struct shm_sender, writer);
    int saved_errno = errno;
    syscall(SYS_sendto, sender->watch.fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);
    errno = saved_errno;
}

static struct shm_prefix prefix_of(const struct path *path, const struct packet *run, bool carries_ack)
{
    struct shm_prefix prefix = {.mtu_and_format = (uint8_t)(path->format << SHM_FORMAT_SHIFT),
                                .traffic_class = path->traffic_class,
                                .hop_limit = path->hop_limit,
                                .service_level = path->service_level};

    if (run->mtu)
        prefix.mtu_and_format |= (uint8_t)__builtin_ctz(run->mtu);
    if (path->global)
        prefix.service_level |= SHM_GLOBAL;
    if (carries_ack)
        prefix.service_level |= SHM_WITH_ACK;
    return prefix;
}

/* Returns 1, 0 if the ring is full, EMIT_FAULT or LINK_NOT_CONNECTED. */
static int write_record(struct shm_sender *sender, struct link_route *route, const struct path *path,
                        const struct packet *run, const struct span *payload, uint32_t offset)
{
    bool carries_ack = route->ack_state == ACK_HELD;
    uint32_t head_size = sizeof(struct shm_prefix) + opcode_table[run->opcode].header_size;
    struct ring_reservation reservation;

    enum ring_result result =
        ring_reserve(&sender->writer, head_size + run->length + (carries_ack ? ACK_SIZE : 0), &reservation);
    if (result == RING_CLOSED)
        return LINK_NOT_CONNECTED;
    route->position = reservation.end;
    if (result == RING_FULL)
        return 0;
    uint8_t *record = reservation.record->bytes;
    bool readable = true;
    if (run->length >= STREAMING_MIN_LENGTH)
        readable = streaming_read(&sender->streaming, payload, offset, record + head_size, run->length);
    else if (run->length)
        readable = span_read(payload, offset, record + head_size, run->length, NULL);
    struct shm_prefix prefix = prefix_of(path, run, carries_ack);
    memcpy(record, &prefix, sizeof prefix);
    packet_build(record + sizeof prefix, run);
    if (carries_ack && readable) {
        memcpy(record + head_size + run->length, route->ack, ACK_SIZE);
        route->ack_state = ACK_NOT_HELD;
    }
    route->saw_pause = opcode_is_unreliable(run->opcode) && ring_shows_pause(sender->writer.ring, run->dest_qp);
    ring_commit(&sender->writer, &reservation, readable, wake_reader);
    return readable ? 1 : EMIT_FAULT;
}

static int write_run(struct shm_sender *sender, struct link_route *route, const struct path *path,
                     const struct packet *run, const struct span *payload)
{
    uint32_t count = packet_count(run), done = 0;

    if (run->length <= RECORD_PAYLOAD) {
        int result = write_record(sender, route, path, run, payload, 0);
        return result > 0 ? (int)count : result;
    }
    while (done < count) {
        struct packet part = *run;
        uint32_t packets = MIN(count - done, RECORD_PAYLOAD / run->mtu);
        packet_narrow(&part, done, packets);
        /* The ring may fill before the run ends, and an ACK costs little here. */
        part.ack_request = run->ack_request;
        int result = write_record(sender, route, path, &part, payload, done * run->mtu);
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

int shm_send(struct link_channel *channel, struct link_route *route, const struct path *path, const struct packet *run,
             const struct span *payload)
{
    struct shm_sender *sender = sender_of(channel);
    bool is_paused = route->saw_pause && ring_is_paused(&sender->writer, run->dest_qp);
    int taken = is_paused ? 0 : write_run(sender, route, path, run, payload);

    if (opcode_is_unreliable(run->opcode) && has_been_full_too_long(sender, taken == 0))
        return (int)packet_count(run);
    return taken;
}

/* Sure unless another thread sends first, or the reader pauses the QP meanwhile. */
bool shm_admit_staged(struct link_channel *channel, const struct packet *packet)
{
    struct ring_writer *writer = &sender_of(channel)->writer;

    if (opcode_is_unreliable(packet->opcode) && ring_is_paused(writer, packet->dest_qp))
        return false;
    return ring_has_room(writer, sizeof(struct shm_prefix) + MAX_HEADER_SIZE + MAX_MTU);
}

bool shm_send_staged(struct link_channel *channel, struct link_route *route, const struct staged_packet *staged)
{
    struct path path = *staged->path;

    if (staged->damaged)
        path.format |= SHM_DAMAGED;
    if (staged->recorded)
        path.service_level |= SHM_RECORDED;
    bool taken = shm_send(channel, route, &path, staged->packet, &staged->payload) != 0;
    sender_of(channel)->staged_positions[route->qp_number % STAGED_POSITIONS] = route->position;
    return taken;
}
