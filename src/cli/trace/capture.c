#include "cli/trace/capture.h"

#include <stdlib.h>

#include "base/bytes.h"
#include "base/util.h"

enum { MAX_BLOCK_SIZE = 16 << 20, MAX_INTERFACES = 4096, MAX_COMMENT_SIZE = 1024, LOOKAHEAD = 16 };

enum {
    BLOCK_SECTION = 0x0a0d0d0a,
    BLOCK_INTERFACE = 1,
    BLOCK_OLD_PACKET = 2,
    BLOCK_SIMPLE_PACKET = 3,
    BLOCK_PACKET = 6,
    BYTE_ORDER_MAGIC = 0x1a2b3c4d,
};

enum { OPTION_END = 0, OPTION_COMMENT = 1, OPTION_FLAGS = 2, OPTION_RESOLUTION = 9, OPTION_TIME_OFFSET = 14 };

struct interface {
    uint32_t link_type, snap_length;
    uint64_t ticks_per_second, offset_seconds;
};

struct option {
    uint16_t code, size;
    const uint8_t *value;
};

struct capture {
    capture_read_fn *read;
    void *context;
    bool (*next)(struct capture *, struct record *);
    const char *format, *problem;
    bool big_endian;
    uint32_t pcap_header_size;
    uint64_t records, last_time;
    uint32_t interface_count;
    uint8_t *block;    /* moves when it grows */
    size_t room, held; /* its size, and how much of the current block is in it */
    struct interface interfaces[MAX_INTERFACES];
    uint8_t comment[MAX_COMMENT_SIZE];
};

static bool fail(struct capture *capture, const char *problem)
{
    capture->problem = problem;
    return false;
}

static uint16_t get16(const struct capture *capture, const uint8_t *at)
{
    return capture->big_endian ? get_be16(at) : __builtin_bswap16(get_be16(at));
}

static uint32_t get32(const struct capture *capture, const uint8_t *at)
{
    return capture->big_endian ? get_be32(at) : get_le32(at);
}

/* Reads until the first `size` bytes of the current block are held. Ending between blocks is no problem. */
static bool hold(struct capture *capture, uint64_t size)
{
    if (size > MAX_BLOCK_SIZE)
        return fail(capture, "the file is damaged: a record claims to be larger than 16 MiB");
    if (size > capture->room) {
        uint8_t *larger = realloc(capture->block, size);
        if (!larger)
            return fail(capture, "out of memory");
        capture->block = larger;
        capture->room = size;
    }
    if (size > capture->held)
        capture->held += capture->read(capture->context, capture->block + capture->held, size - capture->held);
    if (capture->held >= size)
        return true;
    return fail(capture, capture->held ? "the file is truncated: it ends in the middle of a record" : NULL);
}

static uint64_t ticks_to_time(const struct interface *interface, uint64_t ticks)
{
    return (uint64_t)((unsigned __int128)ticks * NANOSECONDS / interface->ticks_per_second) +
           interface->offset_seconds * NANOSECONDS;
}

static bool next_pcap(struct capture *capture, struct record *record)
{
    if (!hold(capture, capture->pcap_header_size))
        return false;
    record->captured = get32(capture, capture->block + 8);
    if (!hold(capture, (uint64_t)capture->pcap_header_size + record->captured))
        return false;

    const uint8_t *header = capture->block;
    record->time =
        (uint64_t)get32(capture, header) * NANOSECONDS + ticks_to_time(capture->interfaces, get32(capture, header + 4));
    record->size = get32(capture, header + 12);
    record->link_type = capture->interfaces[0].link_type;
    record->bytes = header + capture->pcap_header_size;
    return true;
}

uint64_t erf_time(const uint8_t *header)
{
    uint64_t fraction = ((uint64_t)get_le32(header) * NANOSECONDS + (1U << 31)) >> 32;
    return (uint64_t)get_le32(header + 4) * NANOSECONDS + fraction;
}

static bool next_erf(struct capture *capture, struct record *record)
{
    if (!hold(capture, ERF_HEADER_SIZE))
        return false;
    record->captured = get_be16(capture->block + 10);
    if (record->captured < ERF_HEADER_SIZE)
        return fail(capture, "the file is damaged: a record is shorter than its own header");
    if (!hold(capture, record->captured))
        return false;
    record->time = erf_time(capture->block);
    record->link_type = LINK_TYPE_ERF;
    record->bytes = capture->block;
    return true;
}

