#include "verbs/operations.h"

#include "verbs/faults.h"
#include "verbs/mr.h"
#include "verbs/query.h"

/* Defines fallible_NAME, which returns `failure` for a fault and otherwise calls NAME. */
/* clang-format off */
#define FALLIBLE(type, name, parameters, arguments, verb, object, failure) \
    static type fallible_##name parameters { return fault_in_call(verb, object) ? (failure) : name arguments; }

FALLIBLE(int, device_query, (struct ibv_context *context, struct ibv_device_attr *attr), (context, attr),
         VERB_QUERY_DEVICE, context, errno)
FALLIBLE(int, device_query_ex,
         (struct ibv_context *context, const struct ibv_query_device_ex_input *input, struct ibv_device_attr_ex *attr,
          size_t size), (context, input, attr, size), VERB_QUERY_DEVICE, context, errno)
FALLIBLE(int, device_query_port, (struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr, size_t size),
         (context, port, attr, size), VERB_QUERY_PORT, context, errno)
FALLIBLE(int, mr_advise,
         (struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags, struct ibv_sge *list, uint32_t count),
         (pd, advice, flags, list, count), VERB_ADVISE_MR, pd, errno)
FALLIBLE(struct ibv_dm *, dm_alloc, (struct ibv_context *context, struct ibv_alloc_dm_attr *attr), (context, attr),
         VERB_ALLOC_DM, context, NULL)
FALLIBLE(int, dm_free, (struct ibv_dm *dm), (dm), VERB_FREE_DM, dm, errno)
FALLIBLE(struct ibv_mr *, dm_register,
         (struct ibv_pd *pd, struct ibv_dm *dm, uint64_t offset, size_t length, unsigned access),
         (pd, dm, offset, length, access), VERB_REG_DM_MR, pd, NULL)
FALLIBLE(struct ibv_pd *, parent_domain_alloc, (struct ibv_context *context, struct ibv_parent_domain_init_attr *attr),
         (context, attr), VERB_ALLOC_PARENT_DOMAIN, context, NULL)
FALLIBLE(struct ibv_td *, td_alloc, (struct ibv_context *context, struct ibv_td_init_attr *attr), (context, attr),
         VERB_ALLOC_TD, context, NULL)
FALLIBLE(int, td_dealloc, (struct ibv_td *td), (td), VERB_DEALLOC_TD, td, errno)
FALLIBLE(struct ibv_xrcd *, xrcd_open, (struct ibv_context *context, struct ibv_xrcd_init_attr *attr), (context, attr),
         VERB_OPEN_XRCD, context, NULL)
FALLIBLE(int, xrcd_close, (struct ibv_xrcd *xrcd), (xrcd), VERB_CLOSE_XRCD, xrcd, errno)
FALLIBLE(struct ibv_cq_ex *, cq_create_ex, (struct ibv_context *context, struct ibv_cq_init_attr_ex *attr),
         (context, attr), VERB_CREATE_CQ, context, NULL)
FALLIBLE(struct ibv_qp *, verbs_qp_create_ex, (struct ibv_context *context, struct ibv_qp_init_attr_ex *init),
         (context, init), VERB_CREATE_QP, context, NULL)
FALLIBLE(struct ibv_qp *, verbs_qp_open, (struct ibv_context *context, struct ibv_qp_open_attr *attr), (context, attr),
         VERB_OPEN_QP, context, NULL)
FALLIBLE(struct ibv_srq *, srq_create_ex, (struct ibv_context *context, struct ibv_srq_init_attr_ex *init),
         (context, init), VERB_CREATE_SRQ, context, NULL)
FALLIBLE(struct ibv_mw *, mw_alloc, (struct ibv_pd *pd, enum ibv_mw_type type), (pd, type), VERB_ALLOC_MW, pd, NULL)
FALLIBLE(int, mw_dealloc, (struct ibv_mw *mw), (mw), VERB_DEALLOC_MW, mw, errno)
/* clang-format on */

static int query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr)
{
    return fallible_device_query_port(context, port, (struct ibv_port_attr *)attr,
                                      offsetof(struct ibv_port_attr, port_cap_flags2));
}

static int fallible_srq_post(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    if (!faults_strike(adapter_worker(), FAULT_FAIL) || !wr ||
        !fault_in_queue(VERB_POST_SRQ_RECV, &srq_of(srq)->object))
        return srq_post(srq, wr, bad_wr);
    if (bad_wr)
        *bad_wr = wr;
    return errno;
}

const struct verbs_context context_operations = {
    .query_port = fallible_device_query_port,
    .query_device_ex = fallible_device_query_ex,
    .query_rt_values = device_query_clock,
    .advise_mr = fallible_mr_advise,
    .alloc_dm = fallible_dm_alloc,
    .free_dm = fallible_dm_free,
    .reg_dm_mr = fallible_dm_register,
    .alloc_parent_domain = fallible_parent_domain_alloc,
    .alloc_td = fallible_td_alloc,
    .dealloc_td = fallible_td_dealloc,
    .open_xrcd = fallible_xrcd_open,
    .close_xrcd = fallible_xrcd_close,
    .create_cq_ex = fallible_cq_create_ex,
    .create_qp_ex = fallible_verbs_qp_create_ex,
    .open_qp = fallible_verbs_qp_open,
    .create_srq_ex = fallible_srq_create_ex,
    .get_srq_num = srq_get_number,
    .sz = sizeof(struct verbs_context),
    .context = {.ops = {._compat_query_device = fallible_device_query,
                        ._compat_query_port = query_port,
                        .alloc_mw = fallible_mw_alloc,
                        .bind_mw = post_bind,
                        .dealloc_mw = fallible_mw_dealloc,
                        .poll_cq = cq_poll,
                        .req_notify_cq = cq_request_notification,
                        .post_srq_recv = fallible_srq_post,
                        .post_send = post_send,
                        .post_recv = post_receive},

                .num_comp_vectors = COMPLETION_VECTORS,
                .mutex = PTHREAD_MUTEX_INITIALIZER},
};
