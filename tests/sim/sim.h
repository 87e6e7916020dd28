/* Two hosts and a link between them, in virtual time. Everything follows from one seed. */
#pragma once

#include "unit/host.h"

enum { MAX_CONNECTIONS = 4, MAX_REQUESTS = 60, MAX_LENGTH = 3 << 20, ARENA_SIZE = 24 << 20, LINK_SLOTS = 1 << 15 };

/* One direction of the link. Chances are in thousandths. */
struct link {
    bool carries_runs; /* as shared memory does; otherwise single frames, as UDP does */
    uint32_t capacity; /* in packets: beyond it, runs are pushed back and frames are lost */
    unsigned loss, duplication, reordering, corruption, marking;
    uint64_t delay, packet_time, busy_until;
    uint64_t outage_at;     /* everything is lost for OUTAGE from then */
    bool fails_after_grant; /* its outage starts in the middle of a TID WRITE, which leads to a RESYNC */

    struct parcel *parcels[LINK_SLOTS]; /* a ring, in order of arrival */
    uint32_t oldest, next, packets;
};

/* A scatter-gather list. */
struct buffer {
    struct ibv_sge sges[HOST_MAX_SGE];
    int count;
};

struct request {
    uint8_t opcode, flags;
    uint32_t length;
    const uint8_t *data;  /* what must arrive; no byte of it is 0 */
    struct buffer local;  /* at the requester */
    struct buffer remote; /* the target of an RDMA operation */
    struct buffer receive;
    struct key *window;
    uint32_t rkey;
    uint64_t swap_add, compare, original;
    uint64_t post_at, receive_at;
    bool hands_on;   /* the next request uses the same remote memory */
    bool overwrites; /* the target of this WRITE holds the data of the READ before it */
};

/* The requests of one QP to its peer. Each index is that of the first request not yet so treated. */
struct flow {
    struct node *from, *to;
    struct request requests[MAX_REQUESTS];
    unsigned count, posted, receives_posted, placed, received, retired;
    uint8_t *word; /* that all its atomics work on */
    uint64_t word_value;
    uint64_t drain_at; /* when the QP next enters or leaves SQD */
};

/* A host's memory is 0 except where a request is under way, so any stray byte shows. */
struct side {
    struct host host;
    struct link link; /* outgoing */
    uint8_t *arena;
    uint32_t arena_used, key;
    uint32_t flows; /* those of TID RDMA that it starts with */
};

struct node {
    struct endpoint endpoint;
    struct side *side;
    struct flow flow; /* outgoing; an XRC target's is empty */
    struct node *peer;
};

struct world {
    uint64_t seed, random, now;
    bool small;          /* a short workload on a clean link */
    bool clean;          /* the link harms nothing */
    bool extensions;     /* RC QPs may use OPFN and TID RDMA */
    bool late_receives;  /* RNR NAKs are to be expected */
    uint64_t doomed;     /* the one packet to drop, counting from 1; or 0 */
    uint64_t packets;    /* sent so far */
    uint64_t time_limit; /* for the whole workload */
    uint64_t wake_delay; /* hosts are up to this slow to notice anything, so that packets come in batches */
    struct side sides[2];
    struct node nodes[2 * MAX_CONNECTIONS]; /* QP number - FIRST_QP_NUMBER */
    unsigned node_count;
};

enum { FIRST_QP_NUMBER = 0x10100 };

/* Longer than a timeout, and shorter than all retries together. */
#define OUTAGE MILLISECONDS(100)

extern struct world world;

static inline uint32_t below(uint64_t limit)
{
    return (uint32_t)(random_next(&world.random) % limit);
}

static inline bool chance(unsigned thousandths)
{
    return thousandths && below(1000) < thousandths;
}

#define ONE_OF(...) ((const uint32_t[]){__VA_ARGS__}[below(sizeof((uint32_t[]){__VA_ARGS__}) / sizeof(uint32_t))])

static inline struct node *node_of(struct endpoint *endpoint)
{
    return CONTAINER_OF(endpoint, struct node, endpoint);
}

static inline bool flow_is_reliable(const struct flow *flow)
{
    return flow->from->endpoint.qp.congestion;
}

static inline bool request_has(const struct request *request, unsigned traits)
{
    return wr_table[request->opcode].traits & traits;
}

static inline bool request_writes(const struct request *request)
{
    return request->opcode == IBV_WR_RDMA_WRITE || request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM ||
           request->opcode == WR_ATOMIC_WRITE;
}

/* main.c */

__attribute__((noreturn, format(printf, 1, 2))) void sim_fail(const char *format, ...);
#define REQUIRE(condition, ...) ((condition) ? (void)0 : sim_fail(__VA_ARGS__))

/* world.c */

void world_run(uint64_t seed, bool small, uint64_t doomed);

/* link.c */

int link_emit(struct endpoint *endpoint, const struct path *path, const struct packet *run, const struct span *payload);
uint64_t link_next_arrival(const struct link *link);
/* Hands `receiver` all that has arrived by now. */
void link_deliver(struct link *link, struct side *receiver);

/* workload.c */

void workload_plan(struct flow *flow);
/* Posts what is due, and returns when more will be. */
uint64_t workload_post(struct flow *flow);

/* model.c */

void buffer_fill(const struct buffer *buffer, const uint8_t *data);
bool model_complete(struct endpoint *endpoint, const struct completion *completion);
/* Looks at the target's memory as a program that polls it would, after each packet. */
void model_watch(struct flow *flow);
void model_finish(void);
