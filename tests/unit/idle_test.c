#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "engine/idle.h"

static const struct round nothing = {.again_at = NEVER};
static const struct round a_send = {.packets = 1, .again_at = NEVER};
static const struct round a_write = {.packets = 1, .one_sided = true, .again_at = NEVER};

static struct idle_state thread, poller;
static struct poll_state polls;
static uint64_t now;

static int start(void **state)
{
    thread = poller = (struct idle_state){0};
    polls = (struct poll_state){.hits_needed = IDLE_MIN_HITS};
    now = MILLISECONDS(1000);
    return 0;
}

static struct idle_decision background_round(struct round round)
{
    struct idle_decision decision =
        idle_decide(&thread, &(struct idle_input){IDLE_BACKGROUND_ROUND, now, now, .round = round, .polls = polls});

    polls = decision.polls;
    polls.polled = polls.posted = false;
    return decision;
}

/* A round that takes a packet is taken to give a completion. */
static struct idle_decision poll_round(struct round round)
{
    polls.polled = true;
    polls.last_poll = now;
    polls.last_poll_empty = !round.packets;
    struct idle_decision decision =
        idle_decide(&poller, &(struct idle_input){IDLE_POLL, now, now, .round = round, .polls = polls});
    polls = decision.polls;
    return decision;
}

static void give_up_core(enum idle_event event, uint64_t length)
{
    idle_decide(&poller, &(struct idle_input){.event = event, .started = now, .now = now + length});
    now += length;
}

static void reach_stand_by(void)
{
    while (!poll_round(a_send).wake_thread)
        continue;
    background_round(nothing);
    assert_true(polls.standing_by);
}

/* Polls in vain until the poller gives up its core, and returns how long that took. */
static uint64_t poll_in_vain(enum idle_action expected)
{
    uint64_t started = now;
    struct idle_decision decision;

    while ((decision = poll_round(nothing)).action == IDLE_CONTINUE)
        now += MICROSECONDS(1);
    assert_int_equal(decision.action, expected);
    return now - started;
}

static void an_idle_thread_sleeps_for_ever(void **state)
{
    struct idle_decision decision = background_round(nothing);

    assert_int_equal(decision.action, IDLE_SLEEP);
    assert_int_equal(decision.until, NEVER);
    assert_false(polls.standing_by);
}

static void the_thread_goes_on_while_a_qp_can_send(void **state)
{
    assert_int_equal(background_round((struct round){.unsent = UNSENT_READY, .again_at = NEVER}).action, IDLE_CONTINUE);
}

static void the_thread_wakes_for_a_deferred_ack(void **state)
{
    polls.posted = true;
    assert_int_equal(background_round((struct round){.packets = 1, .again_at = now + MICROSECONDS(60)}).until,
                     now + MICROSECONDS(60));
}

static void a_full_link_is_tried_less_and_less_often_until_something_moves(void **state)
{
    struct round full = {.unsent = UNSENT_LINK_FULL, .again_at = NEVER};
    uint64_t wait = 0;

    for (int i = 0; i < 20; i++) {
        uint64_t longer = background_round(full).until - now;
        assert_true(longer >= wait);
        wait = longer;
    }
    assert_in_range(wait, MILLISECONDS(1), MILLISECONDS(2));
    full.queues_moved = true;
    assert_true(background_round(full).until - now < MICROSECONDS(100));
}

static void a_poller_hands_what_it_leaves_to_a_listening_thread(void **state)
{
    assert_false(poll_round(nothing).wake_thread);
    assert_true(poll_round((struct round){.unsent = UNSENT_LINK_FULL, .again_at = NEVER}).wake_thread);
    assert_true(poll_round((struct round){.again_at = now + 1}).wake_thread);
    reach_stand_by();
    assert_false(poll_round((struct round){.unsent = UNSENT_READY, .again_at = now + 1}).wake_thread);
}

static void the_thread_stands_by_for_a_polling_program_and_looks_in_every_millisecond(void **state)
{
    reach_stand_by();
    for (int i = 0; i < 10; i++) {
        poll_round(nothing);
        struct idle_decision decision = background_round(nothing);
        assert_true(polls.standing_by && decision.action == IDLE_SLEEP);
        assert_in_range(decision.until - now, 1, MILLISECONDS(1));
        now = decision.until;
    }
}

static void the_stand_by_ends_with_the_polling(void **state)
{
    reach_stand_by();
    now += MILLISECONDS(1);
    assert_int_equal(background_round(nothing).action, IDLE_CONTINUE);
    assert_false(polls.standing_by);
    assert_int_equal(background_round(nothing).until, NEVER);
}

static void a_write_that_lay_waiting_ends_the_stand_by(void **state)
{
    reach_stand_by();
    poll_round(a_send);
    now += MICROSECONDS(100);
    background_round(a_write);
    assert_false(polls.standing_by);
}

static void the_thread_spins_briefly_after_a_write_to_a_passive_program(void **state)
{
    assert_int_equal(background_round(a_write).action, IDLE_CONTINUE);
    now += MICROSECONDS(10);
    assert_int_equal(background_round(nothing).action, IDLE_CONTINUE);
    now += MICROSECONDS(100);
    assert_int_equal(background_round(nothing).action, IDLE_SLEEP);
}

static void a_poller_yields_only_after_a_while_with_nothing(void **state)
{
    for (int i = 0; i < 1000; i++, now += MICROSECONDS(1))
        assert_int_equal(poll_round(i % 10 ? nothing : a_send).action, IDLE_CONTINUE);
    poll_round(a_send);
    assert_in_range(poll_in_vain(IDLE_YIELD), MICROSECONDS(10), MICROSECONDS(100));
}

static void a_poller_that_shares_its_core_with_another_yields_sooner(void **state)
{
    uint64_t first = poll_in_vain(IDLE_YIELD);

    give_up_core(IDLE_YIELDED, MICROSECONDS(20));
    assert_true(poll_in_vain(IDLE_YIELD) < first / 2);
}

static void one_slow_yield_starts_no_naps(void **state)
{
    give_up_core(IDLE_YIELDED, MILLISECONDS(3));
    poll_in_vain(IDLE_YIELD);
}

static void beside_a_thread_that_keeps_the_core_a_poller_naps_for_a_while(void **state)
{
    for (int i = 0; i < 2; i++)
        give_up_core(IDLE_YIELDED, MILLISECONDS(3));
    poll_in_vain(IDLE_NAP);
    give_up_core(IDLE_NAPPED, MICROSECONDS(20));
    poll_in_vain(IDLE_NAP);
    now += MILLISECONDS(1000);
    poll_in_vain(IDLE_YIELD);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
#define TEST(name) cmocka_unit_test_setup(name, start)
        TEST(an_idle_thread_sleeps_for_ever),
        TEST(the_thread_goes_on_while_a_qp_can_send),
        TEST(the_thread_wakes_for_a_deferred_ack),
        TEST(a_full_link_is_tried_less_and_less_often_until_something_moves),
        TEST(a_poller_hands_what_it_leaves_to_a_listening_thread),
        TEST(the_thread_stands_by_for_a_polling_program_and_looks_in_every_millisecond),
        TEST(the_stand_by_ends_with_the_polling),
        TEST(a_write_that_lay_waiting_ends_the_stand_by),
        TEST(the_thread_spins_briefly_after_a_write_to_a_passive_program),
        TEST(a_poller_yields_only_after_a_while_with_nothing),
        TEST(a_poller_that_shares_its_core_with_another_yields_sooner),
        TEST(one_slow_yield_starts_no_naps),
        TEST(beside_a_thread_that_keeps_the_core_a_poller_naps_for_a_while),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
