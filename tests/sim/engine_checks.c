/* What must be true of a worker: nothing waits longer than the idle policy promises, and nothing is left over. */
#include <inttypes.h>

#include "engine/background.h"
#include "engine/peer.h"
#include "engine/scheduler.h"
#include "sim.h"

/* How long the engine may leave something undone while its thread listens, and how much longer while it stands by. */
#define LISTENING_DELAY MICROSECONDS(100)
#define STAND_BY_DELAY MICROSECONDS(1100)
/* A timer also gives way to packets that keep coming. */
#define TIMER_DELAY MILLISECONDS(1)
/* Nothing says when a full link has room again, so the thread looks this often. */
#define FULL_LINK_DELAY MILLISECONDS(2)
/* How long the thread may stay awake with nothing to do. */
#define SPIN_LIMIT MICROSECONDS(200)

/* `since` is NEVER for something that is not waiting. The simulated threads' own slowness is allowed for. */
static void require_prompt(const struct process *process, uint64_t since, uint64_t more, const char *what)
{
    uint64_t limit = LISTENING_DELAY + more + 3 * world.wake_delay;

    if (since >= world.now)
        return;
    if (process->background.stood_by_at >= since)
        limit += STAND_BY_DELAY;
    REQUIRE(world.now - since <= limit, "worker %u has left %s for %" PRIu64 " ns", process->worker.config.slot, what,
            world.now - since);
}

void engine_check_delays(struct process *process)
{
    if (background_stands_by(&process->worker))
        process->background.stood_by_at = world.now;
    EACH_NODE (node)
        if (node->process == process && node->ack_owed_at)
            require_prompt(process, node->ack_owed_at, 0, "an ACK unsent");
    if (process->batch_count)
        require_prompt(process, process->batched_at, 0, "a batch unsent");
    require_prompt(process, process->worker.timers.earliest, TIMER_DELAY, "a timer that is due");
}

/* Whether it waits for its turn or for the link. An ACK or a timer ends a wait for the window. */
static bool only_a_round_can_free(const struct engine_qp *eqp)
{
    bool window_is_empty = !eqp->peer || eqp->peer->congestion.in_flight == 0;

    return eqp->waiting[WAIT_TO_RESPOND] || eqp->waiting[WAIT_TO_PROBE] ||
           (eqp->waiting[WAIT_TO_REQUEST] && window_is_empty);
}

static bool sleeps_past(const struct background_thread *background, uint64_t time)
{
    return background->state == THREAD_ASLEEP && background->thread.woken_at == NEVER && background->until > time;
}

static void check_qp(struct node *node)
{
    const struct engine_qp *eqp = &node->eqp;
    const struct qp *qp = &eqp->qp;

    REQUIRE(eqp->armed_for <= qp_deadline(qp), "QP %#x has a deadline and no timer for it", qp->number);
    REQUIRE(!only_a_round_can_free(eqp) || !sleeps_past(&node->process->background, world.now + FULL_LINK_DELAY),
            "QP %#x waits to send, and nobody has woken the background thread", qp->number);
    if (!qp->responder.acks_owed || eqp->waiting[WAIT_TO_RESPOND]) {
        node->ack_owed_at = 0;
    } else if (!node->ack_owed_at) {
        node->ack_owed_at = world.now;
        world.cases[CASE_DEFERRED_ACK]++;
    } else if (node->process->round_at == world.now) {
        REQUIRE(world.now - node->ack_owed_at <= LISTENING_DELAY, "a round has left QP %#x's old ACK", qp->number);
    }
    if (eqp->waiting[WAIT_TO_REQUEST] && eqp->queues->lengths[WAIT_TO_REQUEST] > 1)
        world.cases[CASE_SHARED_QUEUE]++;
}

void engine_check_state(struct process *process)
{
    EACH_NODE (node)
        if (node->process == process)
            check_qp(node);
    if (process->background.state != THREAD_ASLEEP)
        REQUIRE(world.now - process->background.idle_since <= SPIN_LIMIT, "worker %u's thread spins with nothing to do",
                process->worker.config.slot);
}

static void check_idle_qp(const struct engine_qp *eqp)
{
    const struct qp *qp = &eqp->qp;

    REQUIRE(!qp->responder.acks_owed && !qp_owes_response(qp), "QP %#x still owes a response", qp->number);
    REQUIRE(!eqp->peer || eqp->peer->congestion.in_flight == 0, "the window is still charged");
    REQUIRE(!eqp->peer || !eqp->peer->tid.flows, "a TID flow is still held");
    for (enum wait_kind kind = 0; kind < WAIT_KINDS; kind++)
        REQUIRE(!eqp->waiting[kind], "QP %#x still waits to send", qp->number);
}

void engine_check_idle(struct process *process)
{
    const struct worker *worker = &process->worker;
    const struct tid_context *tid = &worker->tid;

    EACH_NODE (node)
        if (node->process == process)
            check_idle_qp(&node->eqp);
    REQUIRE(tid->granted == 0 && tid->sources == 0, "TID RDMA still holds resources");
    REQUIRE(!worker_has_waiting_qps(worker) && !worker->scheduler.busy.first, "the scheduler is not empty");
    EACH_SHARD (i, worker->shards_in_use)
        REQUIRE(!worker->shards[i].ready.first, "a QP is still on the ready list");
    REQUIRE(!worker->timers.heap.count, "a timer is still armed");
    REQUIRE(!process->batch_count, "a batch was never sent");
    for (unsigned i = 0; i < world.process_count; i++)
        REQUIRE(!process->inbound[i].packets, "a packet was never read");
    REQUIRE(worker->background.wakes_at == NEVER && !background_stands_by(worker),
            "the background thread does not end asleep and listening");
}

void engine_check_empty(const struct process *process)
{
    const struct worker *worker = &process->worker;

    REQUIRE(!worker->qps.count && !worker->peers.count, "a QP or a peer has leaked");
    REQUIRE(!worker->timers.heap.nodes && worker->timers.earliest == NEVER, "the timers have leaked");
}
