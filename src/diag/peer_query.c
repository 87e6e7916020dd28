#include "diag/peer_query.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "fabric/broker_message.h"
#include "fabric/control_socket.h"
#include "fabric/local.h"
#include "os/clock.h"
#include "os/control.h"
#include "os/descriptor.h"
#include "os/settings.h"
#include "os/wait.h"

/* Where a process that is older than the control socket takes queries, which are a bare QP number. */
#define LEGACY_NAME_FORMAT "slot.%u/why"

#define MIN_INTERVAL MILLISECONDS(100)
#define ANSWER_TIMEOUT MILLISECONDS(250)
#define WAIT_TIMEOUT MILLISECONDS(1000)
#define RECENT MILLISECONDS(1000)

/* Each takes one of the program's descriptors, and thousands of QPs may fall silent together. */
enum { MAX_OPEN = 32 };

struct peer_query {
    struct list_node node; /* linked while it is open */
    int fd;
    uint64_t sent_at;
    struct qp_facts answer;
    uint64_t answer_asked_at;
};

static struct diag_qp *(*find_qp)(uint32_t number);

/* The worker's lock covers these. */
static struct list open_queries;
static unsigned open_count;

static void describe(const struct diag_qp *dqp, struct qp_facts *facts)
{
    const struct qp *qp = &dqp->engine->qp;

    lock_take(&dqp->engine->lock);
    facts->status = PEER_FOUND;
    facts->state = (uint8_t)qp->state;
    facts->service = qp->service;
    facts->port_down = port_is_down(dqp->engine->port);
    facts->started = qp->responder.started;
    facts->tells_read_depth = true;
    facts->max_dest_rd_atomic = qp->attr.max_dest_rd_atomic;
    facts->dest_qp = qp->attr.dest_qp_num;
    facts->expected_psn = qp->responder.expected_psn;
    facts->address = qp->path.source;
    facts->peer_address = qp->path.destination;
    if (dqp->explain.failure)
        snprintf(facts->failure, sizeof facts->failure, "%s", dqp->explain.failure);
    lock_give(&dqp->engine->lock);
}

static void answer(int connection, const void *body, size_t size, int passed)
{
    if (size == sizeof(uint32_t)) {
        const struct diag_qp *dqp = find_qp(*(const uint32_t *)body);
        struct qp_facts facts;
        memset(&facts, 0, sizeof facts);
        facts.status = PEER_NO_QP;
        facts.format = settings()->link;
        if (dqp)
            describe(dqp, &facts);
        local_send(connection, &facts, sizeof facts, -1);
    }
    descriptor_close(passed);
    descriptor_close(connection);
}

static void forget_queries(void)
{
    open_queries = (struct list){0};
    open_count = 0;
}

void peer_queries_start(struct diag_qp *(*find)(uint32_t number))
{
    static struct fork_handler on_fork = {.child = forget_queries};

    control_on_fork(&on_fork);
    find_qp = find;
    control_socket_handle(CONTROL_QUERY_QP, answer);
}

static int connect_to_slot(uint8_t slot, bool *is_legacy)
{
    char name[CLAIM_NAME_SIZE];

    int fd = control_socket_connect(slot, CONTROL_QUERY_QP);
    *is_legacy = fd < 0 && errno == ECONNREFUSED;
    if (!*is_legacy)
        return fd;
    snprintf(name, sizeof name, LEGACY_NAME_FORMAT, slot);
    return local_connect(settings()->port, name, NULL);
}

/* The slot's claim decides, but is tried last: nobody accepts there, so each connection stays in its backlog. */
bool slot_is_free(uint8_t slot)
{
    char claim[CLAIM_NAME_SIZE];
    bool is_legacy;

    int fd = connect_to_slot(slot, &is_legacy);
    if (fd < 0 && errno == ECONNREFUSED) {
        snprintf(claim, sizeof claim, SLOT_NAME_FORMAT, slot);
        fd = local_connect(settings()->port, claim, NULL);
    }
    descriptor_close(fd);
    return fd < 0 && errno == ECONNREFUSED;
}

