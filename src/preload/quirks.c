/* What certain libraries take for granted, though verbs do not promise it. Other programs get none of it. */
#include "preload/quirks.h"

#include "preload/loader.h"
#include "verbs/cq.h"
#include "verbs/qp.h"

enum { UCX_NO_KEY = 0xff };

static bool is_keyless_fence(const struct ibv_send_wr *wr)
{
    return wr && wr->opcode == IBV_WR_RDMA_READ && wr->wr.rdma.rkey == UCX_NO_KEY && !wr->wr.rdma.remote_addr &&
           !wr->next;
}

/*
 * UCX 1.22 fences by reading 8 bytes through a key that only Mellanox's driver can make, and elsewhere posts the READ
 * with its placeholder for "no key". It never looks at the bytes, so an empty READ, which needs no key, does as well.
 */
static int post_for_ucx(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr)
{
    if (!is_keyless_fence(wr))
        return post_send(qp, wr, bad_wr);
    struct ibv_send_wr empty = *wr;
    empty.num_sge = 0;
    int error = post_send(qp, &empty, bad_wr);
    if (error)
        *bad_wr = wr;
    return error;
}

/* Whoever sleeps after arming, without another poll, needs an event for what came since the last one. */
static int arm_for_sleeper(struct ibv_cq *cq, int solicited_only)
{
    int error = cq_request_notification(cq, solicited_only);
    cq_notify_of_unpolled(cq_of(cq));
    return error;
}

void quirks_apply(struct ibv_context *context, const void *caller)
{
    const char *library = loader_file_name(caller);
    bool is_ucx = strstr(library, "libuct_ib");

    if (is_ucx)
        context->ops.post_send = post_for_ucx;
    if (is_ucx || strstr(library, "mca_btl_openib"))
        context->ops.req_notify_cq = arm_for_sleeper;
}
