/* The background thread, for real. It never ends, so all the tests share one worker. */
#include <errno.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include "engine_fixture.h"
#include "os/control.h"
#include "os/wait.h"

/* Only a failure waits this long. */
#define TIMEOUT MILLISECONDS(20000)

#define EVENTUALLY(condition)                                                                                          \
    for (uint64_t limit = clock_now() + TIMEOUT; !(condition); wait_idly(MICROSECONDS(200)))                           \
    assert_true(clock_now() < limit)

static bool sleeps_with_no_deadline(void)
{
    return WORKER->background.wakes_at == NEVER;
}

static rlim_t limit_descriptors(rlim_t count)
{
    struct rlimit limit;

    getrlimit(RLIMIT_NOFILE, &limit);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){count, limit.rlim_max}), 0);
    return limit.rlim_cur;
}

static int start(void **state)
{
    static const struct worker_ops ops = {WORKER_THREAD_OPS, FIXTURE_OPS};
    const char *failed_call;

    fixture_open(&ops);
    CONTROL_SCOPE();
    return worker_thread_start(&fixture.thread, &failed_call);
}

/* The test makes no call that runs a round, so only the thread can answer. */
static void expect_write_is_acknowledged(struct test_qp *qp, uint32_t psn)
{
    unsigned sent = fixture.sent_count;

    fixture_arrive(arrival_for(qp, OPCODE_WRITE_ONLY, psn));
    EVENTUALLY(fixture.sent_count > sent);
    assert_int_equal(fixture.sent[sent].packet.opcode, OPCODE_ACKNOWLEDGE);
    assert_int_equal(fixture.sent[sent].packet.psn, psn);
}

static void a_packet_wakes_it_and_it_goes_back_to_sleep(void **state)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_RC, 2);

    for (uint32_t psn = 0; psn < 3; psn++) {
        EVENTUALLY(sleeps_with_no_deadline());
        expect_write_is_acknowledged(qp, psn);
    }
    test_qp_destroy(qp);
}

static void a_post_wakes_it_for_the_timer(void **state)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_RC, 2);
    unsigned sent = fixture.sent_count;

    EVENTUALLY(sleeps_with_no_deadline());
    test_qp_post_send(qp);
    EVENTUALLY(fixture.sent_count >= sent + 2);
    assert_int_equal(fixture.sent[sent + 1].packet.opcode, OPCODE_SEND_ONLY);
    assert_int_equal(fixture.sent[sent + 1].packet.psn, 0);
    test_qp_destroy(qp);
}

static _Atomic unsigned watch_calls;

static void count_call(struct watch *watch)
{
    eventfd_t value;

    eventfd_read(watch->fd, &value);
    watch_calls++;
}

static void a_slow_verb_delays_the_control_loop_but_no_packet(void **state)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_RC, 2);
    struct watch watch = {eventfd(1, EFD_NONBLOCK), count_call};

    control_lock();
    assert_int_equal(watch_add(&watch), 0);
    for (uint32_t psn = 0; psn < 3; psn++)
        expect_write_is_acknowledged(qp, psn);
    assert_int_equal(watch_calls, 0);
    control_unlock();
    EVENTUALLY(watch_calls == 1);

    CONTROL_SCOPE();
    watch_remove(&watch);
    close(watch.fd);
    test_qp_destroy(qp);
}

static void it_works_when_it_may_poll_no_descriptor(void **state)
{
    struct test_qp *qp = test_qp_connect(IBV_QPT_RC, 2);
    rlim_t original = limit_descriptors(0);

    for (uint32_t psn = 0; psn < 3; psn++)
        expect_write_is_acknowledged(qp, psn);
    limit_descriptors(original);
    test_qp_destroy(qp);
}

static void a_failure_to_start_names_the_call(void **state)
{
    CONTROL_SCOPE();
    static struct worker_thread second = {.eventfd = -1};
    const char *failed_call;
    rlim_t original = limit_descriptors(0);
    int error = worker_thread_start(&second, &failed_call);

    limit_descriptors(original);
    assert_int_equal(error, EMFILE);
    assert_string_equal(failed_call, "eventfd");
}

/* Each empty poll is made to yield or to nap, by a state that says that the poller has long been idle. */
static void a_poller_that_gives_up_its_core_gets_its_completion(void **state)
{
    DEFER_SIGNALS_SCOPE();
    struct test_qp *qp = test_qp_connect(IBV_QPT_RC, 2);
    struct caller yields = {.idle = {.idle_since = 1}}, naps = {.idle = {.idle_since = 1, .naps_until = NEVER}};

    errno = EDOM;
    assert_false(worker_poll(WORKER, 1, &qp->completions, &yields));
    assert_false(worker_poll(WORKER, 1, &qp->completions, &naps));
    assert_true(naps.idle.nap_timed_out);
    assert_int_equal(errno, EDOM);

    test_qp_post_receive(qp);
    fixture_arrive(arrival_for(qp, OPCODE_SEND_ONLY, 0));
    EVENTUALLY(worker_poll(WORKER, 1, &qp->completions, &naps));
    test_qp_destroy(qp);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_packet_wakes_it_and_it_goes_back_to_sleep),
        cmocka_unit_test(a_post_wakes_it_for_the_timer),
        cmocka_unit_test(a_slow_verb_delays_the_control_loop_but_no_packet),
        cmocka_unit_test(it_works_when_it_may_poll_no_descriptor),
        cmocka_unit_test(a_failure_to_start_names_the_call),
        cmocka_unit_test(a_poller_that_gives_up_its_core_gets_its_completion),
    };
    return cmocka_run_group_tests(tests, start, NULL);
}
