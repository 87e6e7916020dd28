/* The control socket, called by its own process. The test stands in for the background thread. */
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include <cmocka.h>

#include "fabric/control_socket.h"
#include "fabric/local.h"
#include "os/control.h"
#include "os/descriptor.h"
#include "os/retry.h"
#include "os/wait.h"

enum { SLOT = 7, MANY = 100 };

static unsigned notices, passed_descriptors;

static void echo(int connection, const void *body, size_t size, int passed)
{
    passed_descriptors += passed >= 0;
    local_send(connection, body, size, -1);
    descriptor_close(passed);
    descriptor_close(connection);
}

static void count_notice(const void *body, size_t size)
{
    notices += size == 2 && memcmp(body, "hi", 2) == 0;
}

static void serve(void)
{
    while (wait_for(watch_descriptor(), POLLIN, 0))
        watch_dispatch();
}

static int call(enum control_request request, int passed)
{
    int fd = control_socket_connect(SLOT, request);

    assert_true(fd >= 0);
    assert_int_equal(control_socket_send(fd, request, "hi", 2, passed), 0);
    return fd;
}

static void expect_echo(int fd)
{
    char reply[8];

    assert_int_equal(local_receive(fd, reply, sizeof reply, NULL), 2);
    assert_memory_equal(reply, "hi", 2);
    descriptor_close(fd);
}

static void expect_refusal(enum control_request request)
{
    assert_int_equal(control_socket_connect(SLOT, request), -1);
    assert_int_equal(errno, ECONNREFUSED);
}

static void the_name_says_whether_a_slot_and_rings_are_served(void **state)
{
    control_socket_open(0);
    expect_refusal(CONTROL_QUERY_QP);
    control_socket_open(SLOT);
    expect_refusal(CONTROL_OFFER_RING);

    int before_renaming = call(CONTROL_QUERY_QP, -1);
    control_socket_handle(CONTROL_OFFER_RING, echo);
    control_socket_open(SLOT);
    int file = descriptor_adopt(eventfd(0, 0)), offer = call(CONTROL_OFFER_RING, file);
    descriptor_close(file);
    serve();
    expect_echo(before_renaming);
    expect_echo(offer);
    assert_int_equal(passed_descriptors, 1);
}

static void an_unknown_request_is_hung_up_on(void **state)
{
    int unhandled = call(CONTROL_PROBE, -1), unknown = call(CONTROL_REQUESTS, -1);

    serve();
    assert_true(local_is_hung_up(unhandled) && local_is_hung_up(unknown));
    descriptor_close(unhandled);
    descriptor_close(unknown);
}

static void silent_callers_make_way_and_others_do_not(void **state)
{
    int silent[MANY], asking[MANY];

    for (int i = 0; i < MANY; i++) {
        silent[i] = control_socket_connect(SLOT, CONTROL_QUERY_QP);
        asking[i] = call(CONTROL_QUERY_QP, -1);
    }
    control_socket_read_notices();
    serve();
    assert_true(local_is_hung_up(silent[0]));
    for (int i = 0; i < MANY; i++) {
        expect_echo(asking[i]);
        descriptor_close(silent[i]);
    }
    serve();
}

static void notices_are_read_without_the_event_loop(void **state)
{
    int accepted_early = control_socket_connect(SLOT, CONTROL_NOTICE);

    serve();
    assert_int_equal(control_socket_send(accepted_early, CONTROL_NOTICE, "hi", 2, -1), 0);
    descriptor_close(accepted_early);
    for (int i = 0; i < MANY; i++)
        descriptor_close(call(CONTROL_NOTICE, -1));
    control_socket_read_notices();
    assert_int_equal(notices, MANY + 1);
    serve();
    assert_int_equal(notices, MANY + 1);
}

static void a_shortage_turns_callers_away_until_it_ends(void **state)
{
    struct rlimit original;
    int offer = call(CONTROL_OFFER_RING, -1);

    getrlimit(RLIMIT_NOFILE, &original);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, original.rlim_max});
    watch_dispatch();
    setrlimit(RLIMIT_NOFILE, &original);
    assert_true(local_is_hung_up(offer));
    descriptor_close(offer);
    expect_refusal(CONTROL_PROBE);

    assert_true(wait_for(watch_descriptor(), POLLIN, clock_now() + MILLISECONDS(30000)));
    serve();
    offer = call(CONTROL_OFFER_RING, -1);
    serve();
    expect_echo(offer);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_name_says_whether_a_slot_and_rings_are_served),
        cmocka_unit_test(an_unknown_request_is_hung_up_on),
        cmocka_unit_test(silent_callers_make_way_and_others_do_not),
        cmocka_unit_test(notices_are_read_without_the_event_loop),
        cmocka_unit_test(a_shortage_turns_callers_away_until_it_ends),
    };
    char port[8];

    /* The port is only a part of the name, which must differ from that of another run or a real fabric. */
    snprintf(port, sizeof port, "%d", 10000 + getpid() % 50000);
    setenv("UROCE_PORT", port, true);
    CONTROL_SCOPE();
    retry_prepare();
    control_socket_handle(CONTROL_QUERY_QP, echo);
    control_socket_handle_notices(count_notice);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
