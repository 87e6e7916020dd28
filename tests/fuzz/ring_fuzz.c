/*
 * A shared ring whose memory the input may change at any time. Until it does, the reader gets exactly what was
 * committed. Afterwards both ends must still stay inside the ring and return.
 */
#include "input.h"
#include "link/shm/shm.h"

enum { SALT = 0x5a17, MAX_STEPS = 300, BURST = 8 };

static struct ring *ring;
static struct ring_writer writer;
static struct ring_reader reader;
static bool is_intact;
static uint32_t sizes[MAX_STEPS * BURST], written, read_count;

static void require_inside(const uint8_t *bytes, size_t size)
{
    REQUIRE(bytes >= ring->bytes && size <= RING_SIZE && bytes + size <= ring->bytes + RING_SIZE);
}

static bool write_record(uint32_t size)
{
    struct ring_record *record = ring_reserve(&writer, size);

    if (!record) {
        REQUIRE(!is_intact || ring_is_unread(&writer, writer.position));
        return false;
    }
    require_inside(record->bytes, size);
    /* Zeros wherever an unread record's stamp could be. */
    for (uint32_t at = RING_ALIGNMENT; at < ring_footprint(size); at += RING_ALIGNMENT)
        memset((uint8_t *)record + at, 0, sizeof record->stamp);
    take_bytes(record->bytes, MIN(size, sizeof(struct shm_prefix) + MAX_HEADER_SIZE));
    if (take(8) != 1) {
        ring_commit(&writer, record, size);
        sizes[written++] = size;
    }
    return true;
}

static void write_records(void)
{
    uint32_t size = take(2) ? take(RING_MAX_RECORD) + 1 : take(2) ? take(RING_SMALL_RECORD) : take(256);

    for (uint32_t count = 1 + take(BURST); count && write_record(size); count--)
        continue;
}

/* Whatever prediction takes, the general path must read in the same way. */
static void compare_with_short(const uint8_t *record, uint32_t size)
{
    struct short_arrival predicted = {0};
    const struct short_packet *packet = &predicted.packet;
    struct arrival general = {0};

    if (!shm_decode_short(&predicted, record[sizeof(struct shm_prefix)], record, size) || packet->dest_qp > QPN_MASK)
        return;
    unsigned format = predicted.mtu_and_format >> SHM_FORMAT_SHIFT,
             mtu = 1U << (predicted.mtu_and_format & SHM_MTU_MASK);
    if (format > LINK_OPA || mtu < 256 || mtu > MAX_MTU)
        return;
    REQUIRE(shm_decode(&general, record, size - (packet->has_request && packet->has_ack ? ACK_SIZE : 0)));
    REQUIRE(general.packet.dest_qp == packet->dest_qp && general.path.format == format && !general.damaged);
    if (!packet->has_request) {
        REQUIRE(general.packet.opcode == OPCODE_ACKNOWLEDGE && general.packet.syndrome == short_syndrome(packet));
        return;
    }
    REQUIRE(general.packet.opcode == packet->opcode && general.packet.solicited == packet->solicited);
    REQUIRE(general.packet.payload == packet->payload && general.packet.length == packet->length);
    REQUIRE(!short_has_immediate(packet->opcode) || general.packet.immediate == packet->immediate);
    REQUIRE(!short_is_write(packet->opcode) ||
            (general.packet.address == packet->address && general.packet.rkey == packet->rkey &&
             general.packet.dma_length == packet->length));
}

static void read_record(void)
{
    struct arrival arrival = {0};
    uint32_t size;
    const uint8_t *record = ring_peek(&reader, &size);

    REQUIRE(!is_intact || (record ? read_count < written && size == sizes[read_count++] : read_count == written));
    if (!record)
        return;
    require_inside(record, size);
    compare_with_short(record, size);
    if (shm_decode(&arrival, record, size)) {
        const struct packet *packet = &arrival.packet;
        REQUIRE(opcode_table[packet->opcode].name && packet->mtu <= MAX_MTU);
        REQUIRE(!packet->length || (packet->payload > record && packet->payload + packet->length <= record + size));
    }
    ring_consume(&reader);
}

static void restart(void)
{
    if (ring_is_unread(&writer, writer.position))
        return;
    memset(ring->bytes, 0, sizeof ring->bytes);
    ring_restart(&writer);
}

static void scribble(uint32_t kind)
{
    struct ring_record *next = (struct ring_record *)(void *)(ring->bytes + reader.position % RING_SIZE);

    is_intact = false;
    if (kind == 0) {
        take_damage(&ring->consumed, sizeof ring->consumed);
    } else if (kind == 1) {
        take_damage(next, RING_ALIGNMENT);
    } else {
        next->stamp = reader.position + SALT;
        take_bytes(&next->size, sizeof next->size);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    input = (struct input){data, size};
    ring = ring ? ring : aligned_alloc(_Alignof(struct ring), sizeof *ring);
    memset(ring, 0, sizeof *ring);
    writer = (struct ring_writer){.ring = ring, .salt = SALT};
    reader = ring_reader_of(ring, SALT);
    is_intact = true;
    written = read_count = 0;

    for (int steps = 0; steps < MAX_STEPS && input.left; steps++) {
        uint32_t action = take(16);
        if (action < 7)
            write_records();
        else if (action < 12)
            for (uint32_t count = 1 + take(2 * BURST); count; count--)
                read_record();
        else if (action == 12)
            restart();
        else
            scribble(action - 13);
    }
    return 0;
}
