/* The receiving end of the shared-memory link. All of it needs the worker's lock. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>

#include "base/list.h"
#include "fabric/local.h"
#include "link/shm/shm.h"
#include "os/descriptor.h"
#include "os/log.h"
#include "os/sys.h"

/* What one ring may deliver before the others, and our own sending, get their turn. */
enum { TURN_RECORDS = 64, TURN_SIZE = 128 << 10 };

struct inbound {
    struct ring_reader reader; /* its ring is NULL until the offer has come */
    struct path path;
    struct shm_link *shm;
    struct port *port;  /* of the destination address */
    struct watch watch; /* closed once the writer has gone; what it wrote is still read */
    bool deferring;
    struct list_node node;
};

static void discard(struct inbound *inbound)
{
    struct shm_link *shm = inbound->shm;

    event_loop_close_watch(shm_loop(shm), &inbound->watch);
    shm_unmap(inbound->reader.ring);
    list_remove(&shm->inbound, &inbound->node);
    free(inbound);
}

/*
 * For a process that is short of memory or descriptors. Senders, those that wait to be accepted too, then use UDP
 * rather than lose packets in rings that nobody reads. The next path that this process prepares undoes it.
 */
static void stop_listening(struct shm_link *shm)
{
    event_loop_close_watch(shm_loop(shm), &shm->listener);
}

static void map_offer(struct inbound *inbound, const struct shm_offer *offer, int file)
{
    long seals = syscall(SYS_fcntl, file, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || syscall(SYS_lseek, file, 0L, SEEK_END) != sizeof(struct ring))
        return;
    inbound->reader = (struct ring_reader){.ring = shm_map(file), .salt = offer->salt};
    inbound->path = (struct path){.source = offer->source,
                                  .destination = offer->destination,
                                  .source_lid = offer->source_lid,
                                  .destination_lid = offer->destination_lid};
}

static void read_socket(struct watch *watch)
{
    struct inbound *inbound = CONTAINER_OF(watch, struct inbound, watch);
    struct shm_link *shm = inbound->shm;
    struct shm_offer offer;
    int file = -1;

    ssize_t size = local_receive(watch->fd, &offer, sizeof offer, &file);
    if (size < 0 && errno == EAGAIN)
        return;
    if (size == sizeof offer && file >= 0 && !inbound->reader.ring)
        map_offer(inbound, &offer, file);
    descriptor_close(file);
    if (size == sizeof offer && !inbound->reader.ring)
        stop_listening(shm);
    if (!inbound->reader.ring)
        discard(inbound);
    else if (size <= 0)
        event_loop_close_watch(shm_loop(shm), watch);
}

static void accept_ring(struct watch *watch)
{
    struct shm_link *shm = CONTAINER_OF(watch, struct shm_link, listener);

    int fd = local_accept(shm->listener.fd, NULL);
    if (fd < 0 && (shm->listener.fd < 0 || errno == EAGAIN || errno == EACCES))
        return;
    struct inbound *inbound = fd < 0 ? NULL : malloc(sizeof *inbound);
    if (inbound)
        *inbound = (struct inbound){.shm = shm, .watch = {fd, read_socket}};
    if (inbound && event_loop_add(shm_loop(shm), &inbound->watch, EPOLLIN) == 0) {
        list_append(&shm->inbound, &inbound->node);
        read_socket(&inbound->watch);
        return;
    }
    stop_listening(shm);
    descriptor_close(fd);
    free(inbound);
}

void shm_listen(struct shm_link *shm)
{
    if (shm->listener.fd >= 0 || settings()->wire)
        return;
    shm->listener = (struct watch){local_listen(settings()->port, shm_name(shm->slot).text), accept_ring};
    if (event_loop_add(shm_loop(shm), &shm->listener, EPOLLIN))
        stop_listening(shm);
}

bool shm_decode(struct arrival *arrival, const uint8_t *record, uint32_t size)
{
    if (size < sizeof(struct shm_prefix))
        return false;
    struct shm_prefix prefix = *(const volatile struct shm_prefix *)record;
    unsigned mtu_shift = prefix.mtu_and_format & SHM_MTU_MASK;

    arrival->path.format = prefix.mtu_and_format >> SHM_FORMAT_SHIFT;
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

/* False if the receiver defers the record. */
static bool take_record(struct inbound *inbound, const uint8_t *record, uint32_t size, uint64_t now)
{
    struct links *links = inbound->shm->link.links;
    struct arrival arrival;

    if (!inbound->port)
        inbound->port = link_find_port(links, &inbound->path.destination);
    if (!inbound->port)
        return true;
    arrival.path = inbound->path;
    arrival.port = inbound->port;
    if (size > sizeof(struct shm_prefix) + ACK_SIZE &&
        record[offsetof(struct shm_prefix, service_level)] & SHM_WITH_ACK) {
        size -= ACK_SIZE;
        uint8_t ack[sizeof(struct shm_prefix) + ACK_SIZE];
        memcpy(ack, record, sizeof(struct shm_prefix));
        memcpy(ack + sizeof(struct shm_prefix), record + size, ACK_SIZE);
        if (shm_decode(&arrival, ack, sizeof ack))
            links->receiver(links, &arrival, now);
    }
    bool valid = shm_decode(&arrival, record, size);
    if (valid && !arrival.damaged)
        return links->receiver(links, &arrival, now);
    if (valid)
        recorder_arrived(links, &arrival);
    port_count(arrival.port, valid ? COUNTER_BAD_ICRC : COUNTER_DROPPED_PACKETS, 1);
    return true;
}

static unsigned drain(struct inbound *inbound, uint64_t now)
{
    struct ring_reader *reader = &inbound->reader;
    uint64_t start = reader->position;
    unsigned taken = 0;

    for (uint32_t size; taken < TURN_RECORDS && reader->position - start < TURN_SIZE; taken++) {
        const uint8_t *record = ring_peek(reader, &size);
        if (!record) {
            if (inbound->watch.fd < 0 || reader->broken)
                discard(inbound);
            break;
        }
        inbound->deferring = !take_record(inbound, record, size, now);
        if (inbound->deferring)
            break;
        ring_consume(reader);
    }
    return taken;
}

unsigned shm_receive(struct link *link, uint64_t now)
{
    unsigned taken = 0;
    LIST_EACH (struct inbound, inbound, &shm_of(link)->inbound, node)
        if (inbound->reader.ring)
            taken += drain(inbound, now);
    return taken;
}

int shm_prepare_sleep(struct link *link, struct pollfd *fds, bool listening, uint64_t until)
{
    bool has_records = false;
    uint32_t size;

    LIST_EACH (struct inbound, inbound, &shm_of(link)->inbound, node) {
        if (!inbound->reader.ring)
            continue;
        bool wants_waking = listening && !inbound->deferring;
        ring_set_asleep(&inbound->reader, wants_waking);
        if (wants_waking && ring_peek(&inbound->reader, &size))
            has_records = true;
    }
    return has_records ? -1 : 0;
}

void shm_wake(struct link *link, const struct pollfd *fds, int count, uint64_t now)
{
    shm_prepare_sleep(link, NULL, false, 0);
}
