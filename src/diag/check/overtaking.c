/*
 * A SEND that lands on the bytes of an earlier READ, or a WRITE or atomic that does through another key. Only the
 * responder knows where it lands, and only the requester whether the READ was still open. So on one host, the responder
 * sends a notice ahead of its ACK.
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

/* 0 if the key refuses the access. */
static uintptr_t locate(const struct qp *qp, const struct key_request *access)
{
    struct key *key = key_pin(qp->keys, access, &(struct diagnosis){0});
    if (!key)
        return 0;
    uintptr_t start = (uintptr_t)key_memory(key, access->address);
    key_unpin(key);
    return start;
}

/* The memory that a request changes. */
struct landing {
    uint32_t psn;
    const uint32_t *rkey; /* the requester itself compares READs through the same one; NULL for a SEND */
    unsigned count;
    struct {
        uintptr_t start, end;
    } parts[MAX_SGE];
};

static void add_part(struct landing *landing, uintptr_t start, uint64_t length)
{
    if (!start || !length)
        return;
    landing->parts[landing->count].start = start;
    landing->parts[landing->count++].end = start + length;
}

static bool lands_on(const struct landing *landing, const struct qp *qp, const struct responder_resource *read)
{
    if (read->operation != OPERATION_READ || !read->length || (landing->rkey && *landing->rkey == read->rkey))
        return false;
    uintptr_t start = locate(qp, &(struct key_request){read->rkey, IBV_ACCESS_REMOTE_READ, read->pd, qp->number,
                                                       read->address, read->length, false});
    for (unsigned i = 0; start && i < landing->count; i++)
        if (landing->parts[i].start < start + read->length && start < landing->parts[i].end)
            return true;
    return false;
}

static void send_notice(const struct notice *notice)
{
    int fd = control_socket_connect(qpn_slot(notice->requester), CONTROL_NOTICE);

    if (fd >= 0)
        control_socket_send(fd, CONTROL_NOTICE, notice, sizeof *notice, -1);
    descriptor_close(fd);
}

/* If one request behind a READ was safe, so are all later ones. */
static uint32_t reads_to_compare(const struct checks *checks)
{
    uint32_t count = checks->dqp->engine->qp.responder.resources_next - checks->fences.noticed_end;

    if (!checks->dqp->engine->qp.responder.resources_next || !count || !check_looks_for(FINDING_MISSING_FENCE) ||
        !peer_is_local(checks->dqp))
        return 0;
    return MIN(count, (uint32_t)MAX_RD_ATOMIC);
}

static void compare_with_reads(struct checks *checks, const struct landing *landing, uint32_t count)
{
    const struct qp *qp = &checks->dqp->engine->qp;

    for (uint32_t index = qp->responder.resources_next - 1; count; count--, index--) {
        const struct responder_resource *read = &qp->responder.resources[index % MAX_RD_ATOMIC];
        if (!lands_on(landing, qp, read))
            continue;
        send_notice(&(struct notice){qp->attr.dest_qp_num, landing->psn, read->psn});
        checks->fences.noticed_end = index + 1;
        return;
    }
}

void check_landing(struct checks *checks, const struct checks *queue, const struct ibv_wc *wc)
{
    const struct responder *responder = &checks->dqp->engine->qp.responder;
    uint32_t count = wc->status == IBV_WC_SUCCESS && wc->opcode == IBV_WC_RECV ? reads_to_compare(checks) : 0;

    if (!count)
        return;
    struct landing landing = {.psn = responder->expected_psn};
    uint32_t length = wc->byte_len;
    for (const struct ibv_sge *sge = responder->receive.sges; length; length -= MIN(length, sge->length), sge++)
        add_part(&landing, locate_sge(queue, sge), MIN(length, sge->length));
    compare_with_reads(checks, &landing, count);
}

void check_remote_landing(struct checks *checks, const struct key_request *access, uint32_t psn)
{
    uint32_t count = reads_to_compare(checks);

    if (!count)
        return;
    struct landing landing = {.psn = psn & PSN_MASK, .rkey = &access->key};
    add_part(&landing, locate(&checks->dqp->engine->qp, access), access->length);
    compare_with_reads(checks, &landing, count);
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
