#include "engine/idle.h"

#define MIN_LEASE MICROSECONDS(125)
#define MAX_LEASE MILLISECONDS(1)
/* A program that polled this recently is taken to be in its polling loop still. */
#define RECENT_POLL MICROSECONDS(50)
/* A program that has made no call for this long is passive. */
#define PASSIVE_AFTER MILLISECONDS(1)
#define SPIN_TIME MICROSECONDS(50)
#define GATHER_TIME MICROSECONDS(2)
#define MIN_SLEEP MICROSECONDS(30)
#define MAX_LINK_WAIT MILLISECONDS(2)

#define MIN_YIELD_AFTER MICROSECONDS(2)
#define MAX_YIELD_AFTER MICROSECONDS(50)
/* A yield that is over sooner found nobody else on the core. */
#define EMPTY_YIELD MICROSECONDS(4)
#define TIME_SLICE MILLISECONDS(1)
/* After this long, yields show whether the core is still taken. */
#define NAPPING_TIME MILLISECONDS(100)

enum { MAX_HITS_NEEDED = 64, MAX_SPIN_SKIPS = 64 };

/* One slow yield may be the machine's doing. It takes two with few quick ones between. */
enum { SLOW_YIELD = 8, CORE_IS_TAKEN = SLOW_YIELD + 1 };

/* Judges from one of the background thread's rounds whether the program would have done that work itself. */
static void count_hits(struct poll_state *polls, const struct idle_state *state, const struct idle_input *input)
{
    const struct round *round = &input->round;
    bool in_loop = input->started < polls->last_poll + RECENT_POLL;

    if (polls->standing_by) {
        /* A request lay waiting while the program, it seems, watched its memory. */
        if (round->one_sided && !in_loop) {
            polls->hits = 0;
            polls->hits_needed = MIN(polls->hits_needed * 2, MAX_HITS_NEEDED);
        } else if (state->lease == MAX_LEASE) {
            polls->hits_needed = IDLE_MIN_HITS;
        }
        return;
    }
    if (!round->packets)
        return;
    /* If the last poll was empty but is old, we may have taken the core from the polling loop. That changes nothing. */
    if (in_loop && (polls->last_poll_empty || !round->one_sided))
        polls->hits++;
    else if (!polls->last_poll_empty)
        polls->hits = 0;
}

static void choose_mode(struct poll_state *polls, struct idle_state *state, uint64_t now)
{
    bool stood_by = polls->standing_by;

    if (polls->took_event)
        state->lease_until = now + 2 * MAX_LEASE;
    polls->has_lease = now < state->lease_until;
    if (polls->polled || polls->posted)
        state->program_seen_at = now;
    if (stood_by && !polls->polled && now >= MAX(polls->last_poll, state->lease_start) + MIN_LEASE)
        polls->hits = 0;
    polls->standing_by = polls->hits >= polls->hits_needed;
    state->lease = stood_by && polls->standing_by ? MIN(state->lease * 2, MAX_LEASE) : MIN_LEASE;
}

/*
 * After one-sided work for a passive program, waiting awake for more is cheaper than being woken. Each spin in vain is
 * followed by twice as many chances that are skipped.
 */
static bool stays_awake(struct idle_state *state, const struct idle_input *input)
{
    const struct round *round = &input->round;
    bool passive = input->started >= state->program_seen_at + PASSIVE_AFTER;
    bool spin_paid = state->spin_until && round->packets;

    if (spin_paid)
        state->spin_penalty = 0;
    if (passive && (round->one_sided || round->unsent == UNSENT_READY || spin_paid)) {
        state->spin_until = state->spin_skips ? 0 : input->now + SPIN_TIME;
        if (state->spin_skips)
            state->spin_skips--;
    }
    if (round->unsent == UNSENT_READY || input->started < state->spin_until)
        return true;
    if (state->spin_until) {
        state->spin_skips = state->spin_penalty;
        state->spin_penalty = MIN(state->spin_penalty * 2 + 1, MAX_SPIN_SKIPS);
        state->spin_until = 0;
    }
    return false;
}

static uint64_t listen_until(struct idle_state *state, const struct idle_input *input)
{
    const struct round *round = &input->round;
    uint64_t until = MAX(round->again_at, input->started + MIN_SLEEP);
    bool link_is_stuck = round->unsent == UNSENT_LINK_FULL && !round->packets && !round->queues_moved;

    state->link_wait = link_is_stuck ? MIN(MAX(state->link_wait, MIN_SLEEP) * 2, MAX_LINK_WAIT) : MIN_SLEEP;
    return round->unsent == UNSENT_LINK_FULL ? MIN(until, input->started + state->link_wait) : until;
}

