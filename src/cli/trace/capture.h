/*
 * Reads pcap, pcapng and ERF files as a stream of records. libpcap would refuse a pcapng file whose interfaces differ
 * in link type, and shows neither comments nor directions.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { NANOSECONDS = 1000000000, LINK_TYPE_ERF = 197, ERF_HEADER_SIZE = 16 };

/* One for each host of the largest lab, and a few more. */
enum { MAX_FILES = 256 };

/* Where Wireshark shows a record. */
struct frame_number {
    uint64_t file : 9; /* from 1, or 0 if there is only one */
    uint64_t number : 55;
};

enum direction { DIRECTION_UNKNOWN, DIRECTION_IN, DIRECTION_OUT };

/* Pointers last until the next record is read. */
struct record {
    struct frame_number frame;
    uint64_t time;        /* nanoseconds since 1970 */
    int64_t clock_offset; /* how far its file's clock is ahead, which has yet to be taken off */
    uint32_t link_type, interface;
    enum direction direction;
    const uint8_t *bytes;
    uint32_t captured, size; /* `size` is what was on the wire, and at least `captured` */
    const uint8_t *comment;  /* any bytes at all; several comments are joined */
    size_t comment_size;
};

/* Gives `size` bytes, or fewer only at the end of the input. */
typedef size_t capture_read_fn(void *context, void *buffer, size_t size);

struct capture;

/* Returns NULL only when out of memory. Input that is no capture has no format, and a problem that says so. */
struct capture *capture_open(capture_read_fn *read, void *context);
void capture_close(struct capture *capture);

/* Returns false at the end of the input, or where it can no longer be followed. */
bool capture_next(struct capture *capture, struct record *record);

/* "pcap", "pcapng", "ERF" or NULL. */
const char *capture_format(const struct capture *capture);

/* How many records it has given. */
uint64_t capture_count(const struct capture *capture);

/* Why reading stopped early, or NULL. */
const char *capture_problem(const struct capture *capture);

/* An ERF timestamp, which is seconds with 32 binary places, in nanoseconds. */
uint64_t erf_time(const uint8_t *header);
