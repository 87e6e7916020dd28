/* A worker's background thread, which does in virtual time what engine/background.h lays down. */
#include "engine/background.h"
#include "sim.h"

uint64_t background_thread_due(const struct process *process)
{
    const struct background_thread *background = &process->background;

    if (background->state != THREAD_ASLEEP)
        return background->thread.busy_until;
    uint64_t packet_at = background->listens ? process->next_arrival : NEVER;
    return thread_resumes_at(&background->thread, MIN(background->until, packet_at));
}

/* The program may post and poll between the decision to sleep and the sleep, as it may on another core. */
static void run_round(struct process *process)
{
    struct background_thread *background = &process->background;

    worker_lock(&process->worker);
    struct idle_decision decision = background_run(&process->worker);
    background->thread.busy_until = world.now + 100 + below(MICROSECONDS(2));
    if (decision.action == IDLE_SLEEP) {
        background->state = THREAD_BEFORE_SLEEP;
        background->until = decision.until;
        return;
    }
    background->thread.busy_until = MAX(background->thread.busy_until, decision.until) + below(world.wake_delay);
    worker_release(&process->worker);
}

static void begin_sleep(struct process *process)
{
    struct background_thread *background = &process->background;

    background->until = background_begin_sleep(&process->worker, background->until);
    background->listens = !background_stands_by(&process->worker);
    background->thread.latency = below(world.wake_delay);
    background->state = THREAD_ASLEEP;
    worker_release(&process->worker);
    if (!background->listens)
        world.cases[CASE_STAND_BY]++;
}

void background_thread_step(struct process *process)
{
    struct background_thread *background = &process->background;

    if (background->state == THREAD_BEFORE_SLEEP) {
        begin_sleep(process);
        return;
    }
    if (background->state == THREAD_ASLEEP) {
        background_end_sleep(&process->worker);
        if (background->until)
            background->idle_since = world.now;
        background->thread.woken_at = NEVER;
        background->state = THREAD_RUNNING;
    }
    run_round(process);
}
