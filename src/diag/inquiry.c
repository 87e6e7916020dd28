#include "diag/inquiry.h"

#include <sched.h>
#include <stdio.h>

#include "fabric/local.h"
#include "fabric/reception.h"
#include "os/descriptor.h"
#include "os/settings.h"
#include "os/wait.h"
#include "verbs/adapter.h"
#include "verbs/qp.h"

#define SOCKET_NAME_FORMAT "slot.%u/why"
#define ANSWER_PATIENCE MILLISECONDS(300)
/* A process that is stopped must not hold us up once for each of its QPs. */
#define SILENCE_MEMORY MILLISECONDS(3000)

static struct reception reception;
static uint64_t silent_until[UINT8_MAX + 1]; /* by slot; the worker's lock covers it */

static void gather(const struct verbs_qp *vqp, struct qp_facts *facts)
{
    const struct qp *qp = &vqp->engine.qp;

    *facts = (struct qp_facts){.status = PEER_FOUND, .format = settings()->link};
    facts->state = (uint8_t)qp->state;
    facts->service = qp->service;
    facts->port_down = vqp->device->port.down;
    facts->started = qp->responder.started;
    facts->dest_qp = qp->attr.dest_qp_num;
    facts->expected_psn = qp->responder.expected_psn;
    facts->address = qp->path.source;
    facts->peer_address = qp->path.destination;
    if (vqp->trouble.failure)
        snprintf(facts->failure, sizeof facts->failure, "%s", vqp->trouble.failure);
}

/* The QP on whose behalf a thread is asking, and whose lock it holds. The peer may be asking about it meanwhile. */
static struct {
    struct lock lock;
    uint32_t number; /* 0 if there is none */
    struct qp_facts facts;
} asker;

static void set_asker(const struct verbs_qp *vqp)
{
    lock_take(&asker.lock);
    asker.number = vqp ? vqp->engine.qp.number : 0;
    if (vqp)
        gather(vqp, &asker.facts);
    lock_give(&asker.lock);
}

static bool try_to_gather(struct verbs_qp *vqp, struct qp_facts *facts)
{
    if (lock_try(&vqp->engine.lock)) {
        gather(vqp, facts);
        lock_give(&vqp->engine.lock);
        return true;
    }
    lock_take(&asker.lock);
    bool is_asker = asker.number == vqp->engine.qp.number;
    if (is_asker)
        *facts = asker.facts;
    lock_give(&asker.lock);
    return is_asker;
}

/* Needs the control lock or the engine's. An asker takes a second QP's lock here, out of order, so it only tries. */
static void look_up(uint32_t number, struct qp_facts *facts)
{
    struct verbs_qp *vqp = verbs_qp_find(number);
    uint64_t limit = clock_now() + ANSWER_PATIENCE;

    *facts = (struct qp_facts){.status = vqp ? PEER_UNKNOWN : PEER_NO_QP, .format = settings()->link};
    while (vqp && !try_to_gather(vqp, facts) && clock_now() < limit)
        sched_yield();
}

static void answer(int fd)
{
    struct qp_facts facts;
    uint32_t number;

    wait_for(fd, POLLIN, clock_now() + ANSWER_PATIENCE);
    if (local_receive(fd, &number, sizeof number, NULL) == sizeof number) {
        look_up(number, &facts);
        local_send(fd, &facts, sizeof facts, -1);
    }
    descriptor_close(fd);
}

/* Two processes often fail together, so each answers the other while it waits. */
static bool await_answer(int fd)
{
    struct pollfd fds[] = {{fd, POLLIN, 0}, {reception.watch.fd, POLLIN, 0}};
    uint64_t limit = clock_now() + ANSWER_PATIENCE;

    while (wait_until(limit, fds, ARRAY_SIZE(fds))) {
        if (fds[0].revents)
            return true;
        if (clock_now() >= limit)
            break; /* callers may never stop coming */
        int caller = local_accept(reception.watch.fd, NULL);
        if (caller >= 0)
            answer(caller);
        else if (errno != EAGAIN && errno != EACCES)
            fds[1].fd = -1; /* without a descriptor to spare, it would stay readable */
    }
    return false;
}

void inquiry_listen(uint8_t slot)
{
    char name[32];

    snprintf(name, sizeof name, SOCKET_NAME_FORMAT, slot);
    reception_open(&reception, name, answer);
}

static int connect_to_slot(uint8_t slot)
{
    char name[32];

    snprintf(name, sizeof name, SOCKET_NAME_FORMAT, slot);
    return local_connect(settings()->port, name, NULL);
}

bool inquiry_slot_is_free(uint8_t slot)
{
    int saved_errno = errno;
    int fd = connect_to_slot(slot);
    bool is_free = fd < 0 && errno == ECONNREFUSED;

    descriptor_close(fd);
    errno = saved_errno;
    return is_free;
}

static void ask_process(uint32_t number, struct qp_facts *facts)
{
    uint64_t *silence = &silent_until[qpn_slot(number)];
    int fd = connect_to_slot(qpn_slot(number));

    if (fd < 0) {
        facts->status = errno == ECONNREFUSED ? PEER_NO_PROCESS : PEER_UNKNOWN;
        return;
    }
    if (clock_now() < *silence) {
        facts->status = PEER_SILENT;
    } else if (local_send(fd, &number, sizeof number, -1) == 0 && !await_answer(fd)) {
        facts->status = PEER_SILENT;
        *silence = clock_now() + SILENCE_MEMORY;
    } else if (local_receive(fd, facts, sizeof *facts, NULL) != sizeof *facts) {
        facts->status = PEER_UNKNOWN;
    }
    facts->failure[sizeof facts->failure - 1] = '\0';
    descriptor_close(fd);
}

void inquiry_ask(struct verbs_qp *vqp, struct qp_facts *facts)
{
    const struct qp *qp = &vqp->engine.qp;
    int saved_errno = errno;

    *facts = (struct qp_facts){.status = PEER_UNKNOWN};
    if (!link_is_local(&vqp->engine.route) && !gid_equal(&qp->path.source, &qp->path.destination))
        return;
    set_asker(vqp);
    if (qpn_slot(qp->attr.dest_qp_num) == qpn_slot(qp->number))
        look_up(qp->attr.dest_qp_num, facts);
    else
        ask_process(qp->attr.dest_qp_num, facts);
    set_asker(NULL);
    errno = saved_errno;
}
