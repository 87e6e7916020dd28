/* The sending end of the shared-memory link. */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "fabric/local.h"
#include "link/shm/shm.h"
#include "link/shm/streaming.h"
#include "link/udp/udp.h"
#include "os/block_signals.h"
#include "os/clock.h"
#include "os/descriptor.h"
#include "os/netdev.h"
#include "os/settings.h"
#include "os/sys.h"

/* Long enough to spread a record's cost, and short enough that the two copies overlap. */
enum { RECORD_PAYLOAD = 32 << 10, MAX_LOCAL_ADDRESSES = 64 };

#define RECONNECT_INTERVAL MILLISECONDS(100)
/* Unreliable packets wait this long for a reader that has stopped, and are then dropped. */
#define UNRELIABLE_PATIENCE MILLISECONDS(1000)

struct shm_sender {
    _Alignas(64) struct ring_writer writer;
    _Atomic uint64_t full_since; /* 0 unless the last unreliable packet found no room */
    struct streaming streaming;
    struct shm_watch watch;
    struct gid source, destination;
    uint64_t failed_at, failed_epoch;
    struct shm_sender *next;
};

/* Covers connecting and closing. The lists only grow, and are published with release, so readers take no lock. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct shm_sender *_Atomic senders[256];
static struct gid local_addresses[MAX_LOCAL_ADDRESSES];
static _Atomic unsigned local_count;
static _Atomic uint64_t epoch = 1; /* steps whenever a new peer may have appeared */

static bool is_local(const struct gid *address)
{
    unsigned count = atomic_load_explicit(&local_count, memory_order_acquire);
    for (unsigned i = 0; i < count; i++)
        if (gid_equal(&local_addresses[i], address))
            return true;
    return false;
}

bool shm_prepare(const struct gid *destination, unsigned scope)
{
    struct route route;

    if (shm_descriptor() < 0 || settings()->wire || gid_is_multicast(destination))
        return false;
    if (!is_local(destination)) {
        if (local_count == MAX_LOCAL_ADDRESSES ||
            !(udp_find(destination) || (netdev_route(destination, scope, &route) == 0 && route.local)))
            return false;
        local_addresses[local_count] = *destination;
        atomic_store_explicit(&local_count, local_count + 1, memory_order_release);
    }
    shm_listen();
    /* The slot may have a new owner, whose predecessor's hang-up is still unread. */
    bool took_events = shm_dispatch();
    epoch++;
    return took_events;
}

