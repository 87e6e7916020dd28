/* The life of a sender's segment. */
#include <errno.h>
#include <stdlib.h>

#include "fabric/local.h"
#include "link/shared_file.h"
#include "link/shm/shm.h"
#include "os/clock.h"
#include "os/descriptor.h"
#include "os/netdev.h"
#include "os/sys.h"

#define RECONNECT_INTERVAL MILLISECONDS(100)

/* A ring that has carried nothing for this long gives its pages back, if it has touched many. */
#define TIDY_INTERVAL MILLISECONDS(1000)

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

/* `segment` may be NULL. */
static void set_segment(struct shm_sender *sender, struct shm_segment *segment, uint64_t salt)
{
    for (unsigned i = 0; i < SHARDS; i++) {
        struct shm_writer *writer = &sender->writers[i];
        lock_take(&writer->lock);
        writer->segment = segment;
        writer->ring = (struct ring_writer){.salt = salt};
        lock_give(&writer->lock);
    }
    sender->is_connected = segment;
}

static void disconnect(struct shm_sender *sender)
{
    struct shm_link *shm = shm_of(sender->channel.link);
    struct links *links = shm->link.links;

    if (links->before_disconnect)
        links->before_disconnect(links, &sender->channel);
    lock_take(&shm->lock);
    struct shm_segment *segment = sender->writers[0].segment;
    set_segment(sender, NULL, 0);
    shm_forget_event_offers(sender);
    event_loop_close_watch(shm_loop(shm), &sender->watch);
    shm_unmap(segment, sender->maps);
    sender->failed_at = 0;
    lock_give(&shm->lock);
}

/* It reads to the end, since a hang-up may lie behind the offers. */
static void read_connection(struct watch *watch)
{
    struct shm_sender *sender = CONTAINER_OF(watch, struct shm_sender, watch);

    for (unsigned i = 0; i <= EVENT_SLOTS; i++) {
        struct shm_event_offer offer;
        int passed = -1;
        ssize_t size = local_receive(watch->fd, &offer, sizeof offer, &passed);
        if (size < 0 && errno == EAGAIN)
            return;
        if (size != sizeof offer) {
            descriptor_close(passed);
            disconnect(sender);
            return;
        }
        shm_take_event_offer(sender, &offer, passed);
    }
}

static bool connect_segment(struct shm_link *shm, struct shm_sender *sender, const struct path *path, uint8_t slot)
{
    sender->watch = (struct watch){control_socket_connect(slot, CONTROL_OFFER_RING), read_connection};
    if (sender->watch.fd < 0)
        return false;

    struct shm_offer offer;
    memset(&offer, 0, sizeof offer);
    offer.salt = sys_random() | 1;
    offer.source = path->source;
    offer.destination = path->destination;
    offer.source_lid = path->source_lid;
    offer.destination_lid = path->destination_lid;
    int file = shared_file_new("uroce-ring", sizeof(struct shm_segment));
    struct shm_segment *segment = shm_map(file, sender->maps);
    bool connected = segment &&
                     control_socket_send(sender->watch.fd, CONTROL_OFFER_RING, &offer, sizeof offer, file) == 0 &&
                     event_loop_add(shm_loop(shm), &sender->watch, EPOLLIN) == 0;
    descriptor_close(file);
    if (connected) {
        set_segment(sender, segment, offer.salt);
    } else {
        shm_unmap(segment, sender->maps);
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
    if (sender->is_connected)
        return false;
    return sender->failed_epoch != shm->epoch || now >= sender->failed_at + RECONNECT_INTERVAL;
}

struct link_channel *shm_find_channel(struct link *link, const struct path *path, uint8_t slot)
{
    struct shm_link *shm = shm_of(link);
    struct shm_sender *sender = look_up(shm, path, slot);
    if (sender && sender->is_connected)
        return &sender->channel;
    if (!sender && (slot == 0 || !is_local(shm, &path->destination)))
        return NULL;

    int saved_errno = errno;
    uint64_t now = clock_now();
    lock_take(&shm->lock);
    sender = find_or_add(shm, path, slot);
    if (sender && should_connect(shm, sender, now) && !connect_segment(shm, sender, path, slot)) {
        sender->failed_at = now;
        sender->failed_epoch = shm->epoch;
    }
    lock_give(&shm->lock);
    errno = saved_errno;
    return sender ? &sender->channel : NULL;
}

bool shm_is_connected(const struct link_channel *channel)
{
    return atomic_load_explicit(&shm_sender_of(channel)->is_connected, memory_order_relaxed);
}

/* Returns whether the ring is still long. */
static bool tidy_ring(struct shm_writer *writer)
{
    struct ring_writer *ring = &writer->ring;

    lock_take(&writer->lock);
    bool is_long = ring->touched > SHM_QUIET_BYTES;
    if (is_long && ring->position == writer->tidied_position && !ring_is_unread(ring, ring->position)) {
        shared_file_discard(ring->ring->bytes, RING_SIZE);
        ring_restart(ring);
        is_long = false;
    }
    writer->tidied_position = ring->position;
    lock_give(&writer->lock);
    return is_long;
}

uint64_t shm_tidy(struct link *link, uint64_t now)
{
    struct shm_link *shm = shm_of(link);

    if (!shm->has_long_ring)
        return NEVER;
    if (now >= shm->tidied_at + TIDY_INTERVAL) {
        shm->tidied_at = now;
        shm->has_long_ring = false;
        for (size_t slot = 0; slot < ARRAY_SIZE(shm->senders); slot++)
            for (struct shm_sender *sender = shm->senders[slot]; sender; sender = sender->next)
                for (unsigned i = 0; i < SHARDS; i++)
                    if (tidy_ring(&sender->writers[i]))
                        shm->has_long_ring = true;
    }
    return shm->has_long_ring ? shm->tidied_at + TIDY_INTERVAL : NEVER;
}
