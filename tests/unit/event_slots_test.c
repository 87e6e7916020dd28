/* One notice for each arming, whoever sends it and whatever becomes of them. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>

#include <cmocka.h>

#include "link/event_slots.h"
#include "os/event_socket.h"

static struct event_slots slots;
static struct event_socket channel;
static struct event_slot *slot;
static bool is_event_queued;

static int open_slot(void **state)
{
    slot = event_slot_open(&slots, channel.own_fd, &channel);
    return !slot;
}

static int close_slot(void **state)
{
    event_slot_close(slot);
    return 0;
}

static bool claim(union event_word seen)
{
    return event_slot_claim(slot->word, seen, channel.own_fd);
}

static bool has_queued_event(void *owner)
{
    return is_event_queued;
}

static unsigned take_notices(void)
{
    unsigned count = 0;

    while (event_socket_take(channel.program_fd))
        count++;
    return count;
}

static void an_arming_is_claimed_once(void **state)
{
    assert_false(event_word_is_armed(event_slot_look(slot), true) || event_word_is_told(event_slot_look(slot)));
    event_slot_arm(slot, EVENT_ON_SOLICITED);
    union event_word seen = event_slot_look(slot);
    assert_false(event_word_is_armed(seen, false) || event_word_is_told(seen));
    assert_true(event_word_is_armed(seen, true) && claim(seen));
    event_slot_arm(slot, EVENT_ON_ANY);
    assert_false(claim(seen));
    assert_true(event_word_is_told(event_slot_look(slot)));
    assert_int_equal(take_notices(), 1);

    union event_word word = event_slot_take(slot, EVENT_DISARMED);
    assert_int_equal(word.state, EVENT_CLAIMED);
    assert_int_equal(word.unsent, 0);
    assert_true(event_word_is_told(event_slot_look(slot)));
}

static void a_late_sender_cannot_claim_the_next_arming(void **state)
{
    event_slot_arm(slot, EVENT_ON_ANY);
    union event_word seen = event_slot_look(slot);
    event_slot_take(slot, EVENT_DISARMED);
    event_slot_arm(slot, EVENT_ON_ANY);
    assert_false(claim(seen));
    assert_int_equal(take_notices(), 0);
}

static void a_sender_cannot_claim_the_next_cq_in_a_slot(void **state)
{
    struct event_slot old = *slot;

    event_slot_arm(slot, EVENT_ON_ANY);
    union event_word seen = event_slot_look(slot);
    event_slot_close(slot);
    assert_int_equal(open_slot(state), 0);
    assert_ptr_equal(slot->word, old.word);
    event_slot_arm(slot, EVENT_ON_ANY);
    assert_false(claim(seen));
    assert_int_equal(event_slot_look(slot).state, EVENT_ON_ANY);
}

/* The event is queued, and its sender has not said that the notice has left. */
static void stop_after_claim(void)
{
    event_slot_arm(slot, EVENT_ON_ANY);
    assert_false(event_slot_claim(slot->word, event_slot_look(slot), -1));
    assert_int_equal(event_slot_take(slot, EVENT_DISARMED).unsent, 1);
    slots.has_queued_event = has_queued_event;
    slots.must_check = is_event_queued = true;
}

/* Returns whether the checks have ended. */
static bool check_for(uint64_t time)
{
    static uint64_t now = MILLISECONDS(1000);
    uint64_t next = now;

    for (now += time; next < now;)
        next = event_slots_check(&slots, next);
    return next == NEVER;
}

static void the_receiver_sends_the_notice_of_a_sender_that_stopped(void **state)
{
    stop_after_claim();
    assert_false(check_for(MILLISECONDS(400)));
    assert_int_equal(take_notices(), 0);
    assert_true(check_for(MILLISECONDS(1000)));
    assert_int_equal(take_notices(), 1);
    assert_int_equal(slot->repeated, 1);
}

static void a_notice_that_left_before_its_sender_stopped_is_not_repeated(void **state)
{
    stop_after_claim();
    assert_true(event_socket_notify(channel.own_fd));
    assert_false(check_for(MILLISECONDS(5000)));
    assert_int_equal(take_notices(), 1);
    is_event_queued = false;
    assert_true(check_for(MILLISECONDS(5000)));
    assert_int_equal(take_notices(), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(an_arming_is_claimed_once, open_slot, close_slot),
        cmocka_unit_test_setup_teardown(a_late_sender_cannot_claim_the_next_arming, open_slot, close_slot),
        cmocka_unit_test_setup_teardown(a_notice_that_left_before_its_sender_stopped_is_not_repeated, open_slot,
                                        close_slot),
        cmocka_unit_test_setup_teardown(a_sender_cannot_claim_the_next_cq_in_a_slot, open_slot, close_slot),
        cmocka_unit_test_setup_teardown(the_receiver_sends_the_notice_of_a_sender_that_stopped, open_slot, close_slot),
    };
    return event_socket_open(&channel, SOCK_DGRAM) ?: cmocka_run_group_tests(tests, NULL, NULL);
}