/* Steps `offset` over the next option of a block whose options stop at `end`. */
static bool next_option(const struct capture *capture, uint32_t *offset, uint32_t end, struct option *option)
{
    const uint8_t *at = capture->block + *offset;

    if (*offset + 4 > end)
        return false;
    *option = (struct option){get16(capture, at), get16(capture, at + 2), at + 4};
    *offset += 4 + roundup(option->size, 4U);
    return option->code != OPTION_END && *offset <= end;
}

/* A power of two if the top bit is set, and otherwise of ten. Gives 0 if it does not fit. */
static uint64_t resolution_decode(uint8_t code)
{
    uint64_t ticks = 1;
    for (unsigned i = 0; i < (code & 0x7fU); i++)
        if (__builtin_mul_overflow(ticks, code & 0x80 ? 2U : 10U, &ticks))
            return 0;
    return ticks;
}

static bool read_interface(struct capture *capture, uint32_t end)
{
    struct option option;

    if (end < 16)
        return fail(capture, "the file is damaged: an interface block is too short");
    if (capture->interface_count == MAX_INTERFACES)
        return fail(capture, "a section has more than 4096 interfaces");
    struct interface *interface = &capture->interfaces[capture->interface_count++];
    *interface =
        (struct interface){get16(capture, capture->block + 8), get32(capture, capture->block + 12), 1000000, 0};
    for (uint32_t offset = 16; next_option(capture, &offset, end, &option);) {
        if (option.code == OPTION_RESOLUTION && option.size == 1)
            interface->ticks_per_second = resolution_decode(option.value[0]);
        if (option.code == OPTION_TIME_OFFSET && option.size == 8)
            interface->offset_seconds = capture->big_endian ? get_be64(option.value) : get_le64(option.value);
    }
    return interface->ticks_per_second || fail(capture, "the file is damaged: a timestamp resolution is impossible");
}

static void add_comment(struct capture *capture, struct record *record, const void *text, size_t size)
{
    size = MIN(size, MAX_COMMENT_SIZE - record->comment_size);
    memcpy(capture->comment + record->comment_size, text, size);
    record->comment = capture->comment;
    record->comment_size += size;
}

static void read_packet_options(struct capture *capture, struct record *record, uint32_t offset, uint32_t end)
{
    struct option option;

    while (next_option(capture, &offset, end, &option)) {
        if (option.code == OPTION_COMMENT) {
            if (record->comment)
                add_comment(capture, record, "; ", 2);
            add_comment(capture, record, option.value, option.size);
        }
        if (option.code == OPTION_FLAGS && option.size == 4) {
            uint32_t direction = get32(capture, option.value) & 3;
            record->direction = direction <= DIRECTION_OUT ? direction : DIRECTION_UNKNOWN;
        }
    }
}

static bool read_packet(struct capture *capture, struct record *record, uint32_t type, uint32_t end)
{
    const uint8_t *block = capture->block;
    uint32_t start = type == BLOCK_SIMPLE_PACKET ? 12 : 28;

    if (end < start)
        return fail(capture, "the file is damaged: a packet block is too short");
    if (type != BLOCK_SIMPLE_PACKET)
        record->interface = type == BLOCK_PACKET ? get32(capture, block + 8) : get16(capture, block + 8);
    if (record->interface >= capture->interface_count)
        return fail(capture, "the file is damaged: a packet names an interface that was never described");

    const struct interface *interface = &capture->interfaces[record->interface];
    record->link_type = interface->link_type;
    record->bytes = block + start;
    record->size = get32(capture, block + start - 4);
    if (type == BLOCK_SIMPLE_PACKET) {
        uint32_t room = interface->snap_length ? MIN(interface->snap_length, end - start) : end - start;
        record->captured = MIN(record->size, room);
        record->time = capture->last_time; /* this kind has none of its own */
        return true;
    }
    record->captured = get32(capture, block + 20);
    if (record->captured > end - start)
        return fail(capture, "the file is damaged: a packet is longer than its block");
    record->time = ticks_to_time(interface, (uint64_t)get32(capture, block + 12) << 32 | get32(capture, block + 16));
    read_packet_options(capture, record, start + roundup(record->captured, 4U), end);
    return true;
}