void peer_query_wait(uint32_t number, struct qp_facts *facts)
{
    /* A process that is stopped holds up one of its peers' QPs, not each of them. */
    static _Atomic uint64_t silent_until[UINT8_MAX + 1];
    uint8_t slot = qpn_slot(number);
    int saved_errno = errno;
    int fd = clock_now() < silent_until[slot] ? -1 : control_socket_connect(slot, CONTROL_QUERY_QP);

    bool is_sent = fd >= 0 && !control_socket_send(fd, CONTROL_QUERY_QP, &number, sizeof number, -1);
    if (is_sent && !wait_for(fd, POLLIN, clock_now() + WAIT_TIMEOUT))
        silent_until[slot] = clock_now() + 10 * WAIT_TIMEOUT;
    if (!is_sent || local_receive(fd, facts, sizeof *facts, NULL) != sizeof *facts)
        *facts = (struct qp_facts){.status = PEER_UNKNOWN};
    descriptor_close(fd);
    errno = saved_errno;
}

static void close_query(struct peer_query *query)
{
    descriptor_close(query->fd);
    list_remove(&open_queries, &query->node);
    open_count--;
}

static void take_answer(struct peer_query *query, uint64_t now)
{
    struct qp_facts facts;

    ssize_t size = local_receive(query->fd, &facts, sizeof facts, NULL);
    bool is_silent = size < 0 && errno == EAGAIN;
    if (is_silent && now < query->sent_at + ANSWER_TIMEOUT)
        return;
    close_query(query);
    if (is_silent)
        facts = (struct qp_facts){.status = PEER_SILENT};
    else if (size != sizeof facts)
        return;
    facts.failure[sizeof facts.failure - 1] = '\0';
    query->answer = facts;
    query->answer_asked_at = query->sent_at;
}

/* One call finds those that have an answer. It fails if the limit of descriptors is low, and then all are tried. */
static void take_answers(uint64_t now)
{
    struct pollfd fds[MAX_OPEN];
    unsigned count = 0;

    LIST_EACH (struct peer_query, query, &open_queries, node)
        fds[count++] = (struct pollfd){.fd = query->fd, .events = POLLIN};
    bool tries_all = count && sys_ppoll(fds, count, &(struct timespec){0}) < 0;

    count = 0;
    LIST_EACH (struct peer_query, query, &open_queries, node) {
        if (tries_all || fds[count].revents || now >= query->sent_at + ANSWER_TIMEOUT)
            take_answer(query, now);
        count++;
    }
}

static void open_query(struct peer_query *query, uint32_t number)
{
    bool is_legacy;

    query->fd = connect_to_slot(qpn_slot(number), &is_legacy);
    if (query->fd < 0)
        return;
    int error = is_legacy ? local_send(query->fd, &number, sizeof number, -1)
                          : control_socket_send(query->fd, CONTROL_QUERY_QP, &number, sizeof number, -1);
    if (error) {
        descriptor_close(query->fd);
        return;
    }
    list_append(&open_queries, &query->node);
    open_count++;
}

void peer_query_send(struct diag_qp *dqp, bool again)
{
    struct peer_query *query = dqp->explain.peer_query;
    uint64_t now = clock_now();

    assert(worker_is_locked(dqp->engine->worker));
    bool has_asked = query && query->sent_at >= dqp->engine->qp.requester.heard_at;
    if (!peer_is_local(dqp) || (has_asked && (!again || now < query->sent_at + MIN_INTERVAL)))
        return;
    if (!query)
        query = dqp->explain.peer_query = calloc(1, sizeof *query);
    take_answers(now);
    if (!query || query->node.linked || open_count == MAX_OPEN)
        return;
    query->sent_at = now;
    open_query(query, dqp->engine->qp.attr.dest_qp_num);
}

bool peer_query_poll(struct diag_qp *dqp)
{
    const struct peer_query *query = dqp->explain.peer_query;

    if (!query || !query->node.linked)
        return false;
    uint64_t now = clock_now();
    assert(worker_is_locked(dqp->engine->worker));
    take_answers(now);
    return query->node.linked && now >= query->answer_asked_at + RECENT;
}

void peer_query_result(struct diag_qp *dqp, struct qp_facts *facts)
{
    const struct qp *qp = &dqp->engine->qp;
    const struct peer_query *query = dqp->explain.peer_query;

    peer_query_poll(dqp);
    if (peer_is_local(dqp) && slot_is_free(qpn_slot(qp->attr.dest_qp_num)))
        *facts = (struct qp_facts){.status = PEER_NO_PROCESS};
    else if (query && query->answer_asked_at >= qp->requester.heard_at)
        *facts = query->answer;
    else
        *facts = (struct qp_facts){.status = PEER_UNKNOWN};
}

void peer_query_free(struct diag_qp *dqp)
{
    struct peer_query *query = dqp->explain.peer_query;

    assert(worker_is_locked(dqp->engine->worker));
    if (query && query->node.linked)
        close_query(query);
    free(query);
    dqp->explain.peer_query = NULL;
}
