/* Starting the engine, its table of QPs, and fork. */
#include "engine/engine.h"

#include "diag/check/check.h"
#include "diag/explain.h"
#include "diag/inquiry.h"
#include "diag/inspect.h"
#include "diag/observe.h"
#include "engine/peer.h"
#include "engine/ready.h"
#include "engine/thread.h"
#include "engine/timers.h"
#include "link/fault/stage.h"
#include "os/clock.h"
#include "os/descriptor.h"
#include "os/guard.h"
#include "os/retry.h"
#include "os/sys.h"
#include "verbs/last_thread.h"
#include "verbs/mr.h"
#include "verbs/multicast.h"

static struct {
    bool running;
    uint8_t slot; /* 0 until the fabric has been joined */
    struct watch interfaces;
    struct table qps;
    uint64_t secret;
    uint16_t serial;
    uint32_t qps_made;
} engine;

static void before_fork(void)
{
    engine_lock();
    link_before_fork();
    checks_before_fork();
}

static void after_fork_in_parent(void)
{
    checks_after_fork();
    link_after_fork(false);
    engine_release();
}

/* The child keeps its objects, but has no thread, slot or link until it next needs them. */
static void after_fork_in_child(void)
{
    checks_after_fork();
    link_after_fork(true);
    memset(&engine, 0, sizeof engine);
    for (unsigned i = 0; i < device_count(); i++)
        device_at(i)->started = false;
    background_after_fork();
    backlog_after_fork();
    timers_after_fork();
    peers_after_fork();
    multicast_after_fork();
    mrs_after_fork();
    contexts_after_fork();
    attention_after_fork();
    engine_lock_after_fork();
}

static void refresh_devices(void)
{
    static struct retry retry = {.again = refresh_devices};

    for (unsigned i = 0; i < device_count(); i++)
        retry_if_short(&retry, device_refresh(device_at(i)));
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

int engine_start(void)
{
    static struct fork_handler fork_handler = {
        .prepare = before_fork, .parent = after_fork_in_parent, .child = after_fork_in_child};

    if (engine.running)
        return 0;
    control_on_fork(&fork_handler);
    int error = stage_start();
    if (error || (error = background_start()))
        return error;
    engine.running = true;
    last_thread_watch();
    retry_prepare();
    inspect_listen();
    /* Without this watch there are no port events, but everything else works. */
    engine.interfaces = (struct watch){netdev_monitor(), interfaces_changed};
    if (engine.interfaces.fd >= 0 && watch_add(&engine.interfaces))
        descriptor_close(engine.interfaces.fd);
    refresh_devices();
    return 0;
}

/* Unlike refresh_devices it leaves no retry, since no thread would run one. */
void engine_refresh_if_stopped(void)
{
    CONTROL_SCOPE();
    for (unsigned i = 0; !engine.running && i < device_count(); i++)
        device_refresh(device_at(i));
}

static void take_passed_on(const struct datagram *datagram)
{
    uint64_t now = clock_now();

    engine_lock();
    link_receive_datagram(datagram, now);
    engine_run(now, 0);
    engine_unlock();
}

int engine_join(void)
{
    int error = engine_start();
    if (error || engine.slot)
        return error;
    int slot = fabric_join(take_passed_on);
    if (slot < 0)
        return -slot;
    engine.slot = (uint8_t)slot;
    engine.secret = sys_random();
    engine_lock();
    inquiry_listen(engine.slot);
    link_start(engine.slot, observe_receiver());
    engine_unlock_and_wake();
    return 0;
}

/* A secret permutation of a counter: hard to guess, yet no number returns until all the others have had their turn. */
static uint32_t next_number(void)
{
    uint8_t halves[2] = {engine.serial >> 8, (uint8_t)engine.serial};

    engine.serial++;
    for (unsigned round = 0; round < 4; round++) {
        uint64_t state = engine.secret ^ (round << 8 | halves[!(round & 1)]);
        halves[round & 1] ^= (uint8_t)random_next(&state);
    }
    return (uint32_t)engine.slot << 16 | (uint32_t)halves[0] << 8 | halves[1];
}

struct verbs_qp *engine_find_qp(uint32_t number)
{
    return TABLE_FIND(&engine.qps, number, struct verbs_qp, number);
}

int engine_add_qp(struct verbs_qp *vqp)
{
    if (!timers_add(vqp))
        return ENOMEM;
    do
        vqp->qp.number = vqp->ibv.qp_num = next_number();
    while (engine_find_qp(vqp->qp.number));
    vqp->route.qp_number = vqp->qp.number;
    vqp->route.qp_ordinal = ++engine.qps_made;
    vqp->room = &vqp->own_room;
    engine_lock();
    table_insert(&engine.qps, &vqp->number, vqp->qp.number);
    engine_release();
    return 0;
}

void engine_remove_qp(struct verbs_qp *vqp)
{
    GUARD_SCOPE();
    engine_lock();
    lock_take(&vqp->lock);
    qp_respond(&vqp->qp, true);
    explain_reset(vqp);
    qp_reset(&vqp->qp);
    peer_disconnect(vqp);
    timers_remove(vqp);
    attention_remove(vqp);
    table_remove(&engine.qps, &vqp->number);
    lock_give(&vqp->lock);
    engine_unlock();
}

void engine_prepare_path(const struct device *device, const struct path *path)
{
    if (link_prepare(path, device->netdev.index))
        background_wake();
}
