/* The control plane's plumbing: descriptors, local sockets, watches, waits and fork. */
#include <errno.h>
#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/timerfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#include "fabric/local.h"
#include "os/control.h"
#include "os/descriptor.h"
#include "os/wait.h"

static bool is_open(int fd)
{
    return fcntl(fd, F_GETFD) >= 0;
}

static void adoption_moves_a_descriptor_up(void **state)
{
    int low = eventfd(0, 0), fd = descriptor_adopt(low);
    assert_true(fd > low && !is_open(low));
    assert_int_equal(fcntl(fd, F_GETFD), FD_CLOEXEC);
    assert_true(descriptor_is_ours(fd) && !descriptor_is_ours(low) && !descriptor_is_ours(-1));
    assert_int_equal(descriptor_next(0), fd);
    assert_int_equal(descriptor_next(fd + 1), -1);
    descriptor_close(fd);
    assert_false(descriptor_is_ours(fd) || is_open(fd));
}

static void adoption_uses_low_numbers_before_it_fails(void **state)
{
    struct rlimit original;
    getrlimit(RLIMIT_NOFILE, &original);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, original.rlim_max});
    int count = 0;
    while (descriptor_adopt(eventfd(0, 0)) >= 0)
        count++;
    assert_int_equal(errno, EMFILE);
    descriptor_close_all();
    setrlimit(RLIMIT_NOFILE, &original);
    assert_in_range(count, 48, 61);
}

static void local_sockets_carry_messages_and_descriptors(void **state)
{
    char name[32], message[8];
    snprintf(name, sizeof name, "test.%d", getpid());
    assert_true(local_connect(1, name, NULL) < 0 && errno == ECONNREFUSED);
    int listener = local_listen(1, name);
    assert_true(local_listen(1, name) < 0 && errno == EADDRINUSE);
    assert_true(local_accept(listener, NULL) < 0 && errno == EAGAIN);

    struct ucred peer;
    int client = local_connect(1, name, NULL), server = local_accept(listener, &peer), passed;
    assert_int_equal(peer.pid, getpid());
    int counter = descriptor_adopt(eventfd(42, 0));
    assert_int_equal(local_send(client, "one", 3, counter), 0);
    assert_int_equal(local_send(client, "three", 5, -1), 0);
    descriptor_close(client);

    eventfd_t value;
    assert_int_equal(local_receive(server, message, sizeof message, &passed), 3);
    assert_true(descriptor_is_ours(passed) && eventfd_read(passed, &value) == 0 && value == 42);
    assert_int_equal(local_receive(server, message, sizeof message, &passed), 5);
    assert_int_equal(passed, -1);
    assert_int_equal(local_receive(server, message, sizeof message, NULL), 0);
    assert_int_equal(local_send(server, "late", 4, -1), EPIPE);
    descriptor_close_all();
}

static struct watch watches[2];
static int calls;

static void remove_both(struct watch *watch)
{
    calls++;
    watch_remove(&watches[0]);
    watch_remove(&watches[1]);
}

static void a_removed_watch_is_not_called(void **state)
{
    CONTROL_SCOPE();
    for (int i = 0; i < 2; i++) {
        watches[i] = (struct watch){descriptor_adopt(eventfd(1, 0)), remove_both};
        assert_int_equal(watch_add(&watches[i]), 0);
    }
    watch_dispatch();
    assert_int_equal(calls, 1);
}

static void count_call(void)
{
    calls++;
}

static void a_forked_child_starts_afresh(void **state)
{
    static struct fork_handler handler = {.child = count_call};
    int fd = descriptor_adopt(eventfd(0, 0)), status;
    control_lock();
    control_on_fork(&handler);
    control_on_fork(&handler);
    control_unlock();

    calls = 0;
    pid_t child = fork();
    CONTROL_SCOPE();
    if (child == 0)
        _exit(!(calls == 1 && !is_open(fd) && descriptor_next(0) < 0 && is_open(watch_descriptor())));
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(status == 0 && calls == 0 && is_open(fd));
}

static void a_wait_that_begins_late_still_looks(void **state)
{
    int fd = eventfd(0, 0);
    uint64_t past = clock_now() - 1;

    assert_false(wait_for(fd, POLLIN, past));
    eventfd_write(fd, 1);
    assert_true(wait_for(fd, POLLIN, past));
    close(fd);
}

/* Some of these deadlines fall between two readings of the clock. */
static void a_wait_that_begins_at_its_deadline_ends(void **state)
{
    int give_up = timerfd_create(CLOCK_MONOTONIC, 0);

    assert_int_equal(timerfd_settime(give_up, 0, &(struct itimerspec){.it_value.tv_sec = 30}, NULL), 0);
    for (uint64_t nanoseconds = 0; nanoseconds < 500; nanoseconds++)
        assert_false(wait_for(give_up, POLLIN, clock_now() + nanoseconds));
    close(give_up);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(adoption_moves_a_descriptor_up),
        cmocka_unit_test(adoption_uses_low_numbers_before_it_fails),
        cmocka_unit_test(local_sockets_carry_messages_and_descriptors),
        cmocka_unit_test(a_removed_watch_is_not_called),
        cmocka_unit_test(a_forked_child_starts_afresh),
        cmocka_unit_test(a_wait_that_begins_late_still_looks),
        cmocka_unit_test(a_wait_that_begins_at_its_deadline_ends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
