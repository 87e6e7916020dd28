/* The receiving end of the shared-memory link. All of it belongs to the thread with the right to receive. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>

#include "base/list.h"
#include "fabric/local.h"
#include "link/capture/recorder.h"
#include "link/counters.h"
#include "link/shm/shm.h"
#include "link/udp/udp.h"
#include "os/descriptor.h"
#include "os/log.h"
#include "os/sys.h"

/* What one ring may deliver before the others, and our own sending, get their turn. */
enum { TURN_RECORDS = 64, TURN_SIZE = 128 << 10 };

struct inbound {
    struct ring_reader reader; /* its ring is NULL until the hello has come */
    struct path path;
    const struct udp_socket *socket; /* of the destination address, which names the device */
    struct shm_watch watch;          /* closed once the writer has gone; what it wrote is still read */
    bool holding;
    struct list_node node;
};

static link_receiver *receive;
static struct shm_watch listener;
static uint8_t own_slot;
static struct list rings;

static void discard(struct inbound *inbound)
{
    shm_watch_close(&inbound->watch);
    shm_unmap(inbound->reader.ring);
    list_remove(&rings, &inbound->node);
    free(inbound);
}

/*
 * For a process that is short of memory or descriptors. Senders, those that wait to be accepted too, then use UDP
 * rather than lose packets in rings that nobody reads. The next path that this process prepares undoes it.
 */
static void stop_listening(void)
{
    shm_watch_close(&listener);
}

static void take_hello(struct inbound *inbound, const struct shm_hello *hello, int file)
{
    long seals = syscall(SYS_fcntl, file, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || syscall(SYS_lseek, file, 0L, SEEK_END) != sizeof(struct ring))
        return;
    inbound->reader = (struct ring_reader){.ring = shm_map(file), .salt = hello->salt};
    inbound->path = (struct path){.source = hello->source,
                                  .destination = hello->destination,
                                  .source_lid = hello->source_lid,
                                  .destination_lid = hello->destination_lid};
}

static void read_socket(struct shm_watch *watch)
{
    struct inbound *inbound = CONTAINER_OF(watch, struct inbound, watch);
    struct shm_hello hello;
    int file = -1;

    ssize_t size = local_receive(watch->fd, &hello, sizeof hello, &file);
    if (size < 0 && errno == EAGAIN)
        return;
    if (size == sizeof hello && file >= 0 && !inbound->reader.ring)
        take_hello(inbound, &hello, file);
    descriptor_close(file);
    if (size == sizeof hello && !inbound->reader.ring)
        stop_listening();
    if (!inbound->reader.ring)
        discard(inbound);
    else if (size <= 0)
        shm_watch_close(watch);
}

static void accept_ring(struct shm_watch *watch)
{
    int fd = local_accept(listener.fd, NULL);
    if (fd < 0 && (listener.fd < 0 || errno == EAGAIN || errno == EACCES))
        return;
    struct inbound *inbound = fd < 0 ? NULL : calloc(1, sizeof *inbound);
    if (inbound)
        inbound->watch = (struct shm_watch){fd, read_socket};
    if (inbound && shm_watch_add(&inbound->watch)) {
        list_append(&rings, &inbound->node);
        read_socket(&inbound->watch);
        return;
    }
    stop_listening();
    descriptor_close(fd);
    free(inbound);
}

void shm_listen(void)
{
    if (listener.fd >= 0 || settings()->wire)
        return;
    listener.fd = local_listen(settings()->port, shm_name(own_slot).text);
    if (!shm_watch_add(&listener))
        stop_listening();
}

void shm_start_receiving(uint8_t slot, link_receiver *receiver)
{
    own_slot = slot;
    receive = receiver;
    listener = (struct shm_watch){-1, accept_ring};
    shm_listen();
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

/* False if the receiver holds the record back. */
static bool take_record(struct inbound *inbound, const uint8_t *record, uint32_t size, uint64_t now)
{
    struct arrival arrival;

    if (!inbound->socket && !(inbound->socket = udp_find(&inbound->path.destination)))
        return true;
    arrival.path = inbound->path;
    arrival.device = inbound->socket->device;
    if (size > sizeof(struct shm_prefix) + ACK_SIZE &&
        record[offsetof(struct shm_prefix, service_level)] & SHM_WITH_ACK) {
        size -= ACK_SIZE;
        uint8_t ack[sizeof(struct shm_prefix) + ACK_SIZE];
        memcpy(ack, record, sizeof(struct shm_prefix));
        memcpy(ack + sizeof(struct shm_prefix), record + size, ACK_SIZE);
        if (shm_decode(&arrival, ack, sizeof ack))
            receive(&arrival, now);
    }
    bool valid = shm_decode(&arrival, record, size);
    if (valid && !arrival.damaged)
        return receive(&arrival, now);
    if (valid)
        recorder_arrived(&arrival);
    counter_add(arrival.device, valid ? COUNTER_BAD_ICRC : COUNTER_DROPPED_PACKETS, 1);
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
        inbound->holding = !take_record(inbound, record, size, now);
        if (inbound->holding)
            break;
        ring_consume(reader);
    }
    return taken;
}

unsigned shm_receive(uint64_t now)
{
    unsigned taken = 0;
    LIST_EACH (struct inbound, inbound, &rings, node)
        if (inbound->reader.ring)
            taken += drain(inbound, now);
    return taken;
}

bool shm_prepare_sleep(bool listening)
{
    bool empty = true;
    uint32_t size;

    LIST_EACH (struct inbound, inbound, &rings, node) {
        if (!inbound->reader.ring)
            continue;
        ring_set_asleep(&inbound->reader, listening && !inbound->holding);
        empty &= !listening || inbound->holding || !ring_peek(&inbound->reader, &size);
    }
    return empty;
}

void shm_wake(bool descriptor_ready)
{
    shm_prepare_sleep(false);
    if (descriptor_ready)
        shm_dispatch();
}

void shm_forget_inbound(void)
{
    LIST_EACH (struct inbound, inbound, &rings, node)
        free(inbound);
    rings = (struct list){0};
}
