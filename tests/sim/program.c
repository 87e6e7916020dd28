/* A process's own thread: it posts the workload, and waits for completions in one of the ways that programs do. */
#include "sim.h"

#define MIN_POLL_GAP MICROSECONDS(1)
/* Short enough that the engine still takes the program to be polling. */
#define MAX_POLL_GAP MICROSECONDS(40)

static void choose_mode(struct program *program, bool changes)
{
    program->mode = ONE_OF(MODE_POLL, MODE_POLL, MODE_SLEEP, MODE_WATCH);
    program->bursts = chance(500);
    program->changes_at = changes ? world.now + below(MICROSECONDS(ONE_OF(100, 1000, 5000))) : NEVER;
}

void program_plan(struct program *program)
{
    choose_mode(program, chance(400));
    program->is_slow = chance(100);
    program->poll_gap = MIN_POLL_GAP;
    program->shards = world.predicts ? below(1 << SHARDS) : 1;
}

void program_complete(struct node *node, const struct completion *completion)
{
    struct program *program = &node->process->program;

    REQUIRE(program->cq_count < CQ_SIZE, "the CQ has overrun");
    program->cq[(program->cq_first + program->cq_count++) % CQ_SIZE] =
        (struct cq_entry){node, completion->released, completion->is_receive};
    thread_wake(&program->thread);
}

/* The call returns at once, but the thread's clock has moved on, and its next step is no earlier. */
void program_yield(struct worker *worker)
{
    struct program *program = &process_of(worker)->program;
    bool loses_core = program->is_slow && chance(500);

    program->thread.busy_until = world.now + (loses_core ? TIME_SLICE : ONE_OF(500, 500, 10000));
}

/* How long a nap will last is not known yet, so the engine sees its true length only if the wake-up is missed. */
void program_nap(struct worker *worker, uint64_t length)
{
    struct program *program = &process_of(worker)->program;

    program->state = PROGRAM_NAPPING;
    program->until = world.now + length;
    if (chance(100))
        program->thread.busy_until = program->until;
}

/* Takes some of the completions, and returns whether there were any. */
static bool poll_cq(struct process *process)
{
    DEFER_SIGNALS_SCOPE();
    struct program *program = &process->program;

    if (!worker_poll(&process->worker, process->worker.shards_in_use & program->shards ?: 1, &program->cq_count,
                     &program->caller))
        return false;
    for (unsigned left = ONE_OF(1, 16, 16); left && program->cq_count; left--) {
        const struct cq_entry *entry = &program->cq[program->cq_first++ % CQ_SIZE];
        program->cq_count--;
        if (entry->is_receive) {
            entry->node->peer->flow.messages_polled++;
            workload_post_receives(entry->node);
        } else {
            entry->node->eqp.qp.sq.released = entry->released;
        }
    }
    return true;
}

static bool post_on_one_qp(struct process *process)
{
    for (unsigned i = 0, first = below(world.node_count); i < world.node_count; i++) {
        struct node *node = &world.nodes[(first + i) % world.node_count];
        if (node->process == process && workload_run(node))
            return true;
    }
    return false;
}

static uint64_t next_work(const struct process *process)
{
    uint64_t due = NEVER;

    EACH_NODE (node)
        if (node->process == process)
            due = MIN(due, workload_due(node));
    return due;
}

static bool is_done(const struct process *process)
{
    EACH_NODE (node)
        if (node->process == process && !workload_is_done(node))
            return false;
    return true;
}

static void wait_for_completion(struct process *process)
{
    struct program *program = &process->program;

    program->state = PROGRAM_WAITING;
    program->until = program->cq_count ? world.now : next_work(process);
    program->thread.latency = below(program->is_slow && chance(200) ? TIME_SLICE : world.wake_delay);
}

static void poll_busily(struct process *process)
{
    struct program *program = &process->program;
    uint64_t packets = world.packets;

    if (poll_cq(process) || world.packets != packets) {
        program->poll_gap = MIN_POLL_GAP;
    } else if (program->state != PROGRAM_NAPPING) {
        program->state = PROGRAM_POLLING;
        program->until = MIN(world.now + program->poll_gap, next_work(process));
        program->poll_gap = MIN(program->poll_gap * 2, MAX_POLL_GAP);
    }
}

static void arm_and_sleep(struct process *process)
{
    struct program *program = &process->program;

    /* In two steps, since the first poll may have yielded. */
    if (!program->found_cq_empty) {
        program->found_cq_empty = !poll_cq(process);
        return;
    }
    program->found_cq_empty = false;
    worker_expect_sleep(&process->worker, &program->caller);
    /* A program polls once more unless it armed the CQ before its last poll. */
    if (!(chance(700) && poll_cq(process)))
        wait_for_completion(process);
}

/* A program that has all its completions stops calling, and leaves the rest to the background thread. */
static void take_completions(struct process *process)
{
    const struct program *program = &process->program;
    enum wait_mode mode = is_done(process) ? MODE_WATCH : program->mode;

    if (mode == MODE_POLL)
        poll_busily(process);
    else if (mode == MODE_SLEEP)
        arm_and_sleep(process);
    else if (program->cq_count)
        poll_cq(process);
    else
        wait_for_completion(process);
}

/* Makes no call for a while, so that the background thread must send what the program has left in a batch. */
static void compute(struct program *program)
{
    program->thread.busy_until = world.now + TIME_SLICE;
}

uint64_t program_due(const struct process *process)
{
    const struct program *program = &process->program;

    switch (program->state) {
    case PROGRAM_POLLING:
        return thread_resumes_at(&program->thread, MIN(program->until, process->next_arrival));
    case PROGRAM_NAPPING:
        return MAX(program->thread.busy_until, process->worker.background.someone_naps ? program->until : 0);
    case PROGRAM_WAITING:
        return thread_resumes_at(&program->thread, program->until);
    default:
        return program->thread.busy_until;
    }
}

void program_step(struct process *process)
{
    struct program *program = &process->program;

    program->state = PROGRAM_RUNNING;
    program->thread.woken_at = NEVER;
    program->thread.latency = below(world.wake_delay / 4 + 1);
    if (world.now >= program->changes_at)
        choose_mode(program, true);

    bool posted = post_on_one_qp(process);
    if (posted)
        program->poll_gap = MIN_POLL_GAP;
    if (link_has_unflushed(&process->worker.links) && chance(100))
        compute(program);
    else if (!posted || !program->bursts)
        take_completions(process);
    program->thread.busy_until = MAX(program->thread.busy_until, world.now + 100 + below(MICROSECONDS(1)));
}
