/* Uses of a region's lost pages. Registration caches keep stale regions on purpose, so only a use is a finding. */
#include <inttypes.h>

#include "diag/check/internal.h"
#include "diag/check/pages.h"

struct stale_use {
    uint32_t key; /* the region's */
    struct page_loss loss;
};

static bool any_lost(void)
{
    return atomic_load_explicit(&pages_any_lost, memory_order_relaxed);
}

/* Looks at the first `length` bytes of an access. */
static bool is_stale(struct key_table *keys, const struct key_request *access, uint64_t length, struct stale_use *use)
{
    struct key *key = length ? key_pin(keys, access, &(struct diagnosis){0}) : NULL;
    if (!key)
        return false;
    const struct key *region = key->region ?: key;
    uintptr_t start = (uintptr_t)key_memory(key, access->address);
    bool found = pages_find_loss(region, start, start + length, &use->loss);
    use->key = region->value;
    key_unpin(key);
    return found;
}

static bool list_is_stale(const struct checks *checks, const struct ibv_sge *sge, unsigned count, uint64_t length,
                          struct stale_use *use)
{
    for (; count; count--, length -= MIN(length, sge->length), sge++) {
        struct key_request access = {.key = sge->lkey, .pd = checks->pd, .address = sge->addr, .length = sge->length};
        if (is_stale(checks->keys, &access, MIN(length, sge->length), use))
            return true;
    }
    return false;
}

/* `posted` is NULL for a peer's request. */
static void report(struct text *user, const struct stale_use *use, const struct site *posted)
{
    const struct page_loss *loss = &use->loss;
    struct finding finding = {
        .kind = FINDING_STALE_MR,
        .places = {{"replaced", &loss->site}, {"registered", &loss->registered}, {"posted", posted}}};

    if (!finding_is_new(&finding))
        return;
    text_add(user,
             " uses the region with lkey 0x%x after %s replaced its pages at 0x%" PRIxPTR "-0x%" PRIxPTR
             ". An adapter would still use the old ones: deregister the region, and register the memory again.",
             use->key, loss->call, loss->start, loss->end);
    finding_report(&finding, user);
}

void check_send_is_fresh(const struct checks *checks, const struct send_wqe *request, const struct site *site)
{
    struct stale_use use;

    if (!any_lost() || !list_is_stale(checks, request->sges, request->sge_count, request->length, &use))
        return;
    struct text text = {0};
    text_add(&text, "QP 0x%x: ", checks->dqp->engine->qp.number);
    text_add_request(&text, request);
    report(&text, &use, site);
}

static void report_receive(uint64_t wr_id, const struct stale_use *use, const struct site *posted)
{
    struct text text = {0};

    text_add(&text, "the receive with ");
    text_add_id(&text, wr_id);
    report(&text, use, posted);
}

void check_receive_is_fresh(const struct checks *checks, const struct ibv_recv_wr *wr, const struct site *site)
{
    struct stale_use use;

    if (any_lost() && list_is_stale(checks, wr->sg_list, (unsigned)wr->num_sge, UINT64_MAX, &use))
        report_receive(wr->wr_id, &use, site);
}

void check_received(struct checks *queue, const struct receive_wqe *receive, const struct ibv_wc *wc)
{
    bool faulted = wc->status == IBV_WC_LOC_PROT_ERR;
    struct stale_use use;
    struct site site;

    if (!any_lost() || !(faulted || (wc->status == IBV_WC_SUCCESS && wc->opcode == IBV_WC_RECV)))
        return;
    if (list_is_stale(queue, receive->sges, receive->sge_count, faulted ? receive->length : wc->byte_len, &use))
        report_receive(receive->wr_id, &use, find_receive_site(queue, use.key, &site) ? &site : NULL);
}

void check_request_is_fresh(const struct checks *checks, const struct key_request *access)
{
    const struct qp *qp = &checks->dqp->engine->qp;
    struct stale_use use;

    if (!any_lost() || !is_stale(qp->keys, access, access->length, &use))
        return;
    const char *name = access->rights == IBV_ACCESS_REMOTE_READ ? "RDMA READ" : "RDMA WRITE";
    struct text text = {0};
    text_add(&text, "QP 0x%x: the peer's %s of ", qp->number,
             access->rights == IBV_ACCESS_REMOTE_ATOMIC ? "atomic" : name);
    text_add_count(&text, access->length, "byte");
    report(&text, &use, NULL);
}
