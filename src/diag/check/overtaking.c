/*
 * A SEND that lands on the bytes of an earlier READ. Only the responder knows where it lands, and only the requester
 * whether the READ was still open. So on one host, the responder sends a notice ahead of its ACK.
 */
#include "diag/check/internal.h"
#include "fabric/control_socket.h"
#include "os/descriptor.h"

/* Passes between processes, which tell notices apart by their size. */
struct notice {
    uint32_t requester, send_psn, read_psn;
};

/* The newest notices. */
enum { KEPT = 256 };
static struct lock lock; /* a leaf, after the control socket's */
static struct notice kept[KEPT];
static unsigned kept_count;

void check_take_notice(const void *body, size_t size)
{
    if (size != sizeof(struct notice))
        return;
    lock_take(&lock);
    kept[kept_count++ % KEPT] = *(const struct notice *)body;
    lock_give(&lock);
}

void check_forget_notices(void)
{
    lock_reset(&lock);
    kept_count = 0;
}

static bool lands_on(const struct checks *queue, const struct receive_wqe *receive, uint32_t length,
                     const struct qp *qp, const struct responder_resource *read)
{
    struct key_request access = {read->rkey,    IBV_ACCESS_REMOTE_READ, read->pd, qp->number,
                                 read->address, read->length,           false};
    struct key *key = key_pin(qp->keys, &access, &(struct diagnosis){0});
    if (!key)
        return false;
    uintptr_t read_start = (uintptr_t)key_memory(key, read->address);
    key_unpin(key);

    for (const struct ibv_sge *sge = receive->sges; length; length -= MIN(length, sge->length), sge++) {
        uintptr_t start = locate_sge(queue, sge);
        if (sge->length && start < read_start + read->length && read_start < start + MIN(length, sge->length))
            return true;
    }
    return false;
}

static void send_notice(const struct notice *notice)
{
    int fd = control_socket_connect(qpn_slot(notice->requester), CONTROL_NOTICE);

    if (fd >= 0)
        control_socket_send(fd, CONTROL_NOTICE, notice, sizeof *notice, -1);
    descriptor_close(fd);
}

void check_landing(struct checks *checks, const struct checks *queue, const struct ibv_wc *wc)
{
    const struct qp *qp = &checks->dqp->engine->qp;
    const struct responder *responder = &qp->responder;

    if (!responder->resources_next || wc->status != IBV_WC_SUCCESS || wc->opcode != IBV_WC_RECV ||
        !check_looks_for(FINDING_MISSING_FENCE) || !peer_is_local(checks->dqp))
        return;
    /* If one SEND behind a READ was safe, so are all later ones. */
    uint32_t count = MIN(responder->resources_next - checks->fences.noticed_end, (uint32_t)MAX_RD_ATOMIC);
    for (uint32_t index = responder->resources_next - 1; count; count--, index--) {
        const struct responder_resource *read = &responder->resources[index % MAX_RD_ATOMIC];
        if (read->operation != OPERATION_READ || !read->length ||
            !lands_on(queue, &responder->receive, wc->byte_len, qp, read))
            continue;
        send_notice(&(struct notice){qp->attr.dest_qp_num, responder->expected_psn, read->psn});
        checks->fences.noticed_end = index + 1;
        return;
    }
}

static bool has_psn(const struct send_wqe *request, uint32_t psn)
{
    return ((psn - request->first_psn) & PSN_MASK) < request->end_psn - request->first_psn;
}

static bool take_notice(uint32_t requester, const struct send_wqe *send, uint32_t *read_psn)
{
    bool found = false;

    control_socket_read_notices();
    lock_take(&lock);
    for (struct notice *notice = kept; notice < kept + MIN(kept_count, (unsigned)KEPT) && !found; notice++) {
        found = notice->requester == requester && has_psn(send, notice->send_psn);
        if (found) {
            *read_psn = notice->read_psn;
            notice->requester = 0;
        }
    }
    lock_give(&lock);
    return found;
}

void check_overtaking(const struct checks *checks, uint32_t index)
{
    const struct qp *qp = &checks->dqp->engine->qp;
    uint32_t read_psn;

    if (!is_before(index, qp->sq.fresh) || !check_looks_for(FINDING_MISSING_FENCE) || !peer_is_local(checks->dqp) ||
        !take_notice(qp->number, send_queue_at(&qp->sq, index), &read_psn))
        return;
    for (uint32_t earlier = send_record_at(checks, index)->first_unfenced; earlier != index; earlier++) {
        bool is_overwritten = checks->claimed_end - earlier > qp->sq.ring.mask + 1;
        if (!is_overwritten && has_psn(send_queue_at(&qp->sq, earlier), read_psn))
            report_missing_fence(checks, index, earlier, HAZARD_OVERTAKES);
    }
}
