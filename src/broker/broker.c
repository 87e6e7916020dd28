#include "broker/broker.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "broker/client.h"
#include "broker/group.h"
#include "broker/orphans.h"
#include "broker/reservation.h"
#include "broker/slots.h"
#include "fabric/local.h"
#include "os/descriptor.h"
#include "os/log.h"
#include "os/wait.h"

#define LINGER MILLISECONDS(2000)

static void reset_signals_and_scheduling(void)
{
    sigset_t none;
    for (int number = 1; number < NSIG; number++)
        signal(number, SIG_DFL);
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);

    cpu_set_t processors;
    memset(&processors, 0xff, sizeof processors);
    sched_setaffinity(0, sizeof processors, &processors);
    sched_setscheduler(0, SCHED_OTHER, &(struct sched_param){0});
}

/* Returns the listener that came as standard input. */
static int reset_inherited_state(void)
{
    closefrom(STDIN_FILENO + 1);
    int listener = descriptor_adopt(STDIN_FILENO);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        open("/dev/null", O_RDWR);
    reset_signals_and_scheduling();
    prctl(PR_SET_NAME, "uroce-broker");
    /* Listening again makes this process the one that SO_PEERCRED names. */
    return chdir("/") == 0 && listen(listener, SOMAXCONN) == 0 ? listener : -1;
}

static int get_listener(void)
{
    if (local_has_name(STDIN_FILENO, settings()->port, BROKER_NAME))
        return reset_inherited_state();
    return local_listen(settings()->port, BROKER_NAME);
}

static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0)
        return;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

static void serve(void)
{
    uint64_t leave_at = NEVER;

    for (;;) {
        uint64_t now = clock_now();
        uint64_t deadline = slots_tick(now);
        uint64_t next_orphan = orphans_tick(now), next_accept = clients_tick(now);
        deadline = MIN(deadline, MIN(next_orphan, next_accept));
        /* A process that has yet to rejoin may hold sockets that could not be opened again. */
        if (!slots_any_not_rejoined() && next_orphan == NEVER) {
            uint64_t next_group = groups_close_unused(now, LINGER);
            deadline = MIN(deadline, next_group);
        }

        bool another_fabric_waits = clients_take_refusal();
        bool idle = !clients_any() && !slots_any_not_rejoined();
        if (idle && another_fabric_waits)
            return;
        /* A program that never used the device leaves nothing behind. */
        uint64_t linger = reservations_are_over() && !slots_ever_used() ? 0 : LINGER;
        leave_at = idle && !reservations_any() ? MIN(leave_at, now + linger) : NEVER;
        if (now >= leave_at) {
            if (!reservation_renew())
                return;
            leave_at = NEVER;
            continue;
        }
        wait_for(watch_descriptor(), POLLIN, MIN(deadline, leave_at));
        watch_dispatch();
    }
}

int broker_main(void)
{
    CONTROL_SCOPE();
    raise_descriptor_limit();
    int listener = get_listener();
    int error = listener < 0 ? errno : clients_listen(listener);
    if (error) {
        log_print(LOG_ERROR, "cannot be the broker of port %u: %s", settings()->port, strerror(error));
        return 1;
    }
    slots_begin_recovery(clock_now());
    serve();
    /* The next broker must find the port free, so the name goes last. */
    groups_close_unused(clock_now(), 0);
    return 0;
}
