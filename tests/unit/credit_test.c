/* The bookkeeping of credit for UC and UD, in virtual time. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "link/udp/credit.h"

enum { SLOT = 3, QP = SLOT << 16 | 9, CHARGE = 1000, WINDOW = 30 * CHARGE, PLENTY = 100000 };

static const struct gid peer = {{[10] = 0xff, 0xff, 10, 0, 0, 2}};
static struct credit_accounts accounts;
static struct credit_grants grants;
static struct credit_use use;
static struct credit_message request;

static int reset(void **state)
{
    accounts = (struct credit_accounts){0};
    grants = (struct credit_grants){0};
    use = (struct credit_use){.address = &peer, .qp = QP, .charge = CHARGE, .now = MILLISECONDS(5000)};
    return 0;
}

static int take(uint32_t count)
{
    return credit_take(&accounts, &use, count);
}

static bool ask(bool is_blocked)
{
    return credit_ask(&accounts, &use, is_blocked, &request);
}

static void answer(struct credit_message message, uint32_t window)
{
    message.slot = SLOT;
    message.window = window;
    credit_accept(&accounts, &peer, &message, use.now);
}

static void start(void)
{
    use.is_local = true;
    assert_true(ask(true));
    assert_int_equal(take(1), 0);
    answer(request, WINDOW);
}

static void sender_that_is_not_blocked_never_asks(void **state)
{
    use.is_local = true;
    assert_int_equal(take(1), NO_CREDIT);
    assert_false(ask(false));
}

static void at_most_a_window_follows_the_last_answer(void **state)
{
    start();
    assert_int_equal(take(5), 5);
    assert_false(ask(false));
    assert_int_equal(take(10), 10);
    assert_true(ask(false));
    assert_int_equal(take(PLENTY), 15);
    credit_give_back(&accounts, &use, 2);
    answer(request, WINDOW);
    answer(request, WINDOW);
    assert_int_equal(take(PLENTY), 17);
}

static void answers_to_nothing_are_ignored(void **state)
{
    start();
    struct credit_message old = request, ahead = request;
    assert_int_equal(take(PLENTY), 30);
    assert_true(ask(true));
    ahead.position = request.position + 1;
    answer(ahead, WINDOW);
    request.slot = SLOT;
    request.window = WINDOW;
    credit_accept(&accounts, &(struct gid){{1, [10] = 0xff, 0xff, 10, 0, 0, 2}}, &request, use.now);
    assert_int_equal(take(1), 0);
    answer(request, 0);
    answer(old, UINT32_MAX);
    assert_int_equal(take(1), 0);
    answer(request, UINT32_MAX);
    assert_int_equal(take(PLENTY), DIV_ROUND_UP(MAX_CREDIT_WINDOW, CHARGE));
}

static void lost_request_is_repeated(void **state)
{
    start();
    assert_int_equal(take(PLENTY), 30);
    assert_true(ask(true));
    assert_false(ask(true));
    use.now += MILLISECONDS(1);
    assert_true(ask(true));
    answer(request, WINDOW);
    assert_int_equal(take(PLENTY), 30);
}

static void window_of_a_late_answer_is_short(void **state)
{
    start();
    assert_int_equal(take(PLENTY), 30);
    assert_true(ask(true));
    use.now += MILLISECONDS(50);
    answer(request, WINDOW);
    assert_int_equal(take(1), 1);
    use.now += MILLISECONDS(10);
    assert_int_equal(take(1), 0);
    use.now += MILLISECONDS(50);
    assert_int_equal(take(1), NO_CREDIT);
    assert_false(ask(false));
}

static void silent_peer_is_paced_and_seldom_asked(void **state)
{
    unsigned requests = 0;

    start();
    assert_int_equal(take(PLENTY), 30);
    for (uint64_t began = use.now; use.now < began + MILLISECONDS(10000); use.now += MICROSECONDS(100)) {
        assert_int_equal(take(1), use.now < began + CREDIT_WAIT ? 0 : NO_CREDIT);
        requests += ask(true);
    }
    assert_in_range(requests, 10, 25);
}

static void other_host_is_paced_until_it_has_answered(void **state)
{
    assert_true(ask(true));
    struct credit_message first = request;
    assert_int_equal(take(1), NO_CREDIT);
    answer(first, WINDOW);
    assert_true(ask(true));
    /* More has gone by the pace since the first request. */
    answer(first, WINDOW);
    assert_int_equal(take(1), 0);
    answer(request, WINDOW);
    assert_int_equal(take(PLENTY), 30);
}

