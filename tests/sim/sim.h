/*
 * Several processes, each with a real worker, and the channels between them, in virtual time. Everything follows from
 * one seed. A process has two simulated threads, its program's and the worker's, which run one step at a time.
 */
#pragma once

#include "common/owner.h"
#include "common/seed.h"

enum {
    MAX_PROCESSES = 4,
    MAX_CONNECTIONS = 6,
    MAX_REQUESTS = 60,
    MAX_LENGTH = 3 << 20,
    ARENA_SIZE = 24 << 20,
    MAX_FRAMES_IN_FLIGHT = 1 << 14,
    BATCH_FRAMES = 64,
    CQ_SIZE = 1024,
};

enum { SIM_PD = 7, SIM_QKEY = 0x1234, SIM_SRQ_NUMBER = 0x4242, SIM_MAX_SGE = 4, SIM_MAX_INLINE = 128 };

/* A frame, or the headers and payload of a run. */
struct transfer {
    struct heap_node arrival;
    struct channel *channel;
    uint32_t size, packets;
    uint16_t ip_id, mtu;
    uint8_t opcode;
    struct path path;
    uint8_t bytes[];
};

/* The way from one process to another. Chances are in thousandths. */
struct channel {
    struct link_channel base;
    struct process *receiver;
    bool carries_runs; /* as shared memory does; otherwise single frames, as UDP does */
    bool shared;       /* the engine is told that it is shared memory, so its window is fixed and it has no TID RDMA */
    uint32_t window;   /* in bytes, as the engine is told */
    uint32_t capacity; /* in packets: beyond it, runs are pushed back and frames are lost */
    unsigned loss, duplication, reordering, corruption, marking;
    uint64_t delay, packet_time, busy_until;
    uint64_t outage_at;     /* everything is lost for OUTAGE from then */
    bool fails_after_grant; /* its outage starts in the middle of a TID WRITE, which leads to a RESYNC */

    struct short_source source;
    struct heap transfers; /* by time of arrival; they stay until they are read */
    uint32_t packets;
};

/* A scatter-gather list. */
struct buffer {
    struct ibv_sge sges[SIM_MAX_SGE];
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
    unsigned replies_to; /* it is posted only when the program has polled this many of the peer's messages */
    bool shares_target;  /* the next request uses the same remote memory */
    bool overwrites;     /* the target of this WRITE holds the data of the READ before it */
};

/* The requests of one QP to its peer. Each index is that of the first request not yet so treated. */
struct flow {
    struct node *from, *to;
    struct request requests[MAX_REQUESTS];
    unsigned count, posted, receives_posted, placed, received, retired;
    unsigned messages, messages_polled; /* those requests that take a receive */
    unsigned receive_depth;             /* the receiver posts no more than this ahead of its polling */
    bool ping_pong;                     /* mostly small SENDs, each in reply to one of the peer's */
    uint8_t *word;                      /* that all its atomics work on */
    uint64_t word_value;
    uint64_t drain_at; /* when the QP next enters SQD */
};

/* One QP, with an SRQ of its own if it needs one. */
struct node {
    struct engine_qp eqp;
    struct receive_queue srq;
    struct process *process;
    struct node *peer;
    struct path path;
    struct flow flow; /* outgoing; an XRC target's is empty */
    bool drained;     /* it has had IBV_EVENT_SQ_DRAINED */

    uint64_t ack_owed_at; /* 0 unless it owes an ACK that it is free to send */
};

/* What either thread of a process has. */
struct thread {
    uint64_t busy_until; /* it does nothing before then */
    uint64_t latency;    /* of its next wake-up */
    uint64_t woken_at;   /* by the other thread, or NEVER */
    bool has_unflushed;
};

struct background_thread {
    struct thread thread;
    enum { THREAD_RUNNING, THREAD_BEFORE_SLEEP, THREAD_ASLEEP } state; /* in the second it holds the worker's lock */
    uint64_t until;
    bool listens;
    uint64_t idle_since;  /* the last time that it slept, or that its worker sent or took a packet */
    uint64_t stood_by_at; /* the last time that it was seen to stand by */
};

