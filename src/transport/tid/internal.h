/* What TID RDMA's own files share. */
#pragma once

#include "transport/internal.h"
#include "wire/tid_grant.h"

enum {
    SEQUENCE_BITS = 11,
    SEQUENCE_RESYNC = 2047, /* no data has it */
    GENERATION_MASK = 0xfffff,
    /* A segment's packets fit a 64-bit map, and fill GSO batches evenly at both common MTUs. */
    MAX_SEGMENT_PACKETS = 64,
    SEGMENT_PACKETS = 60,
    MAX_SEGMENTS = 16,
    MAX_TRANSFERS = MAX_RD_ATOMIC,
    MAX_JOBS = 32,
    HELD_BYTES = 8,
    EARLY_PACKETS = 256,
    MAX_ROUNDS_WITHOUT_DATA = 8,
};

/* Each QP is the sink of WRITEs as responder and of READs as requester, and the source of the other two. */
enum direction { TID_WRITE, TID_READ, DIRECTIONS };

struct transfer {
    uint64_t address; /* remote, with `rkey` */
    uint32_t rkey, length, psn;
    uint32_t granted, missing;  /* bytes so far, and packets of the whole */
    uint32_t first_packet;      /* counted over all of the sink's transfers */
    const struct send_wqe *wqe; /* of a READ */
    uint8_t last_bytes[HELD_BYTES];
};

struct segment {
    uint64_t missing;    /* 0 in a free one */
    uint64_t granted_at; /* 0 unless its round trip is being measured */
    uint32_t transfer;   /* a free-running index */
    uint32_t offset, length, flow_psn, serial, charge;
    uint16_t token;
    bool lost; /* its last grant has been served, so what is missing was lost */
};

/* Packets that have come while an earlier transfer still has a hole, each at its count modulo EARLY_PACKETS. */
struct early {
    bool present[EARLY_PACKETS];
    uint8_t bytes[];
};

struct sink {
    enum direction direction;
    struct transfer transfers[MAX_TRANSFERS];
    /* Data is placed only for the oldest, which keeps overlapping transfers in order. */
    uint32_t oldest, granting, next;
    uint32_t packets;    /* of all transfers so far */
    struct early *early; /* made when first needed, and freed with the flow */
    struct segment segments[MAX_SEGMENTS];
    uint32_t serial, served; /* of the newest grant, and of the newest that data has come for */
    uint32_t finished_psn;
    uint32_t run_length; /* transfers since the flow was taken */
    uint8_t flow;        /* its index plus 1, or 0 */
    uint8_t probes;
    uint8_t rounds_without_data; /* rounds of repeated grants since data was last placed */
    uint16_t sequence;
    bool owes_probe, stalled;
    bool owes_reduction; /* of the budget, which only the thread that receives may change */
    uint64_t probe_at, heard_at, lost_at, paused_at;
};

/* A grant in a source's queue. */
struct job {
    struct tid_grant grant;
    uint64_t address; /* of a READ's segment, with `rkey` */
    uint32_t rkey;
    bool resends; /* a grant for this segment has been served before; one marked as repeated may be the first to arrive
                   */
};

struct source {
    struct job jobs[MAX_JOBS];
    uint64_t seen[MAX_SEGMENTS]; /* the request and offset that each token last stood for */
    uint32_t oldest, next, serial, generation;
};

struct tid {
    struct sink sinks[DIRECTIONS];
    struct source sources[DIRECTIONS];
    uint64_t random;
    bool is_writer;
};

static inline bool wqe_is_tid(const struct send_wqe *wqe, unsigned wr_opcode)
{
    return wqe_is_extended(wqe) && wqe->opcode == wr_opcode;
}

static inline uint64_t all_packets(uint32_t count)
{
    return count >= MAX_SEGMENT_PACKETS ? UINT64_MAX : (1ULL << count) - 1;
}

static inline uint32_t next_generation(uint32_t generation)
{
    return generation + 1 >= GENERATION_MASK ? 0 : generation + 1;
}

/* packet.c */

/* Starts a control packet. */
void tid_start_packet(const struct qp *qp, struct packet *packet, uint8_t opcode, uint32_t psn);
/* Sends a grant for part of `transfer`. False if the link is full. */
bool tid_send_grant(struct qp *qp, enum direction direction, const struct tid_grant *grant,
                    const struct transfer *transfer);

/* sink.c */

static inline struct transfer *sink_transfer(struct sink *sink, uint32_t index)
{
    return &sink->transfers[index % MAX_TRANSFERS];
}

static inline bool sink_is_idle(const struct sink *sink)
{
    return sink->oldest == sink->next;
}

/* As on a path that drops large packets and passes small ones. Control packets must not keep the QP alive then. */
static inline bool sink_is_stuck(const struct sink *sink)
{
    return sink->rounds_without_data == MAX_ROUNDS_WITHOUT_DATA;
}

/* Takes a flow unless the sink has one. sink_add must follow. */
bool sink_take_flow(struct qp *qp, struct sink *sink);
void sink_add(struct qp *qp, struct sink *sink, const struct transfer *transfer);
void sink_take_data(struct qp *qp, struct sink *sink, const struct packet *data, uint64_t now);
void sink_charge(struct qp *qp, struct segment *segment, uint64_t packets);
void sink_acknowledge(struct qp *qp, const struct sink *sink, uint32_t kdeth_psn);
void sink_release(struct qp *qp, struct sink *sink);

/* grant.c */

bool grant_probe(struct qp *qp, struct sink *sink, uint32_t transfer);
void grant_resync(struct qp *qp, struct sink *sink, uint32_t kdeth_psn);
void grant_step_generation(struct qp *qp, struct sink *sink);
/* Restarts or stops the sink's timer, and brings the QP's deadline up to date. */
void grant_time(struct qp *qp, struct sink *sink, uint64_t now);

/* source.c */

void source_add(struct qp *qp, enum direction direction, const struct job *job);
void source_resync(struct qp *qp);