static void long_path_keeps_the_pace(void **state)
{
    for (int i = 0; i < 5; i++) {
        assert_true(ask(true));
        use.now += MILLISECONDS(40);
        answer(request, WINDOW);
        assert_int_equal(take(1), NO_CREDIT);
    }
}

static uint32_t grant(uint8_t slot, uint32_t qp)
{
    struct credit_message message = {.slot = slot, .qp = qp};

    credit_grant(&grants, &peer, &message, WINDOW, use.now);
    return message.window;
}

/* Asks about a QP, and passes the receiver's answer through its bytes. */
static void exchange(uint32_t qp, bool is_blocked)
{
    uint8_t bytes[CREDIT_SIZE];

    use.qp = qp;
    assert_true(ask(is_blocked));
    request.slot = SLOT;
    credit_grant(&grants, &peer, &request, WINDOW, use.now);
    credit_message_build(bytes, &request);
    assert_true(credit_message_parse(
        &request, &(struct packet){.opcode = OPCODE_CREDIT, .payload = bytes, .length = sizeof bytes}));
    credit_accept(&accounts, &peer, &request, use.now);
}

static void senders_share_the_room(void **state)
{
    assert_int_equal(grant(1, QP), WINDOW);
    assert_int_equal(grant(2, QP), 1);
    assert_int_equal(grant(1, QP), WINDOW / 2);
    assert_int_equal(grant(2, QP), WINDOW / 2);
    use.now += MILLISECONDS(1000);
    assert_int_equal(grant(2, QP), WINDOW);
}

static void paused_qp_stops_only_its_own_datagrams(void **state)
{
    use.is_local = true;
    credit_pause(&grants, QP, true);
    exchange(QP, true);
    assert_int_equal(take(1), 0);
    use.qp = QP + 1;
    assert_int_equal(take(PLENTY), 30);
    exchange(QP + 1, false);
    use.qp = QP;
    assert_int_equal(take(1), 0);

    /* It gets to ask although the other's request has only just gone. */
    use.now += MILLISECONDS(1);
    use.qp = QP + 1;
    assert_int_equal(take(PLENTY), 30);
    exchange(QP + 1, false);
    credit_pause(&grants, QP, false);
    exchange(QP, true);
    assert_int_equal(take(PLENTY), 30);
}

static void each_paused_qp_gets_to_ask(void **state)
{
    use.is_local = true;
    for (uint32_t qp = QP; qp <= QP + 1; qp++, use.now += MILLISECONDS(1)) {
        credit_pause(&grants, qp, true);
        exchange(qp, true);
    }
    credit_pause(&grants, QP + 1, false);
    use.qp = QP;
    assert_true(ask(true));
    exchange(QP + 1, true);
    assert_int_equal(take(1), 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test_setup(sender_that_is_not_blocked_never_asks, reset),
                                       cmocka_unit_test_setup(at_most_a_window_follows_the_last_answer, reset),
                                       cmocka_unit_test_setup(answers_to_nothing_are_ignored, reset),
                                       cmocka_unit_test_setup(lost_request_is_repeated, reset),
                                       cmocka_unit_test_setup(window_of_a_late_answer_is_short, reset),
                                       cmocka_unit_test_setup(silent_peer_is_paced_and_seldom_asked, reset),
                                       cmocka_unit_test_setup(other_host_is_paced_until_it_has_answered, reset),
                                       cmocka_unit_test_setup(long_path_keeps_the_pace, reset),
                                       cmocka_unit_test_setup(each_paused_qp_gets_to_ask, reset),
                                       cmocka_unit_test_setup(senders_share_the_room, reset),
                                       cmocka_unit_test_setup(paused_qp_stops_only_its_own_datagrams, reset)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
