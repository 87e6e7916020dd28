#include "verbs/adapter.h"

#include "diag/check/check.h"
#include "diag/explain.h"
#include "engine/background.h"
#include "engine/thread.h"
#include "fabric/control_socket.h"
#include "link/fault/stage.h"
#include "os/clock.h"
#include "os/descriptor.h"
#include "os/guard.h"
#include "os/log.h"
#include "os/retry.h"
#include "os/sys.h"
#include "verbs/hotplug.h"
#include "verbs/inspect.h"
#include "verbs/last_thread.h"
#include "verbs/mr.h"
#include "verbs/observe.h"
#include "verbs/qp.h"

#define FLUSH_TIMEOUT MILLISECONDS(200)
#define DRAIN_TIMEOUT MILLISECONDS(2000)

_Thread_local struct caller this_caller;

static struct worker_thread thread;
static bool running;
static struct watch interfaces;

struct worker *adapter_worker(void)
{
    return &thread.worker;
}

static void before_fork(void)
{
    worker_before_fork(&thread.worker);
    checks_before_fork();
}

static void after_fork_in_parent(void)
{
    checks_after_fork();
    worker_after_fork(&thread.worker, false);
}

/* The child keeps its objects, but has no thread, slot or link until it next needs them. */
static void after_fork_in_child(void)
{
    checks_after_fork();
    worker_after_fork(&thread.worker, true);
    thread.eventfd = -1;
    running = false;
    devices_after_fork();
}

static void refresh_devices(void)
{
    static struct retry retry = {.again = refresh_devices};

    for (unsigned i = 0; i < device_count(); i++)
        retry_if_short(&retry, device_refresh(device_at(i)));
    hotplug_interfaces_changed();
}

static void interfaces_changed(struct watch *watch)
{
    char message;
    while (sys_read(watch->fd, &message, sizeof message) >= 0 || errno == ENOBUFS)
        continue;
    if (errno != EAGAIN)
        watch_remove(watch);
    refresh_devices();
}

static int start_thread(void)
{
    static struct log_limit limit;
    const char *failed_call, *cure = "";

    int error = worker_thread_start(&thread, &failed_call);
    if (error == EPERM || error == ENOSYS)
        cure = "; the sandbox's seccomp profile must allow it";
    else if (error == EAGAIN)
        cure = "; raise ulimit -u, or the container's limit on processes or memory";
    else if (error == EMFILE)
        cure = "; raise ulimit -n";
    if (error && log_limit_allows(&limit))
        log_print(LOG_ERROR, "cannot start the device: %s: %s%s", failed_call, strerror(error), cure);
    return error;
}

static void make_worker(void)
{
    static const struct worker_ops ops = {WORKER_THREAD_OPS, .receive_supply = verbs_qp_receive_supply,
                                          .report = verbs_qp_report};
    static struct fork_handler fork_handler = {
        .prepare = before_fork, .parent = after_fork_in_parent, .child = after_fork_in_child};

    worker_init(&thread.worker, &ops);
    thread.eventfd = -1;
    control_on_fork(&fork_handler);
}

static struct diag_qp *find_diag_qp(uint32_t number)
{
    struct verbs_qp *vqp = verbs_qp_find(number);
    return vqp ? &vqp->diag : NULL;
}

int adapter_start(void)
{
    if (running)
        return 0;
    if (!thread.worker.ops)
        make_worker();
    int error = stage_start(&thread.worker.links);
    if (error || (error = start_thread()))
        return error;
    running = true;
    last_thread_watch();
    retry_prepare();
    explain_start(find_diag_qp);
    inspect_start(&thread.worker, &device_inspect_ops);
    control_socket_open(0);
    /* Without this watch there are no port events, but everything else works. */
    interfaces = (struct watch){netdev_monitor(), interfaces_changed};
    if (interfaces.fd >= 0 && watch_add(&interfaces))
        descriptor_close(interfaces.fd);
    refresh_devices();
    return 0;
}

/* Unlike refresh_devices it leaves no retry, since no thread would run one. */
void adapter_refresh_if_stopped(void)
{
    CONTROL_SCOPE();
    for (unsigned i = 0; !running && i < device_count(); i++)
        device_refresh(device_at(i));
}

static void take_passed_on(const struct datagram *datagram)
{
    struct worker *worker = &thread.worker;
    uint64_t now = clock_now();

    worker_lock(worker);
    link_receive_datagram(&worker->links, datagram, now);
    background_take_over(worker, worker_run(worker, now, 0));
    worker_unlock(worker);
}

static void serve_link(enum control_request request, int connection, const void *body, size_t size, int passed)
{
    worker_lock(&thread.worker);
    link_serve(&thread.worker.links, request, connection, body, size, passed);
    /* A new ring wakes nobody until the background thread has next gone to sleep, and this may be another thread. */
    worker_unlock_and_wake(&thread.worker);
}

static void serve_ring_offer(int connection, const void *body, size_t size, int passed)
{
    serve_link(CONTROL_OFFER_RING, connection, body, size, passed);
}

static void serve_probe(int connection, const void *body, size_t size, int passed)
{
    serve_link(CONTROL_PROBE, connection, body, size, passed);
}

int adapter_join(void)
{
    struct worker *worker = &thread.worker;

    int error = adapter_start();
    if (error || worker->config.slot)
        return error;
    int slot = fabric_join(take_passed_on);
    if (slot < 0)
        return -slot;
    struct worker_config config = {.slot = (uint8_t)slot,
                                   .format = settings()->link,
                                   .extensions = settings()->extensions,
                                   .predicts = !observe_is_on(),
                                   .number_secret = sys_random(),
                                   .tid_secret = sys_random()};
    worker_lock(worker);
    error = links_open(&worker->links, config.slot, serve_ring_offer, serve_probe);
    if (!error) {
        worker_configure(worker, &config);
        observe_worker(worker);
    }
    worker_unlock_and_wake(worker);
    if (!error)
        control_socket_open(config.slot);
    return error;
}

void adapter_before_transition(struct engine_qp *eqp, enum ibv_qp_state to)
{
    if (!engine_qp_must_drain(eqp, to))
        return;
    fabric_take_datagrams();
    control_socket_serve(CONTROL_OFFER_RING);
    engine_qp_drain(eqp);
}

void device_flush(void)
{
    GUARD_SCOPE();
    struct timespec limit = clock_real_time_after(FLUSH_TIMEOUT);
    worker_flush(&thread.worker, &limit);
}

void device_drain(void)
{
    struct timespec limit = clock_real_time_after(DRAIN_TIMEOUT);
    stage_drain(&thread.worker.links, &limit);
}
