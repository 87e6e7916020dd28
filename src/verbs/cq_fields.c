/* What an imitated adapter leaves in the fields of a completion that verbs do not define. */
#include "verbs/cq.h"
#include "verbs/profile.h"

#define JUNK 0x5a5a5a5aU

/* Not the codes of any card, which are not published: only a value other than 0. */
enum { VENDOR_ERROR_BASE = 0x80 };

static struct ibv_wc junk_for(const struct ibv_wc *wc)
{
    struct ibv_wc junk;

    memset(&junk, (uint8_t)JUNK, sizeof junk);
    /* Programs tell receives from sends by this bit. */
    junk.opcode = wc->opcode & IBV_WC_RECV ? JUNK : JUNK | IBV_WC_RECV;
    return junk;
}

static void add_junk_to_success(struct ibv_wc *wc, bool has_source)
{
    struct ibv_wc junk = junk_for(wc);
    bool is_receive = wc->opcode & IBV_WC_RECV;
    bool has_result =
        wc->opcode == IBV_WC_RDMA_READ || wc->opcode == IBV_WC_COMP_SWAP || wc->opcode == IBV_WC_FETCH_ADD;

    wc->pkey_index = junk.pkey_index;
    if (!is_receive && !has_result)
        wc->byte_len = junk.byte_len;
    if (!(wc->wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV)))
        wc->imm_data = junk.imm_data;
    if (is_receive && has_source)
        return;
    wc->src_qp = junk.src_qp;
    wc->slid = junk.slid;
    wc->sl = junk.sl;
    wc->dlid_path_bits = junk.dlid_path_bits;
}

void cq_fill_fields(const struct cq *cq, struct ibv_wc *wc, const struct cq_entry *entry)
{
    struct ibv_wc whole = entry->wc;

    if (whole.status == IBV_WC_LOC_LEN_ERR && whole.opcode & IBV_WC_RECV)
        whole.status = cq->short_receive_status;
    if (whole.status == IBV_WC_SUCCESS || cq->error_completion == ERROR_COMPLETION_FILLED) {
        *wc = whole;
        if (cq->error_completion == ERROR_COMPLETION_JUNK)
            add_junk_to_success(wc, entry->has_source);
        return;
    }
    if (cq->error_completion == ERROR_COMPLETION_OPCODE_ONLY)
        *wc = (struct ibv_wc){.opcode = whole.opcode};
    else if (cq->error_completion == ERROR_COMPLETION_ZEROED)
        *wc = (struct ibv_wc){0};
    else if (cq->error_completion == ERROR_COMPLETION_JUNK)
        *wc = junk_for(&whole);
    if (cq->error_completion == ERROR_COMPLETION_UNTOUCHED || cq->error_completion == ERROR_COMPLETION_JUNK)
        wc->vendor_err = VENDOR_ERROR_BASE + whole.status;
    wc->wr_id = whole.wr_id;
    wc->status = whole.status;
    wc->qp_num = whole.qp_num;
}