/* Holds a whole pcapng block. Each section has its own byte order and interfaces. */
static bool hold_block(struct capture *capture)
{
    if (!hold(capture, 12))
        return false;
    const uint8_t *block = capture->block;
    if (get_le32(block) == BLOCK_SECTION) {
        capture->big_endian = get_be32(block + 8) == BYTE_ORDER_MAGIC;
        capture->interface_count = 0;
        if (get32(capture, block + 8) != BYTE_ORDER_MAGIC)
            return fail(capture, "the file is damaged: a section has no byte-order mark");
    }
    uint32_t size = get32(capture, block + 4);
    if (size < capture->held || size % 4)
        return fail(capture, "the file is damaged: a block has an impossible length");
    if (!hold(capture, size))
        return false;
    return get32(capture, capture->block + size - 4) == size ||
           fail(capture, "the file is damaged: a block's two lengths disagree");
}

static bool next_pcapng(struct capture *capture, struct record *record)
{
    for (; hold_block(capture); capture->held = 0) {
        uint32_t type = get32(capture, capture->block), end = (uint32_t)capture->held - 4;
        if (type == BLOCK_PACKET || type == BLOCK_OLD_PACKET || type == BLOCK_SIMPLE_PACKET)
            return read_packet(capture, record, type, end);
        if (type == BLOCK_INTERFACE && !read_interface(capture, end))
            return false;
    }
    return false;
}

static bool begin_pcap(struct capture *capture)
{
    static const struct {
        uint32_t magic, ticks_per_second, header_size;
    } kinds[] = {{0xa1b2c3d4, 1000000, 16}, {0xa1b23c4d, NANOSECONDS, 16}, {0xa1b2cd34, 1000000, 24}};

    capture->big_endian = capture->block[0] == 0xa1;
    for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
        if (get32(capture, capture->block) != kinds[i].magic || !hold(capture, 24))
            continue;
        /* The link type's upper half describes the frame check sequence. */
        capture->interfaces[0].link_type = get32(capture, capture->block + 20) & 0xffff;
        capture->interfaces[0].ticks_per_second = kinds[i].ticks_per_second;
        capture->pcap_header_size = kinds[i].header_size;
        capture->held = 0;
        return true;
    }
    return false;
}

/* ERF has no magic number, so the first record must be Ethernet, InfiniBand or provenance, of a likely size. */
static bool looks_like_erf(const uint8_t *header)
{
    enum { LONGEST = 16384 };
    unsigned type = header[8] & 0x7f, size = get_be16(header + 10);

    return (type == 2 || type == 21 || type == 27) && size > ERF_HEADER_SIZE && size < LONGEST &&
           get_be16(header + 14) < LONGEST;
}

static void recognise(struct capture *capture)
{
    if (!hold(capture, LOOKAHEAD)) {
        fail(capture, capture->held ? "too short to be a capture" : "the file is empty");
    } else if (get_le32(capture->block) == BLOCK_SECTION) {
        capture->format = "pcapng";
        capture->next = next_pcapng;
    } else if (begin_pcap(capture)) {
        capture->format = "pcap";
        capture->next = next_pcap;
    } else if (capture->problem) {
        fail(capture, "the file is truncated: it ends inside its header");
    } else if (looks_like_erf(capture->block)) {
        capture->format = "ERF";
        capture->next = next_erf;
    } else {
        fail(capture, "not a pcap, pcapng or ERF capture, plain or gzipped");
    }
}

struct capture *capture_open(capture_read_fn *read, void *context)
{
    struct capture *capture = calloc(1, sizeof *capture);
    if (!capture)
        return NULL;

    capture->read = read;
    capture->context = context;
    recognise(capture);
    return capture;
}

void capture_close(struct capture *capture)
{
    if (capture)
        free(capture->block);
    free(capture);
}

bool capture_next(struct capture *capture, struct record *record)
{
    *record = (struct record){0};
    if (capture->problem || !capture->next(capture, record))
        return false;
    capture->held = 0;
    capture->last_time = record->time;
    record->frame.number = ++capture->records;
    record->size = MAX(record->size, record->captured);
    return true;
}

const char *capture_format(const struct capture *capture)
{
    return capture->format;
}

uint64_t capture_count(const struct capture *capture)
{
    return capture->records;
}

const char *capture_problem(const struct capture *capture)
{
    return capture->problem;
}
