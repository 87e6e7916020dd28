/*
 * More READs and atomics in flight than the responder has room for. We answer each at once, so it seldom shows here.
 * The requester therefore counts all that it does not know to be complete, and asks a peer on this host for its limit.
 * A responder on another host can only count the requests that reach it together.
 */
#include "diag/check/internal.h"
#include "diag/peer_query.h"

static bool is_exceeded(const struct read_depth *depth)
{
    return depth->peer == PEER_DEPTH_KNOWN && depth->most > depth->peer_limit;
}

static void compare_with_peer(const struct checks *checks)
{
    const struct read_depth *depth = &checks->depth;
    const struct qp *qp = &checks->dqp->engine->qp;
    struct finding finding = {.kind = FINDING_READ_DEPTH,
                              .places = {{"posted", &depth->most_site}, {"max_rd_atomic set", &depth->own_site}}};
    struct text text = {0};

    if (!is_exceeded(depth) || !finding_is_new(&finding))
        return;
    text_add(&text,
             "QP 0x%x: %u READs and atomics may be in flight, but the max_dest_rd_atomic of the peer's QP 0x%x is %u. "
             "An adapter may refuse them: give max_rd_atomic, which is %u, no more than that.",
             qp->number, depth->most, qp->attr.dest_qp_num, depth->peer_limit, qp->attr.max_rd_atomic);
    finding_report(&finding, &text);
}

bool check_read_depth(struct checks *checks, uint32_t open, const struct site *site)
{
    struct read_depth *depth = &checks->depth;
    uint32_t in_flight = MIN(open, checks->dqp->engine->qp.attr.max_rd_atomic);

    if (in_flight < 2)
        return false;
    /* The first excess is enough. */
    if (in_flight > depth->most && !is_exceeded(depth)) {
        depth->most = in_flight;
        depth->most_site = *site;
        compare_with_peer(checks);
    }
    return depth->peer == PEER_DEPTH_UNKNOWN && check_looks_for(FINDING_READ_DEPTH) && peer_is_local(checks->dqp);
}

void check_ask_peer(struct checks *checks)
{
    struct read_depth *depth = &checks->depth;
    struct engine_qp *eqp = checks->dqp->engine;
    struct qp_facts facts;

    lock_take(&eqp->lock);
    uint32_t number = eqp->qp.attr.dest_qp_num;
    lock_give(&eqp->lock);
    peer_query_wait(number, &facts);
    if (facts.status == PEER_FOUND && facts.state < IBV_QPS_RTR)
        return;

    lock_take(&eqp->lock);
    bool is_told = facts.status == PEER_FOUND && facts.dest_qp == eqp->qp.number && facts.tells_read_depth;
    depth->peer = is_told ? PEER_DEPTH_KNOWN : PEER_DEPTH_UNTOLD;
    depth->peer_limit = facts.max_dest_rd_atomic;
    compare_with_peer(checks);
    lock_give(&eqp->lock);
}

/* A round reads a socket once, so requests with one time had all left before the first was answered. */
void check_arriving_depth(struct checks *checks, const struct packet *request, uint64_t now)
{
    struct read_depth *depth = &checks->depth;
    const struct qp *qp = &checks->dqp->engine->qp;
    bool is_read = opcode_table[request->opcode].operation == OPERATION_READ;

    if (!(is_read || opcode_has(request->opcode, HAS_ATOMIC_ETH)) || peer_is_local(checks->dqp))
        return;
    if (now != depth->arrived_at)
        depth->arrived = 0;
    /* A uroce peer splits a large READ at whole packets, and that is not its program's doing. */
    if (!depth->arrived || !is_read || request->address != depth->continuation)
        depth->arrived++;
    depth->arrived_at = now;
    depth->continuation = is_read && request->dma_length % qp->mtu == 0 ? request->address + request->dma_length : 0;
    if (depth->arrived <= MAX(qp->attr.max_dest_rd_atomic, 1U))
        return;

    struct finding finding = {.kind = FINDING_READ_DEPTH, .places = {{"max_dest_rd_atomic set", &depth->dest_site}}};
    struct text text = {0};
    if (!finding_is_new(&finding))
        return;
    text_add(&text, "QP 0x%x: ", qp->number);
    text_add_qp(&text, qp->attr.dest_qp_num, &qp->path.destination);
    text_add(&text,
             " has %u READs and atomics in flight, but max_dest_rd_atomic is %u. An adapter may refuse them: give it "
             "at least the peer's max_rd_atomic.",
             depth->arrived, qp->attr.max_dest_rd_atomic);
    finding_report(&finding, &text);
}