/* How a program waits for its completions. */
enum wait_mode {
    MODE_POLL,
    MODE_SLEEP, /* arms its CQ and waits for the event */
    MODE_WATCH, /* watches memory, and makes no call until a completion is there */
};

struct cq_entry {
    struct node *node;
    uint32_t released;
    bool is_receive;
};

struct program {
    struct thread thread;
    struct caller caller;
    enum wait_mode mode;
    unsigned shards;     /* that its CQ names; a poll must find the packets of the others too */
    uint64_t changes_at; /* to another mode, or NEVER */
    bool bursts;         /* it posts all that it can before it polls again */
    bool is_slow;        /* now and then it loses the core for a time slice */

    enum { PROGRAM_RUNNING, PROGRAM_POLLING, PROGRAM_NAPPING, PROGRAM_WAITING } state;
    uint64_t until;      /* when that state ends, unless something ends it sooner */
    bool found_cq_empty; /* so it arms the CQ next */
    uint64_t poll_gap;   /* grows while nothing happens, which spares the simulator most empty polls */

    struct cq_entry cq[CQ_SIZE];
    uint32_t cq_first;
    _Atomic uint32_t cq_count;
};

/* Its memory is 0 except where a request is under way, so any stray byte shows. */
struct process {
    struct worker worker;
    struct port port;
    struct key_table keys;
    struct gid address;
    uint8_t *arena;
    uint32_t arena_used, key;

    struct background_thread background;
    struct program program;
    uint64_t round_at; /* when either last ran a round */

    struct link shared_link, network_link;
    struct link_channel unused_channel;
    struct channel inbound[MAX_PROCESSES]; /* by sender */
    uint64_t next_arrival;                 /* or NEVER */
    struct transfer *batch[BATCH_FRAMES];  /* frames that wait for a flush */
    unsigned batch_count;
    uint64_t batched_at; /* the first of them */
};

/* What the seeds have met in the engine. */
#define ENGINE_CASES(X)                                                                                                \
    X(STAND_BY, "stand_by_sleeps")                                                                                     \
    X(DEFERRED_ACK, "deferred_acks")                                                                                   \
    X(ACK_WITH_REPLY, "acks_with_replies")                                                                             \
    X(BATCH_LEFT, "batches_left_behind")                                                                               \
    X(PREDICTED_SEND, "predicted_sends")                                                                               \
    X(PREDICTED_RECEIVE, "predicted_receives")                                                                         \
    X(SHARD_RECEIVE, "receives_in_a_shard")                                                                            \
    X(HELD_PACKET, "held_packets")                                                                                     \
    X(LINK_FULL, "full_links")                                                                                         \
    X(SHARED_QUEUE, "waits_behind_another_qp")

enum engine_case {
#define X(name, text) CASE_##name,
    ENGINE_CASES(X)
#undef X
        CASE_COUNT
};

struct world {
    uint64_t now;
    bool small;             /* a short workload on a clean link */
    bool clean;             /* the channels harm nothing */
    bool predicts;          /* shared channels use header prediction */
    bool late_receives;     /* RNR NAKs are to be expected */
    uint64_t doomed;        /* the one packet to drop, counting from 1; or 0 */
    uint64_t packets;       /* sent so far */
    uint64_t time_limit;    /* for the whole workload */
    uint64_t wake_delay;    /* threads are up to this slow to notice anything, so that packets come in batches */
    struct thread *running; /* NULL between steps */

    struct process processes[MAX_PROCESSES]; /* by slot - 1 */
    unsigned process_count;
    struct node nodes[2 * MAX_CONNECTIONS];
    unsigned node_count;

    uint64_t counters[COUNTER_COUNT], cases[CASE_COUNT];
};

/* Longer than a timeout, and shorter than all retries together. */
#define OUTAGE MILLISECONDS(100)

/* The longest that a slow program is kept from running. */
#define TIME_SLICE MICROSECONDS(1500)

extern struct world world;

#define EACH_PROCESS(name)                                                                                             \
    for (struct process *name = world.processes; name < world.processes + world.process_count; name++)
#define EACH_NODE(name) for (struct node *name = world.nodes; name < world.nodes + world.node_count; name++)