static void after_background_round(struct idle_decision *decision, struct idle_state *state,
                                   const struct idle_input *input)
{
    const struct round *round = &input->round;

    count_hits(&decision->polls, state, input);
    choose_mode(&decision->polls, state, input->started);
    if (decision->polls.standing_by) {
        /* The program may have had no core during the round, so its lease starts only now. */
        state->lease_start = input->now;
        decision->action = IDLE_SLEEP;
        decision->until = input->now + state->lease;
        return;
    }
    /* During a stand-by, pollers do not report what they leave undone. So another round follows its end at once. */
    if (!stays_awake(state, input) && !input->polls.standing_by) {
        decision->action = IDLE_SLEEP;
        decision->until = MIN(listen_until(state, input), decision->polls.has_lease ? input->now + MAX_LEASE : NEVER);
    } else if (round->unsent != UNSENT_READY && round->small_writes > 1) {
        /* Reading right behind a writer of small messages takes each cache line away from it, and costs an ACK each. */
        decision->action = IDLE_SPIN;
        decision->until = input->started + GATHER_TIME;
    }
}

static uint64_t yield_after(const struct idle_state *state)
{
    return state->yield_after ? state->yield_after : MAX_YIELD_AFTER;
}

static void after_poll(struct idle_decision *decision, struct idle_state *state, const struct idle_input *input)
{
    const struct round *round = &input->round;
    struct poll_state *polls = &decision->polls;

    if (!polls->standing_by) {
        bool earns_stand_by = round->packets && ++polls->hits == polls->hits_needed;
        decision->wake_thread = earns_stand_by || round_leaves_work(round);
    }

    /* A poller that finds nothing gives up the core now and then, in case whoever it waits for needs it. */
    bool idle = polls->last_poll_empty && !round->packets && round->unsent != UNSENT_READY;
    if (!idle || !state->idle_since) {
        state->idle_since = idle ? input->now : 0;
        state->nap_timed_out = false;
        return;
    }
    if (input->now < state->idle_since + yield_after(state))
        return;
    /*
     * Beside a thread that never gives way, a yield costs a whole time slice, and a nap ends with the next packet. But
     * a wait that has outlasted a nap is a long one, and a QP that waits to send runs best in whole time slices.
     */
    bool naps = input->now < state->naps_until && !state->nap_timed_out && !input->qps_are_waiting;
    decision->action = naps ? IDLE_NAP : IDLE_YIELD;
    /* No longer than a yield, since the program may also be waiting for something that we do not see. */
    decision->until = input->now + TIME_SLICE;
}

/* Its length tells who else wanted the core: nobody, another poller that yields as we do, or one that never does. */
static void after_yield(struct idle_state *state, const struct idle_input *input)
{
    uint64_t length = input->now - input->started;

    if (length >= TIME_SLICE) {
        state->yield_after = MIN(yield_after(state) * 2, MAX_YIELD_AFTER);
        state->slow_yields = MIN(state->slow_yields + SLOW_YIELD, CORE_IS_TAKEN);
        if (state->slow_yields == CORE_IS_TAKEN)
            state->naps_until = input->now + NAPPING_TIME;
        return;
    }
    if (state->slow_yields)
        state->slow_yields--;
    if (length < EMPTY_YIELD)
        state->yield_after = MIN(yield_after(state) * 2, MAX_YIELD_AFTER);
    else
        state->yield_after = MAX(yield_after(state) / 4, MIN_YIELD_AFTER);
}

struct idle_decision idle_decide(struct idle_state *state, const struct idle_input *input)
{
    struct idle_decision decision = {.action = IDLE_CONTINUE, .polls = input->polls};

    switch (input->event) {
    case IDLE_BACKGROUND_ROUND:
        after_background_round(&decision, state, input);
        break;
    case IDLE_POLL:
        after_poll(&decision, state, input);
        break;
    case IDLE_YIELDED:
        after_yield(state, input);
        state->idle_since = input->now;
        break;
    case IDLE_NAPPED:
        state->nap_timed_out = input->now >= input->started + TIME_SLICE;
        state->idle_since = input->now;
        break;
    }
    return decision;
}
