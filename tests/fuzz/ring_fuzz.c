/*
 * A shared ring whose memory the input may change at any time. Until it does, the reader gets exactly what was
 * committed. Afterwards both ends must still stay inside the ring and return.
 */
#include "input.h"
#include "link/shm/shm.h"

enum { SALT = 0x5a17, MAX_STEPS = 300 };

static struct ring *ring;
static struct ring_writer writer;
static struct ring_reader reader;
static bool is_intact;
static uint32_t sizes[MAX_STEPS], written, read_count;

static void require_inside(const uint8_t *bytes, size_t size)
{
    REQUIRE(bytes >= ring->bytes && size <= RING_SIZE && bytes + size <= ring->bytes + RING_SIZE);
}

static void wake(struct ring_writer *unused)
{
}

static void write_record(void)
{
    struct ring_reservation reservation;
    uint32_t size = take(2) ? take(RING_MAX_RECORD) + 1 : take(256);
    bool valid = take(8) != 1;

    if (ring_reserve(&writer, size, &reservation) != RING_OK) {
        REQUIRE(!is_intact || ring_is_unread(&writer, reservation.end));
        return;
    }
    require_inside(reservation.record->bytes, size);
    take_bytes(reservation.record->bytes, MIN(size, sizeof(struct shm_prefix) + MAX_HEADER_SIZE));
    ring_commit(&writer, &reservation, valid, wake);
    if (valid)
        sizes[written++] = size;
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
    if (shm_decode(&arrival, record, size)) {
        const struct packet *packet = &arrival.packet;
        REQUIRE(opcode_table[packet->opcode].name && packet->mtu <= MAX_MTU);
        REQUIRE(!packet->length || (packet->payload > record && packet->payload + packet->length <= record + size));
    }
    ring_consume(&reader);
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
    ring_writer_open(&writer, ring, SALT);
    reader = (struct ring_reader){.ring = ring, .salt = SALT};
    is_intact = true;
    written = read_count = 0;

    for (int steps = 0; steps < MAX_STEPS && input.left; steps++) {
        uint32_t action = take(16);
        if (action < 7)
            write_record();
        else if (action < 12)
            read_record();
        else if (action == 12)
            ring_set_asleep(&reader, take(2));
        else
            scribble(action - 13);
    }
    REQUIRE(ring_writer_close(&writer));
    return 0;
}
