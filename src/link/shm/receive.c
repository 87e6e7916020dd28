/* The receiving end of the shared-memory link. All of it needs the worker's lock. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>

#include "base/list.h"
#include "fabric/local.h"
#include "link/shm/shm.h"
#include "os/descriptor.h"
#include "os/sys.h"

/* What one ring may deliver before the others, and our own sending, get their turn. */
enum { TURN_RECORDS = 64, TURN_SIZE = 128 << 10 };

struct inbound {
    struct ring_reader reader;
    struct path path;
    struct shm_link *shm;
    struct port *port;  /* of the destination address */
    struct watch watch; /* closed once the writer has gone; what it wrote is still read */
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

/* NULL unless the file has a ring's size and cannot shrink, which would make us fault. */
static struct ring *map_offered(int file)
{
    long seals = syscall(SYS_fcntl, file, F_GET_SEALS);

    if (seals < 0 || !(seals & F_SEAL_SHRINK) || syscall(SYS_lseek, file, 0L, SEEK_END) != sizeof(struct ring))
        return NULL;
    return shm_map(file);
}

static void read_wake_up(struct watch *watch)
{
    const struct inbound *inbound = CONTAINER_OF(watch, struct inbound, watch);
    char byte;

    ssize_t size = local_receive(watch->fd, &byte, sizeof byte, NULL);
    if (size == 0 || (size < 0 && errno != EAGAIN))
        event_loop_close_watch(shm_loop(inbound->shm), watch);
}

/* Takes over the connection. `file` is -1 if there was no room for its descriptor. */
static bool add_inbound(struct shm_link *shm, int connection, const struct shm_offer *offer, int file)
{
    struct inbound *inbound = malloc(sizeof *inbound);
    if (!inbound) {
        descriptor_close(connection);
        return false;
    }
    *inbound = (struct inbound){.reader = {.ring = map_offered(file), .salt = offer->salt},
                                .path = {.source = offer->source,
                                         .destination = offer->destination,
                                         .source_lid = offer->source_lid,
                                         .destination_lid = offer->destination_lid},
                                .shm = shm,
                                .watch = {connection, read_wake_up}};
    if (!inbound->reader.ring || event_loop_add(shm_loop(shm), &inbound->watch, EPOLLIN)) {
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

static void take_record(struct inbound *inbound, const uint8_t *record, uint32_t size, uint64_t now)
{
    struct links *links = inbound->shm->link.links;
    struct arrival arrival;

    if (!inbound->port)
        inbound->port = link_find_port(links, &inbound->path.destination);
    if (!inbound->port)
        return;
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
    if (valid && !arrival.damaged) {
        links->receiver(links, &arrival, now);
        return;
    }
    if (valid)
        recorder_arrived(links, &arrival);
    port_count(arrival.port, valid ? COUNTER_BAD_ICRC : COUNTER_DROPPED_PACKETS, 1);
}

static unsigned read_ring(struct inbound *inbound, unsigned most_records, uint64_t most_bytes, uint64_t now)
{
    struct ring_reader *reader = &inbound->reader;
    uint64_t start = reader->position;
    unsigned taken = 0;

    for (uint32_t size; taken < most_records && reader->position - start < most_bytes; taken++) {
        const uint8_t *record = ring_peek(reader, &size);
        if (!record) {
            if (inbound->watch.fd < 0 || reader->broken)
                discard(inbound);
            break;
        }
        inbound->shm->reading = reader->ring;
        take_record(inbound, record, size, now);
        inbound->shm->reading = NULL;
        ring_consume(reader);
    }
    return taken;
}

unsigned shm_receive(struct link *link, uint64_t now)
{
    unsigned taken = 0;
    LIST_EACH (struct inbound, inbound, &shm_of(link)->inbound, node)
        taken += read_ring(inbound, TURN_RECORDS, TURN_SIZE, now);
    return taken;
}

unsigned shm_drain(struct link *link, uint64_t now)
{
    unsigned taken = 0;
    LIST_EACH (struct inbound, inbound, &shm_of(link)->inbound, node)
        taken += read_ring(inbound, UINT_MAX, RING_SIZE, now);
    return taken;
}

void shm_pause(struct link *link, uint32_t qp_number, bool paused)
{
    LIST_EACH (struct inbound, inbound, &shm_of(link)->inbound, node)
        ring_set_paused(inbound->reader.ring, qp_number, paused);
}

static _Atomic uint32_t *delivered_entry(struct ring *ring, const struct qp *qp)
{
    return &ring->delivered[qp->attr.dest_qp_num % RING_WRITER_QPS];
}

bool shm_prepare_ack(struct link *link, struct link_route *route, const struct qp *qp)
{
    struct ring *ring = shm_of(link)->reading;

    /* This maps the page, and changes nothing. */
    if (ring)
        atomic_fetch_or((volatile _Atomic uint32_t *)delivered_entry(ring, qp), 0);
    return ring;
}

bool shm_record_ack(struct link *link, struct link_route *route, const struct qp *qp, uint32_t psn,
                    const struct packet *extension_ack)
{
    struct ring *ring = shm_of(link)->reading;

    if (!ring || extension_ack)
        return false;
    route->ack_is_urgent = false;
    route->ring_record.word = delivered_entry(ring, qp);
    route->ring_record.value = SHM_DELIVERED | psn;
    /* Release: the message is in place before its sender can learn that. */
    atomic_store_explicit(route->ring_record.word, route->ring_record.value, memory_order_release);
    return true;
}

/* The entry may be another QP's by now, if the writer's has been connected anew. */
void shm_forget_ack(struct link *link, struct link_route *route)
{
    LIST_EACH (struct inbound, inbound, &shm_of(link)->inbound, node) {
        const struct ring *ring = inbound->reader.ring;
        if ((uintptr_t)route->ring_record.word - (uintptr_t)ring->delivered < sizeof ring->delivered)
            atomic_compare_exchange_strong(route->ring_record.word, &route->ring_record.value, 0);
    }
    route->ring_record.word = NULL;
}

int shm_prepare_sleep(struct link *link, struct pollfd *fds, bool listening, uint64_t until)
{
    bool has_records = false;
    uint32_t size;

    LIST_EACH (struct inbound, inbound, &shm_of(link)->inbound, node) {
        ring_set_asleep(&inbound->reader, listening);
        if (listening && ring_peek(&inbound->reader, &size))
            has_records = true;
    }
    return has_records ? -1 : 0;
}

void shm_wake(struct link *link, const struct pollfd *fds, int count, uint64_t now)
{
    shm_prepare_sleep(link, NULL, false, 0);
}
