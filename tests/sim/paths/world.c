/* Runs a plan. A host sleeps until it has something to do, and then runs a round and its program. */
#include <stdlib.h>

#include "paths.h"

enum { KEYS = 4 };

#define ROUND_TIME 300
#define FULL_LINK_RETRY MILLISECONDS(1)

struct world world;

static uint64_t now(struct worker *worker)
{
    return world.now;
}

static void wake(struct worker *worker)
{
    host_of(worker)->due = world.now;
}

static void report(struct worker *worker, const struct engine_event *event)
{
}

static void open_host(struct host *host)
{
    static const struct worker_ops ops = {.now = now, .recent = now, .wake = wake, .report = report};
    const struct plan *plan = world.plan;
    uint8_t slot = (uint8_t)(host - world.hosts + 1);
    uintptr_t arena = (uintptr_t)connection_arena();
    struct grant grant = {arena, ARENA_SIZE, arena, SIM_PD, IBV_ACCESS_LOCAL_WRITE | ACCESS_REMOTE_ANY};
    struct worker_config config = {
        .slot = slot, .extensions = plan->extensions, .tid_secret = random_next(&sim_random)};

    host->fate = world.has_fates ? plan->host_fates[slot - 1] : HOST_HEALTHY;
    host->address = gid_from_ipv4((uint8_t[]){10, 0, 0, plan->is_near ? 1 : slot});
    key_table_init(&host->keys, calloc(KEYS, sizeof(struct key)), KEYS, slot, abort);
    host->key = key_create(&host->keys, KEY_REGION, &grant)->value;
    worker_init(&host->worker, &ops);
    worker_lock(&host->worker);
    network_attach(host);
    worker_configure(&host->worker, &config);
    worker_release(&host->worker);
}

static void close_host(struct host *host)
{
    const struct worker *worker = &host->worker;

    REQUIRE(!worker->qps.count && !worker->peers.count, "a QP or a peer has leaked");
    REQUIRE(!worker->tid.granted && !worker->tid.sources, "TID RDMA still holds resources");
    network_detach(host);
    free(host->keys.blocks[0]);
}

#define EACH_CONNECTION(name)                                                                                          \
    for (struct connection *name = world.connections; name < world.connections + world.plan->connection_count; name++)

static bool is_running(const struct host *host)
{
    return !host_is_dead(host) && !host_is_stopped(host, world.now);
}

static void post_on(struct connection *connection)
{
    if (!connection->requester.is_open)
        return;
    connection_post(connection);
    connection->requester.host->due = world.now;
}

static void start_connections(void)
{
    EACH_CONNECTION(connection)
    if (connection != world.connections)
        post_on(connection);
}

static void apply_fates(void)
{
    EACH_CONNECTION(connection)
    {
        if (connection->fate == CONNECTION_DESTROYED || host_is_dead(connection->responder.host))
            end_close(&connection->responder);
        if (host_is_dead(connection->requester.host))
            end_close(&connection->requester);
    }
    EACH_HOST(host)
    host->due = world.now;
}

static uint64_t host_due(const struct host *host)
{
    uint64_t due = MIN(MIN(host->due, host->worker.timers.earliest), heap_first_due(&host->arrivals));

    if (host_is_dead(host))
        return NEVER;
    return host_is_stopped(host, MAX(due, world.now)) ? START + world.plan->fate_at + world.plan->stop_length : due;
}

static void run_host(struct host *host)
{
    worker_lock(&host->worker);
    struct round round = worker_run(&host->worker, world.now, 0);
    worker_release(&host->worker);

    host->due = round.again_at;
    if (round.unsent == UNSENT_READY || host->completed.first)
        host->due = world.now + ROUND_TIME;
    if (round.unsent == UNSENT_LINK_FULL)
        host->due =
            MIN(host->due, network_room_at(host) > world.now ? network_room_at(host) : world.now + FULL_LINK_RETRY);
    LIST_EACH (struct end, end, &host->completed, completed) {
        list_remove(&host->completed, &end->completed);
        connection_serve(end);
    }
}

static void run(uint64_t time_limit)
{
    uint64_t start_at = START + world.plan->start_at, fate_at = world.has_fates ? START + world.plan->fate_at : NEVER;

    while (world.running || world.witness_at == NEVER) {
        struct host *next = NULL;
        uint64_t due = MIN(MIN(start_at, fate_at), world.witness_at);
        EACH_HOST(host)
        {
            if (host_due(host) < due) {
                due = host_due(host);
                next = host;
            }
        }
        REQUIRE(due != NEVER, "no progress: %u connections are stuck", world.running);
        REQUIRE(due < START + time_limit, "no progress: %u connections are taking too long", world.running);
        world.now = due > world.now ? due + below(world.plan->wake_delay) : world.now + 1;
        if (next && is_running(next)) {
            run_host(next);
        } else if (fate_at <= world.now) {
            fate_at = NEVER;
            apply_fates();
        } else if (start_at <= world.now) {
            start_at = NEVER;
            start_connections();
        } else if (world.witness_at <= world.now) {
            world.witness_at = NEVER;
            post_on(world.connections);
        }
    }
}

struct outcome world_run(const struct plan *plan, bool has_fates, uint64_t time_limit)
{
    static struct connection connections[MAX_CONNECTIONS + 1];
    uint8_t *memory = connection_arena() + POOL_SIZE;

    memset(&world, 0, sizeof world);
    world.plan = plan;
    world.has_fates = has_fates;
    world.now = world.witness_at = START;
    world.connections = connections;
    world.running = plan->connection_count - 1;
    EACH_HOST(host)
    open_host(host);
    EACH_CONNECTION(connection)
    {
        memory = connection_open(connection, &plan->connections[connection - connections], memory);
        REQUIRE(memory <= connection_arena() + ARENA_SIZE, "the arena is too small");
    }

    run(time_limit);
    world.outcome.duration = world.now - START;
    EACH_CONNECTION(connection)
    {
        end_close(&connection->requester);
        end_close(&connection->responder);
    }
    EACH_HOST(host)
    close_host(host);
    return world.outcome;
}
