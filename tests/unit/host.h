/* A host for the transport in tests: what the device gives a QP, without threads, clocks or sockets. */
#pragma once

#include "transport/qp.h"
#include "transport/tid/tid.h"

enum {
    HOST_PD = 7,
    HOST_KEYS = 256,
    HOST_WINDOW = 256 << 10,
    HOST_QKEY = 0x1234,
    HOST_SRQ_NUMBER = 0x4242,
    HOST_MAX_SGE = 4,
    HOST_MAX_INLINE = 128,
    HOST_MAX_RECEIVES = 128,
    ALL_RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | ACCESS_REMOTE_ANY,
};

/* One process. */
struct host {
    struct key_table keys;
    struct congestion congestion;
    struct tid_context tid;
    struct tid_peer tid_peer;
    struct queue_delay queue_delay;
    struct path path; /* to its peer */
    uint64_t counters[COUNTER_COUNT];
};

/* One QP, with an SRQ of its own if it needs one. The test sets the two callbacks. */
struct endpoint {
    struct qp qp;
    struct host *host;
    struct receive_queue srq;
    int (*emit)(struct endpoint *endpoint, const struct path *path, const struct packet *run,
                const struct span *payload);
    bool (*complete)(struct endpoint *endpoint, const struct completion *completion);
    enum silence_cause silence;

    unsigned events[IBV_EVENT_WQ_FATAL + 1];
    enum cause failure, drop; /* the latest of each */
};

/* Bytes that FLUSH has asked to have written to their file. */
extern uint64_t host_persisted;

void host_open(struct host *host, const struct path *path, uint32_t window, bool adapts);
/* A window that adapts starts at HOST_WINDOW, as if it had been in use, or at `capacity` if that is less. */
void host_set_window(struct host *host, uint32_t capacity, bool adapts);
/* Whether no QP holds any of the windows, the budget or the flows. */
bool host_is_idle(const struct host *host);
void host_close(struct host *host);
struct key *host_register(struct host *host, void *memory, uint64_t length, uint32_t rights);
struct key *host_window(struct host *host, enum key_kind kind);

/* From 10.0.0.`from` to 10.0.0.`to`, or the like in IPv6. */
struct path host_path(enum link_format format, bool ipv6, uint8_t from, uint8_t to);

/* Leaves the QP in RESET. */
void endpoint_open(struct endpoint *endpoint, struct host *host, enum ibv_qp_type type, uint32_t number, uint32_t depth,
                   bool shares_receives);
void endpoint_close(struct endpoint *endpoint);

/* Attributes that allow everything and never give up early. */
struct ibv_qp_attr endpoint_defaults(uint32_t peer_number);

/* Modifies the QP if the state table allows it. */
bool endpoint_modify(struct endpoint *endpoint, const struct ibv_qp_attr *attr, int mask);

/* Takes the QP from its present state up to `state`, giving each step the attributes that it requires. */
bool endpoint_advance(struct endpoint *endpoint, struct ibv_qp_attr attr, enum ibv_qp_state state);

/* Fills in the length and the list, or the inline data. False if the queue is full. */
bool endpoint_post(struct endpoint *endpoint, const struct send_wqe *request, const struct ibv_sge *sges, int count);
int endpoint_post_receive(struct endpoint *endpoint, uint64_t wr_id, struct ibv_sge *sges, int count);

static inline uint8_t *sge_memory(const struct ibv_sge *sge)
{
    return (uint8_t *)(uintptr_t)sge->addr;
}
