/* Decodes the RDMA packets in an envelope and checks their ICRCs. */
#pragma once

#include "cli/trace/unwrap.h"

enum { MAX_PORTS = 16 };

/* How much of a packet is known, from least to most. */
enum decoded { DECODED_NOTHING, DECODED_BTH, DECODED_HEADERS };

enum icrc_state { ICRC_UNCHECKED, ICRC_GOOD, ICRC_BAD };

/* One packet, as the capture shows it. */
struct sighting {
    const struct envelope *envelope;
    enum carrier carrier;
    enum decoded decoded;
    bool malformed;
    bool cut;         /* by the snap length; then `packet.payload` is NULL */
    uint32_t cut_off; /* at most this many more packets of its batch were cut off */
    enum icrc_state icrc;
    uint32_t icrc_value;  /* if that is good */
    uint32_t size;        /* from the first InfiniBand header through the ICRC */
    uint32_t part, parts; /* its place, from 0, in a batch that shares one datagram */
    struct path path;
    struct packet packet;

    /* The analysis fills these in. */
    uint64_t record; /* its place, from 1, among the records of all files */
    struct frame_number frame;
    int64_t time;        /* since the first record */
    const char *comment; /* safe to print; NULL if there is none */
    unsigned marks;      /* enum mark */
};

typedef void sighting_fn(void *context, struct sighting *sighting);

/* The UDP ports that carry RoCEv2. */
struct ports {
    uint16_t list[MAX_PORTS];
    size_t count;
};

bool carries_rdma(const struct envelope *envelope, enum carrier carrier, const struct ports *ports);

/* Calls `visit` for each packet, and returns how many there were. */
uint32_t decode(const struct envelope *envelope, enum carrier carrier, sighting_fn *visit, void *context);

/* "RoCEv2", "InfiniBand" and so on. */
const char *sighting_link(const struct sighting *sighting);
