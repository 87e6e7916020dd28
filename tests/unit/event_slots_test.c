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

static bool notify(bool solicited)
{
    return event_slot_notify(slot->word, slot->generation, channel.own_fd, solicited);
}

static unsigned take_notices(void)
{
    unsigned count = 0;

    while (event_socket_take(channel.program_fd))
        count++;
    return count;
}

static void only_the_first_packet_that_raises_the_event_sends_a_notice(void **state)
{
    assert_false(notify(true));
    event_slot_arm(slot, EVENT_ON_SOLICITED);
    assert_false(notify(false));
    assert_int_equal(take_notices(), 0);
    assert_true(notify(true));
    event_slot_arm(slot, EVENT_ON_ANY);
    assert_true(notify(true));
    assert_int_equal(take_notices(), 1);

    union event_word word = event_slot_take(slot, EVENT_DISARMED);
    assert_int_equal(word.state, EVENT_CLAIMED);
    assert_int_equal(word.unsent, 0);
    assert_true(notify(true));
    assert_int_equal(take_notices(), 0);
}

static void a_sender_cannot_claim_the_next_cq_in_a_slot(void **state)
{
    struct event_slot old = *slot;

    event_slot_close(slot);
    assert_int_equal(open_slot(state), 0);
    assert_ptr_equal(slot->word, old.word);
    event_slot_arm(slot, EVENT_ON_ANY);
    assert_false(event_slot_notify(old.word, old.generation, channel.own_fd, true));
    assert_false(event_slot_is_claimed(slot));
}

static void the_receiver_sends_the_notice_of_a_sender_that_stopped(void **state)
{
    uint64_t now = MILLISECONDS(1000);

    event_slot_arm(slot, EVENT_ON_ANY);
    assert_false(event_slot_notify(slot->word, slot->generation, -1, false));
    assert_int_equal(event_slot_take(slot, EVENT_DISARMED).unsent, 1);
    slots.must_check = true;
    now = event_slots_check(&slots, now);
    assert_int_equal(take_notices(), 0);
    for (; now != NEVER; now = event_slots_check(&slots, now))
        assert_in_range(now, 0, MILLISECONDS(1050));
    assert_int_equal(take_notices(), 1);
    assert_int_equal(slot->repeated, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(only_the_first_packet_that_raises_the_event_sends_a_notice, open_slot,
                                        close_slot),
        cmocka_unit_test_setup_teardown(a_sender_cannot_claim_the_next_cq_in_a_slot, open_slot, close_slot),
        cmocka_unit_test_setup_teardown(the_receiver_sends_the_notice_of_a_sender_that_stopped, open_slot, close_slot),
    };
    return event_socket_open(&channel, SOCK_DGRAM) ?: cmocka_run_group_tests(tests, NULL, NULL);
}