static void disconnect(struct shm_watch *watch)
{
    struct shm_sender *sender = CONTAINER_OF(watch, struct shm_sender, watch);

    pthread_mutex_lock(&lock);
    while (!ring_writer_close(&sender->writer))
        sched_yield();
    shm_watch_close(watch);
    shm_unmap(sender->writer.ring);
    sender->failed_at = 0;
    pthread_mutex_unlock(&lock);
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

static bool connect_ring(struct shm_sender *sender, const struct path *path, uint8_t slot)
{
    sender->watch = (struct shm_watch){local_connect(settings()->port, shm_name(slot).text, NULL), disconnect};
    if (sender->watch.fd < 0)
        return false;

    struct shm_hello hello;
    memset(&hello, 0, sizeof hello);
    hello.salt = sys_random() | 1;
    hello.source = path->source;
    hello.destination = path->destination;
    hello.source_lid = path->source_lid;
    hello.destination_lid = path->destination_lid;
    int file = make_ring_file();
    struct ring *ring = file < 0 ? NULL : shm_map(file);
    bool connected =
        ring && local_send(sender->watch.fd, &hello, sizeof hello, file) == 0 && shm_watch_add(&sender->watch);
    descriptor_close(file);
    if (connected) {
        ring_writer_open(&sender->writer, ring, hello.salt);
    } else {
        shm_unmap(ring);
        shm_watch_close(&sender->watch);
    }
    return connected;
}

static struct shm_sender *look_up(const struct path *path, uint8_t slot)
{
    struct shm_sender *sender = atomic_load_explicit(&senders[slot], memory_order_acquire);
    while (sender &&
           !(gid_equal(&sender->source, &path->source) && gid_equal(&sender->destination, &path->destination)))
        sender = sender->next;
    return sender;
}

static struct shm_sender *find_or_add(const struct path *path, uint8_t slot)
{
    struct shm_sender *sender = look_up(path, slot);
    if (sender || !(sender = aligned_alloc(_Alignof(struct shm_sender), sizeof *sender)))
        return sender;
    *sender = (struct shm_sender){.source = path->source, .destination = path->destination, .next = senders[slot]};
    atomic_store_explicit(&senders[slot], sender, memory_order_release);
    return sender;
}

struct shm_sender *shm_find(const struct path *path, uint8_t slot)
{
    struct shm_sender *sender = look_up(path, slot);
    if (sender && shm_is_connected(sender))
        return sender;
    if (!sender && (slot == 0 || !is_local(&path->destination)))
        return NULL;

    int saved_errno = errno;
    uint64_t now = clock_now();
    pthread_mutex_lock(&lock);
    sender = find_or_add(path, slot);
    if (sender && !shm_is_connected(sender) &&
        (sender->failed_epoch != epoch || now >= sender->failed_at + RECONNECT_INTERVAL) &&
        !connect_ring(sender, path, slot)) {
        sender->failed_at = now;
        sender->failed_epoch = epoch;
    }
    pthread_mutex_unlock(&lock);
    errno = saved_errno;
    return sender;
}

bool shm_is_connected(const struct shm_sender *sender)
{
    return ring_writer_is_open(&sender->writer);
}

bool shm_has_room(struct shm_sender *sender)
{
    return ring_has_room(&sender->writer, sizeof(struct shm_prefix) + MAX_HEADER_SIZE + MAX_MTU);
}

bool shm_is_unread(struct shm_sender *sender, uint64_t position)
{
    /* The hang-up may be unread, or the program may have closed the socket behind our back. */
    return ring_is_unread(&sender->writer, position) && !local_is_hung_up(sender->watch.fd);
}

static void wake_reader(struct ring_writer *writer)
{
    const struct shm_sender *sender = CONTAINER_OF(writer, struct shm_sender, writer);
    int saved_errno = errno;
    syscall(SYS_sendto, sender->watch.fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);
    errno = saved_errno;
}

/* Returns 1, 0 if the ring is full, EMIT_FAULT or SHM_NOT_CONNECTED. */
static int write_record(struct link_route *route, const struct path *path, const struct packet *run,
                        const struct span *payload, uint32_t offset)
{
    struct shm_sender *sender = route->shared;
    bool carries_ack = route->ack_state == ACK_HELD;
    uint32_t head_size = sizeof(struct shm_prefix) + opcode_table[run->opcode].header_size;
    struct ring_reservation reservation;

    enum ring_result result =
        ring_reserve(&sender->writer, head_size + run->length + (carries_ack ? ACK_SIZE : 0), &reservation);
    if (result == RING_CLOSED)
        return SHM_NOT_CONNECTED;
    route->position = reservation.end;
    if (result == RING_FULL)
        return 0;
    uint8_t *record = reservation.record->bytes;
    bool readable = run->length >= STREAMING_MIN_LENGTH
                        ? streaming_read(&sender->streaming, payload, offset, record + head_size, run->length)
                        : run->length == 0 || span_read(payload, offset, record + head_size, run->length, NULL);
    struct shm_prefix prefix = {
        (uint8_t)((run->mtu ? __builtin_ctz(run->mtu) : 0) | path->format << SHM_FORMAT_SHIFT), path->traffic_class,
        path->hop_limit, path->service_level | (path->global ? SHM_GLOBAL : 0) | (carries_ack ? SHM_WITH_ACK : 0)};
    memcpy(record, &prefix, sizeof prefix);
    packet_build(record + sizeof prefix, run);
    if (carries_ack && readable) {
        memcpy(record + head_size + run->length, route->ack, ACK_SIZE);
        route->ack_state = ACK_NOT_HELD;
    }
    ring_commit(&sender->writer, &reservation, readable, wake_reader);
    return readable ? 1 : EMIT_FAULT;
}

static int write_run(struct link_route *route, const struct path *path, const struct packet *run,
                     const struct span *payload)
{
    uint32_t count = packet_count(run), done = 0;

    if (run->length <= RECORD_PAYLOAD) {
        int result = write_record(route, path, run, payload, 0);
        return result > 0 ? (int)count : result;
    }
    while (done < count) {
        struct packet part = *run;
        uint32_t packets = MIN(count - done, RECORD_PAYLOAD / run->mtu);
        packet_narrow(&part, done, packets);
        /* The ring may fill before the run ends, and an ACK costs little here. */
        part.ack_request = run->ack_request;
        int result = write_record(route, path, &part, payload, done * run->mtu);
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
        return clock_now() > since + UNRELIABLE_PATIENCE;
    if (full || since)
        atomic_store_explicit(&sender->full_since, full ? clock_now() : 0, memory_order_relaxed);
    return false;
}

int shm_send(struct link_route *route, const struct path *path, const struct packet *run, const struct span *payload)
{
    struct shm_sender *sender = route->shared;

    int taken = write_run(route, path, run, payload);
    if (opcode_is_unreliable(run->opcode) && has_been_full_too_long(sender, taken == 0))
        return (int)packet_count(run);
    return taken;
}

void shm_before_fork(void)
{
    pthread_mutex_lock(&lock);
}

/* The child has neither the rings nor the sockets. */
void shm_after_fork(bool in_child)
{
    for (size_t slot = 0; in_child && slot < ARRAY_SIZE(senders); slot++) {
        for (struct shm_sender *sender; (sender = senders[slot]);) {
            senders[slot] = sender->next;
            free(sender);
        }
    }
    if (in_child) {
        local_count = 0;
        shm_forget();
    }
    pthread_mutex_unlock(&lock);
}
