/* Where a QP's modifications and its peer's requests meet the checks. */
#include "diag/check/internal.h"

static void check_path_mtu(const struct qp *qp, uint32_t port_mtu, const struct site *site)
{
    struct finding finding = {.kind = FINDING_PATH_MTU, .places = {{"set", site}}};
    struct text text = {0};

    if (qp->mtu <= port_mtu || !finding_is_new(&finding))
        return;
    text_add(&text,
             "QP 0x%x: path_mtu is %u bytes, but the port's active_mtu is %u, so an adapter's full packets would be "
             "lost. Use the smaller of both ports' active_mtu.",
             qp->number, qp->mtu, port_mtu);
    finding_report(&finding, &text);
}

void check_modified(struct checks *checks, int mask, uint32_t port_mtu)
{
    if (!(mask & (IBV_QP_PATH_MTU | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC)))
        return;
    struct site site = site_here();
    if (mask & IBV_QP_PATH_MTU)
        check_path_mtu(&checks->dqp->engine->qp, port_mtu, &site);
    if (mask & IBV_QP_MAX_QP_RD_ATOMIC)
        checks->depth.own_site = site;
    if (mask & IBV_QP_MAX_DEST_RD_ATOMIC)
        checks->depth.dest_site = site;
}

/* A repeated request may come long after the program has heard that the first was done. */
static bool will_be_served(const struct qp *qp, const struct packet *request)
{
    bool is_tid = opcode_has(request->opcode, HAS_KDETH);

    if (qp->state < IBV_QPS_RTR || qp->state == IBV_QPS_ERR)
        return false;
    if (!is_tid && (request->opcode & SERVICE_MASK) != qp->service)
        return false;
    return qp->service == SERVICE_UC || (request->psn & PSN_MASK) == qp->responder.expected_psn;
}

/* The right that a request needs to the memory that it names, or 0. */
static unsigned right_for(const struct packet *request)
{
    enum operation operation = opcode_table[request->opcode].operation;

    if (opcode_has(request->opcode, HAS_ATOMIC_ETH))
        return IBV_ACCESS_REMOTE_ATOMIC;
    if (operation == OPERATION_READ || request->opcode == OPCODE_TID_READ_REQUEST)
        return IBV_ACCESS_REMOTE_READ;
    bool writes = operation == OPERATION_ATOMIC_WRITE || request->opcode == OPCODE_TID_WRITE_REQUEST ||
                  (operation == OPERATION_WRITE && opcode_has(request->opcode, HAS_RETH));
    return writes ? IBV_ACCESS_REMOTE_WRITE : 0;
}

static void check_access(struct checks *checks, const struct packet *request)
{
    struct qp *qp = &checks->dqp->engine->qp;
    unsigned right = right_for(request);

    if (!right)
        return;
    struct key_request access = {.key = request->rkey,
                                 .rights = right,
                                 .pd = qp->service == SERVICE_XRC ? qp->ops->shared_domain(qp, request->srq_number)
                                                                  : qp->pd,
                                 .qp_number = qp->number,
                                 .address = request->address,
                                 .length = right == IBV_ACCESS_REMOTE_ATOMIC ? sizeof(uint64_t) : request->dma_length};
    check_request_is_fresh(checks, &access);
    if (right != IBV_ACCESS_REMOTE_READ)
        check_remote_landing(checks, &access, request->psn);
}

void check_peer_request(struct checks *checks, const struct packet *request, uint64_t now)
{
    struct engine_qp *eqp = checks->dqp->engine;
    struct qp *qp = &eqp->qp;

    lock_take(&eqp->lock);
    sends_note_reply(checks);
    fences_note_reply(checks);
    if (opcode_has(request->opcode, HAS_RETH | HAS_ATOMIC_ETH | HAS_KDETH) && will_be_served(qp, request)) {
        check_access(checks, request);
        check_arriving_depth(checks, request, now);
    }
    lock_give(&eqp->lock);
}
