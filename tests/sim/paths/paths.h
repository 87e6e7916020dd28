/*
 * A hub and its peers, each with a real worker, on paths that have a rate, a queue and a delay. Each seed runs twice:
 * with every QP healthy, and with the fates that the seed has chosen for them.
 */
#pragma once

#include "../common/owner.h"
#include "../common/seed.h"

enum { MAX_HOSTS = 4, MAX_CONNECTIONS = 1000, MAX_DEPTH = 16, SIM_PD = 7, POOL_SIZE = 4 << 20, ARENA_SIZE = 96 << 20 };

/* Ethernet, IP, UDP, BTH and ICRC, and one more header. */
enum { FRAME_OVERHEAD = 74 };

enum host_fate { HOST_HEALTHY, HOST_STOPS, HOST_DIES, HOST_LOSES_PACKETS };

enum connection_fate {
    CONNECTION_HEALTHY,
    CONNECTION_DESTROYED, /* the responder's QP is */
    CONNECTION_NOT_READY, /* the responder posts no receive */
    CONNECTION_RESET,     /* one end is, between two requests, and connects again. Nothing may fail */
};

struct connection_plan {
    uint8_t requester, responder; /* hosts */
    uint8_t opcode, depth;
    uint32_t length, count;
    enum connection_fate fate;
};

/* Times count from the start of the run. */
struct plan {
    uint64_t bits_per_second, delay, queue; /* of each host's way out; the last two are times */
    enum { LINK_DROPS, LINK_PUSHES_BACK, LINK_SHARED } link;
    bool is_local; /* the hosts are processes on one machine, so a stopped one is seen to be */
    bool is_near;  /* and the engine has no reason to expect a delay */
    bool extensions;
    uint32_t capacity; /* of each socket, as the engine counts it */
    uint64_t wake_delay;
    struct ibv_qp_attr attr;

    uint64_t start_at; /* of all connections but the witness */
    uint64_t fate_at, stop_length;
    unsigned loss; /* in thousandths, each way */
    enum host_fate host_fates[MAX_HOSTS];
    unsigned host_count, connection_count;
    /* The first is the witness. It is healthy, and makes one request after another until the rest have ended. */
    struct connection_plan connections[MAX_CONNECTIONS + 1];
};

struct outcome {
    uint64_t duration, worst_latency; /* the second is the witness's */
    uint64_t packets, dropped;
    unsigned locked_out; /* requests that failed because a full queue dropped every attempt */
    uint64_t counters[COUNTER_COUNT];
};

struct host {
    struct worker worker;
    struct port port;
    struct key_table keys;
    uint32_t key;
    struct gid address;
    enum host_fate fate;

    struct link link;
    struct link_channel channels[MAX_HOSTS]; /* by receiver */
    uint64_t sent_until;                     /* when its queue will be empty */
    struct heap arrivals;
    uint32_t unread_while_stopped;

    struct caller caller;
    struct list completed; /* ends with completions that the program has not seen */
    uint64_t due;          /* of its next round, if no packet or timer comes first */
};

struct end {
    struct engine_qp eqp;
    struct host *host;
    struct connection *connection;
    struct list_node completed;
    bool is_open;
};

struct connection {
    const struct connection_plan *plan;
    enum connection_fate fate;
    struct end requester, responder;
    uint8_t *targets; /* a buffer for each request that may be outstanding */
    uint32_t posted, completed, receives_posted, received;
    uint64_t posted_at;
    unsigned dropped; /* packets that a full queue has refused since data or an answer last got through */
    bool has_ended, was_reset;
};

extern struct world {
    const struct plan *plan;
    uint64_t now;
    bool has_fates;
    struct host hosts[MAX_HOSTS];
    struct connection *connections;
    unsigned running;    /* connections besides the witness that have not ended */
    uint64_t witness_at; /* when it next posts, or NEVER */
    struct outcome outcome;
} world;

#define START MILLISECONDS(1000)

#define EACH_HOST(name) for (struct host *name = world.hosts; name < world.hosts + world.plan->host_count; name++)

static inline struct host *host_of(struct worker *worker)
{
    return CONTAINER_OF(worker, struct host, worker);
}

static inline uint64_t plan_time_for(const struct plan *plan, uint64_t bytes)
{
    return DIV_ROUND_UP(bytes * 8 * MILLISECONDS(1000), plan->bits_per_second);
}

static inline bool host_is_dead(const struct host *host)
{
    return host->fate == HOST_DIES && world.now >= START + world.plan->fate_at;
}

static inline bool host_is_stopped(const struct host *host, uint64_t time)
{
    return host->fate == HOST_STOPS && time - (START + world.plan->fate_at) < world.plan->stop_length;
}

/* plan.c */

void plan_make(struct plan *plan);
void plan_print(const struct plan *plan);

/* network.c */

void network_attach(struct host *host);
void network_detach(struct host *host);
/* When a host whose link is full can send again. */
uint64_t network_room_at(const struct host *host);

/* connection.c */

uint8_t *connection_arena(void);
/* Returns the end of the memory that it has taken. */
uint8_t *connection_open(struct connection *connection, const struct connection_plan *plan, uint8_t *memory);
void connection_post(struct connection *connection);
void connection_serve(struct end *end);
void end_close(struct end *end);

/* world.c */

/* Checks progress: no request between live ends fails, and all end by `time_limit`. */
struct outcome world_run(const struct plan *plan, bool has_fates, uint64_t time_limit);
