/* Send and receive queues: rings of work requests with free-running indices. The owner's lock covers them. */
#pragma once

#include "transport/memory.h"
#include "wire/path.h"

/* Opcodes that are newer than the oldest headers that we build with. */
enum { WR_FLUSH = 14, WR_ATOMIC_WRITE = 15, WR_OPCODE_COUNT, WC_FLUSH = 8, WC_ATOMIC_WRITE = 9 };

/* In a WQE's flags, above those of verbs. */
enum {
    WQE_EXTENDED = 1 << 6, /* the QP's extension carries it: it takes one PSN, and only the extension completes it */
};

enum wr_trait {
    WR_LOCAL = 1 << 0,         /* sends no packet */
    WR_TAKES_RECEIVE = 1 << 1, /* at the responder */
    WR_RD_ATOMIC = 1 << 2,     /* counts against max_rd_atomic; only its own response completes it, not an ACK */
    WR_SCATTERS = 1 << 3,      /* its list receives data */
    WR_ON_UC = 1 << 4,
    WR_ON_UD = 1 << 5,
    WR_ON_XRC = 1 << 6,
};

struct wr_info {
    const char *name; /* NULL if the opcode is not supported */
    uint8_t opcode;   /* on the wire, if the message were one packet */
    uint8_t completion, traits;
};

extern const struct wr_info wr_table[WR_OPCODE_COUNT];

struct send_wqe {
    uint64_t wr_id;
    uint64_t first_psn, end_psn; /* set when the request begins; they do not wrap */
    uint32_t length;
    uint32_t immediate; /* or the key to invalidate */
    uint32_t srq_number;
    uint8_t opcode; /* enum ibv_wr_opcode */
    uint8_t flags;  /* enum ibv_send_flags */
    uint8_t status; /* an error to report once all earlier work has completed */
    uint8_t sge_count;
    union {
        struct {
            uint64_t address;
            uint64_t swap_add, compare;
            uint32_t rkey, flush;
        } remote;
        struct {
            struct path path;
            uint32_t qp_number, qkey;
        } datagram;
        struct window_bind bind;
    };
    struct ibv_sge sges[]; /* with IBV_SEND_INLINE, the data itself */
};

struct receive_wqe {
    uint64_t wr_id;
    uint32_t length, sge_count;
    struct ibv_sge sges[MAX_SGE]; /* in a queue, only as many as it allows */
};

struct ring_layout {
    uint8_t *entries;
    uint32_t stride, mask;
    uint32_t max_wr, max_sge;
};

/* released <= oldest <= cursor <= fresh <= posted. Only `cursor` goes back, to resend. */
struct send_queue {
    struct ring_layout ring;
    uint32_t max_inline;
    uint32_t oldest; /* not yet completed */
    uint32_t cursor; /* being transmitted */
    uint32_t fresh;  /* not yet begun */
    uint32_t posted;
    /* NULL, or an outstanding request of the extension's own. It comes before `oldest`, and lies outside the ring. */
    struct send_wqe *internal;
    /* As on an adapter, a slot is free only once a completion at or after it has been polled. Pollers write this. */
    _Atomic uint32_t released;
};

struct receive_queue {
    struct ring_layout ring;
    uint32_t oldest, posted;
};

/* Each returns the size of the memory that the caller must then put in `ring.entries`. It need not be zeroed. */
size_t send_queue_layout(struct send_queue *queue, uint32_t max_wr, uint32_t max_sge, uint32_t max_inline);
size_t receive_queue_layout(struct receive_queue *queue, uint32_t max_wr, uint32_t max_sge);

static inline void *ring_entry(const struct ring_layout *ring, uint32_t index)
{
    return ring->entries + (size_t)(index & ring->mask) * ring->stride;
}

static inline struct send_wqe *send_queue_at(const struct send_queue *queue, uint32_t index)
{
    return ring_entry(&queue->ring, index);
}

static inline struct send_wqe *send_queue_internal_slot(const struct send_queue *queue)
{
    return (void *)(queue->ring.entries + ((size_t)queue->ring.mask + 1) * queue->ring.stride);
}

/* The slot `ahead` places past the last posted request, or NULL if the queue would overflow. */
static inline struct send_wqe *send_queue_vacancy(const struct send_queue *queue, uint32_t ahead)
{
    uint32_t used = queue->posted + ahead - atomic_load_explicit(&queue->released, memory_order_relaxed);
    return used < queue->ring.max_wr ? send_queue_at(queue, queue->posted + ahead) : NULL;
}

static inline uint32_t receive_queue_count(const struct receive_queue *queue)
{
    return queue->posted - queue->oldest;
}

/* Returns 0, EINVAL for a list that is too long, or ENOMEM if the queue is full. */
int receive_queue_post(struct receive_queue *queue, const struct ibv_recv_wr *wr);

/* Moves the oldest request out, if there is one. */
bool receive_queue_take(struct receive_queue *queue, struct receive_wqe *out);