/* When a thread runs whose wait ends at `time`, which may be NEVER. */
static inline uint64_t thread_resumes_at(const struct thread *thread, uint64_t time)
{
    time = MIN(time, thread->woken_at);
    return time == NEVER ? NEVER : MAX(time, thread->busy_until) + thread->latency;
}

static inline void thread_wake(struct thread *thread)
{
    thread->woken_at = MIN(thread->woken_at, world.now);
}

static inline struct process *process_of(struct worker *worker)
{
    return CONTAINER_OF(worker, struct process, worker);
}

static inline struct node *node_of(struct qp *qp)
{
    return CONTAINER_OF(qp, struct node, eqp.qp);
}

static inline struct channel *channel_between(const struct process *from, struct process *to)
{
    return &to->inbound[from - world.processes];
}

static inline uint8_t *sge_memory(const struct ibv_sge *sge)
{
    return (uint8_t *)(uintptr_t)sge->addr;
}

static inline bool flow_is_reliable(const struct flow *flow)
{
    return flow->from->eqp.qp.type != IBV_QPT_UC && flow->from->eqp.qp.type != IBV_QPT_UD;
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

/* world.c */

void world_run(uint64_t seed, bool small, uint64_t doomed);

/* process.c */

void process_open(struct process *process, const struct worker_config *config, bool ipv6);
void process_close(struct process *process);
struct key *process_new_window(struct process *process);

/* node.c */

/* Leaves the QP in RESET. */
void node_open(struct node *node, enum ibv_qp_type type, uint32_t depth, bool shares_receives);
void node_post_receive(struct node *node, const struct ibv_recv_wr *wr);
bool node_has_receive(struct node *node);
void node_close(struct node *node);

/* background.c and program.c. The first of each pair says when the thread's next step is, or NEVER. */

uint64_t background_thread_due(const struct process *process);
void background_thread_step(struct process *process);

uint64_t program_due(const struct process *process);
void program_step(struct process *process);

void program_plan(struct program *program);
void program_complete(struct node *node, const struct completion *completion);
void program_yield(struct worker *worker);
void program_nap(struct worker *worker, uint64_t length);

/* link.c */

void link_attach(struct process *process);
/* Around each step. The note of batches to flush is thread-local, and one real thread runs all the simulated ones. */
void link_enter_thread(struct process *process, struct thread *thread);
void link_leave_thread(struct process *process);

/* channel.c */

struct transfer *transfer_of_frame(struct channel *channel, const struct path *path, const struct packet *packet,
                                   const struct span *payload, uint32_t offset);
struct transfer *transfer_of_run(struct channel *channel, const struct path *path, const struct packet *run,
                                 const struct span *payload);
/* False if the transfer has been damaged. */
bool transfer_parse(const struct transfer *transfer, struct arrival *arrival);

/* Takes the transfer over, and returns when it will arrive; 0 if it is lost. */
uint64_t channel_send(struct transfer *transfer);
/* The first transfer if it has arrived, or NULL. */
struct transfer *channel_peek(const struct channel *channel);
void channel_consume(struct transfer *transfer);
/* Works out the receiver's `next_arrival` again. Call it after reading. */
void channel_update_receiver(const struct channel *channel);

/* workload.c */

/* Plans both flows of a connection. */
void workload_plan(struct node *node);
/* When the QP's program next has something to post or to modify, or NEVER if that takes a completion or an event. */
uint64_t workload_due(const struct node *node);
/* Does what is due, but posts sends in only one call. Returns whether it made that call. */
bool workload_run(struct node *node);
void workload_post_receives(struct node *node);
/* Whether the QP has had all the completions that are sure to come. */
bool workload_is_done(const struct node *node);

/* model.c */

void buffer_fill(const struct buffer *buffer, const uint8_t *data);
void model_complete(struct node *node, const struct completion *completion);
/* Looks at the target's memory as a program that polls it would, after each packet. */
void model_watch(struct flow *flow);
void model_finish(void);

/* engine_checks.c */

/* Around each step of either thread. */
void engine_check_delays(struct process *process);
void engine_check_state(struct process *process);
/* When nothing more happens, and when the process's QPs have then been removed. */
void engine_check_idle(struct process *process);
void engine_check_empty(const struct process *process);
