/* What TID RDMA's own files share. transport/extension.h describes the functions that tid.c installs as hooks. */
#pragma once

#include "transport/internal.h"
#include "transport/tid/tid.h"
#include "wire/tid_grant.h"

enum {
    KDETH_VERSION = 1,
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
    SEGMENTS_PER_WINDOW = 4,
    /* In word 6 of a WRITE REQUEST: an earlier TID WRITE is outstanding. */
    WRITE_IS_BEHIND = 1,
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
    uint64_t granted_at; /* 0 once its round trip has been measured, or cannot be */
    uint32_t transfer;   /* a free-running index */
    uint32_t offset, length, flow_psn, serial, charge;
    uint16_t token;
    bool in_budget; /* its charge counts against the process's budget as well as the peer's window */
    bool lost;      /* its last grant has been served, so what is missing was lost */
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
    struct early *early; /* made when first needed, and freed when the sink is idle */
    struct segment segments[MAX_SEGMENTS];
    uint32_t serial, served; /* of the newest grant, and of the newest that data has come for */
    uint32_t finished_psn;
    uint32_t generation;
    uint8_t probes;
    uint8_t rounds_without_data; /* rounds of repeated grants or unanswered probes since data was last placed */
    uint16_t sequence;
    bool owes_probe;
    bool stalled;        /* it holds and grants nothing until the source answers a probe */
    bool is_counted;     /* among its peer's `sinks` */
    bool owes_reduction; /* of the window, which only the thread that receives may change */
    uint64_t probe_at, lost_at;
    uint64_t answered_at; /* when the source last sent anything */
    uint64_t heard_at;    /* when the wait for its data began */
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
    bool knows_serial; /* it is learnt afresh after a pause, since the peer's QP may have been reset meanwhile */
};

/* A QP's transfers. */
struct tid {
    struct sink sinks[DIRECTIONS];
    struct source sources[DIRECTIONS];
    uint64_t random;
    uint64_t granted_at;   /* when the outstanding WRITEs last got a new segment, or 0 */
    uint64_t resynced_for; /* the retry deadline under which the last RESYNC was sent */
    bool has_flow;         /* it counts among its peer's `flows` */
};

enum opfn_state { OPFN_PEER_UNKNOWN, OPFN_NOT_OFFERED, OPFN_OFFERED, OPFN_REQUESTED, OPFN_AGREED, OPFN_DECLINED };

struct opfn {
    enum opfn_state state;
    uint8_t peer_job_key;
};

/* What `qp->extension.state` points to. */
struct attachment {
    struct tid_context *context;
    struct tid_peer *peer;
    struct tid *tid;
    struct opfn opfn;
};

static inline struct attachment *attachment_of(const struct qp *qp)
{
    return qp->extension.state;
}

static inline struct tid_context *context_of(const struct qp *qp)
{
    return attachment_of(qp)->context;
}

static inline struct tid_peer *peer_of(const struct qp *qp)
{
    return attachment_of(qp)->peer;
}

static inline struct opfn *opfn_of(const struct qp *qp)
{
    return &attachment_of(qp)->opfn;
}

/* NULL before the first transfer. A failure of the QP frees it, so look again after any call that can fail the QP. */
static inline struct tid *tid_of(const struct qp *qp)
{
    return attachment_of(qp)->tid;
}

static inline uint8_t job_key_of(uint32_t qp_number)
{
    return qp_number & 0x3f;
}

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

/* tid.c */

/* As tid_of, but makes it if need be. NULL without memory. */
struct tid *tid_make(struct qp *qp);

/* invariants.c */

#ifdef NDEBUG
static inline void tid_assert_invariants(const struct qp *qp)
{
}
#else
void tid_assert_invariants(const struct qp *qp);
#endif

/* opfn.c */

/*
 * Begins the next step as an internal WQE: the OPFN request if the peer has shown the bit, or, if nothing has come from
 * it yet, an empty WRITE or READ whose response will show it.
 */
void opfn_start(struct qp *qp, uint8_t wr_opcode);
void opfn_note_packet(struct qp *qp, const struct packet *packet);
/* False unless this was the peer's OPFN request, and its response has been queued. */
bool opfn_take_request(struct qp *qp, const struct packet *request);
void opfn_take_result(struct qp *qp, uint64_t parameters);
/* The peer has sent a TID request, so it negotiated before this QP was last reset. */
void opfn_resume(struct qp *qp);

/* request.c */

bool tid_admit(struct qp *qp, struct send_wqe *wqe, uint64_t now);
bool tid_send_request(struct qp *qp, const struct send_wqe *wqe);
uint64_t tid_silent_since(struct qp *qp, uint64_t now);
void tid_before_fatal_nak(struct qp *qp, uint32_t psn, uint64_t now);
/* The peer has named the TID request with this opcode and PSN; or has finished it, and those before it. */
void tid_note_progress(struct qp *qp, unsigned wr_opcode, uint32_t psn, bool finished, uint64_t now);
/* Takes a WRITE RESPONSE or a TID ACK. */
void tid_take_write_response(struct qp *qp, const struct packet *packet, uint64_t now);
void tid_give_flow_back(struct qp *qp);

/* accept.c */

bool tid_take_request(struct qp *qp, const struct packet *request);
/* Takes a TID request behind the expected PSN: a duplicate WRITE, or one of a READ's later grants. */
void tid_take_repeated_request(struct qp *qp, const struct packet *request);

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

static inline bool sink_has_been_used(const struct sink *sink)
{
    return sink->next || sink->packets;
}

/* As on a path that drops large packets and passes small ones. Control packets must not keep the QP alive then. */
static inline bool sink_is_stuck(const struct sink *sink)
{
    return sink->rounds_without_data == MAX_ROUNDS_WITHOUT_DATA;
}

bool sink_awaits_data(const struct sink *sink);
void sink_add(struct qp *qp, struct sink *sink, const struct transfer *transfer);
void sink_take_data(struct qp *qp, struct sink *sink, const struct packet *data, uint64_t now);
void sink_acknowledge(struct qp *qp, const struct sink *sink, uint32_t kdeth_psn);
void sink_release(struct qp *qp, struct sink *sink);

/* budget.c */

/* The next segment's size in packets, of at most `wanted`; 0 if it must wait. Sets `in_budget` for the segment. */
uint32_t budget_allows(const struct qp *qp, uint32_t wanted, bool *in_budget, uint64_t now);
void budget_charge(struct qp *qp, struct segment *segment, uint64_t packets);
void budget_release(struct qp *qp, struct sink *sink);
/* Call it when the sink may have begun or ceased to take data. */
void budget_count_sink(struct qp *qp, struct sink *sink, bool is_active);

/* grant.c */

enum transmit_result tid_send_grants(struct qp *qp, bool may_spend, uint64_t now);
void tid_expire(struct qp *qp, uint64_t now);
bool grant_probe(struct qp *qp, struct sink *sink, uint32_t transfer);
void grant_resync(struct qp *qp, struct sink *sink, uint32_t kdeth_psn);
void grant_step_generation(struct qp *qp, struct sink *sink);
/* Restarts or stops the sink's timer, and brings the QP's deadline up to date. */
void grant_time(struct qp *qp, struct sink *sink, uint64_t now);

/* source.c */

enum transmit_result tid_send_data(struct qp *qp);
void source_add(struct qp *qp, enum direction direction, const struct job *job);
void source_resync(struct qp *qp);
