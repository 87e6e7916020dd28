/* A simulated process: its memory, its keys, and what its worker is given in place of a clock and a thread. */
#include <stdlib.h>

#include "sim.h"

enum { KEYS = 512 };

/* A thread that has yielded is ahead of the others. */
static uint64_t now(struct worker *worker)
{
    return world.running ? MAX(world.now, world.running->busy_until) : world.now;
}

static void wake(struct worker *worker)
{
    thread_wake(&process_of(worker)->background.thread);
}

static enum receive_supply receive_supply(struct engine_qp *eqp)
{
    struct node *node = node_of(&eqp->qp);

    if (node_has_receive(node))
        return RECEIVE_POSTED;
    return node->process->program.cq_count ? RECEIVE_EXPECTED : RECEIVE_MISSING;
}

static void report(struct worker *worker, const struct engine_event *event)
{
    REQUIRE(event->eqp, "a packet was dropped before it reached its QP");
    REQUIRE(event->type != ENGINE_QP_FAILED, "QP %#x failed with cause %d", event->eqp->qp.number,
            event->eqp->qp.why.cause);
}

static const struct worker_ops ops = {.now = now,
                                      .recent = now,
                                      .wake = wake,
                                      .yield = program_yield,
                                      .nap = program_nap,
                                      .receive_supply = receive_supply,
                                      .report = report};

static void open_memory(struct process *process, uint8_t slot)
{
    static _Alignas(8) uint8_t arenas[MAX_PROCESSES][ARENA_SIZE];
    uint8_t *arena = arenas[slot - 1];
    struct grant grant = {(uintptr_t)arena, ARENA_SIZE, (uintptr_t)arena, SIM_PD,
                          IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | ACCESS_REMOTE_ANY};

    /* With one real thread, waiting for a pin means that it has leaked. */
    key_table_init(&process->keys, calloc(KEYS, sizeof(struct key)), KEYS, slot, abort);
    process->arena = arena;
    process->key = key_create(&process->keys, KEY_REGION, &grant)->value;
}

void process_open(struct process *process, const struct worker_config *config, bool ipv6)
{
    uint8_t slot = config->slot;

    process->address = ipv6 ? (struct gid){{0xfd, [15] = slot}} : gid_from_ipv4((uint8_t[]){10, 0, 0, slot});
    process->background.thread.woken_at = process->program.thread.woken_at = NEVER;
    process->background.idle_since = world.now;
    open_memory(process, slot);
    worker_init(&process->worker, &ops);
    worker_lock(&process->worker);
    link_attach(process);
    worker_configure(&process->worker, config);
    worker_release(&process->worker);
}

void process_close(struct process *process)
{
    for (unsigned i = 0; i < COUNTER_COUNT; i++)
        world.counters[i] += port_counter(&process->port, i);
    for (unsigned i = 0; i < world.process_count; i++)
        heap_reserve(&process->inbound[i].transfers, 0);
    for (uint32_t i = 0; i < process->keys.used; i++)
        REQUIRE(!process->keys.blocks[0][i].pins, "a key is still pinned");
    free(process->keys.blocks[0]);
}

struct key *process_new_window(struct process *process)
{
    return key_create(&process->keys, KEY_WINDOW_2, &(struct grant){.pd = SIM_PD});
}
