/* An object whose `handle` or `context` has been overwritten is refused, and works again once that is put right. */
#include <fcntl.h>

#include "case.h"

static const union ibv_gid group = {.raw = {[10] = 0xff, 0xff, 239, 1, 2, 3}};

/* The errno of a verb that returns a pointer. */
#define ERROR_OF(call) (errno = 0, (call) ? 0 : errno)

/* The call must fail with ENOENT while the field has this value. */
#define CHECK_WITH(field, value, call)                                                                                 \
    do {                                                                                                               \
        __auto_type right = (field);                                                                                   \
        (field) = (value);                                                                                             \
        int result = (call);                                                                                           \
        (field) = right;                                                                                               \
        check_equal_at(__FILE__, __LINE__, #call " with a wrong " #field, result, ENOENT);                             \
    } while (0)

#define CHECK_CONTEXT(object, call) CHECK_WITH((object)->context, other_context(), call)

#define CHECK_BOTH(object, call)                                                                                       \
    do {                                                                                                               \
        CHECK_WITH((object)->handle, 0xdeadbeef, call);                                                                \
        CHECK_CONTEXT(object, call);                                                                                   \
    } while (0)

/* It has no objects, so that no handle means anything in it. */
static struct ibv_context *other_context(void)
{
    static struct ibv_context *context;
    if (!context)
        context = MUST(ibv_open_device(adapter.context->device));
    return context;
}

static struct ibv_qp *make_qp(struct ibv_cq *send_cq, struct ibv_cq *recv_cq, struct ibv_srq *srq)
{
    struct ibv_qp_init_attr init = {
        .send_cq = send_cq, .recv_cq = recv_cq, .srq = srq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    return ibv_create_qp(adapter.pd, &init);
}

static int query_qp(struct ibv_qp *qp)
{
    return ibv_query_qp(qp, &(struct ibv_qp_attr){0}, IBV_QP_STATE, &(struct ibv_qp_init_attr){0});
}

static int reregister(struct ibv_mr *mr, struct ibv_pd *pd)
{
    errno = 0;
    return ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, pd, NULL, 0, 0) ? errno : 0;
}

CASE(an_overwritten_pd_is_refused)
{
    struct ibv_pd *pd = adapter.pd;
    struct ibv_cq *cq = cq_new(DEPTH);
    struct ibv_srq_init_attr srq_init = {.attr = {.max_wr = 1, .max_sge = 1}};
    void *memory = map_memory(SMALL_SIZE);

    CHECK_BOTH(pd, ERROR_OF(ibv_reg_mr(pd, memory, SMALL_SIZE, 0)));
    CHECK_BOTH(pd, ERROR_OF(ibv_alloc_mw(pd, IBV_MW_TYPE_1)));
    CHECK_BOTH(pd, ERROR_OF(ibv_create_srq(pd, &srq_init)));
    CHECK_BOTH(pd, ERROR_OF(make_qp(cq, cq, NULL)));
    CHECK_BOTH(pd, ibv_dealloc_pd(pd));
    CHECK_OK(ibv_dereg_mr(MUST(ibv_reg_mr(pd, memory, SMALL_SIZE, 0))));
    CHECK_OK(ibv_dealloc_pd(pd));
}

CASE(an_overwritten_region_or_window_is_refused)
{
    struct end a, b;
    struct ibv_mw *mw = MUST(ibv_alloc_mw(adapter.pd, IBV_MW_TYPE_2));
    struct ibv_pd *pd = MUST(ibv_alloc_pd(adapter.context));

    ends_new(IBV_QPT_RC, &a, &b);
    CHECK_BOTH(b.mr, reregister(b.mr, pd));
    CHECK_WITH(pd->handle, 0xdeadbeef, reregister(b.mr, pd));
    CHECK_BOTH(b.mr, ibv_dereg_mr(b.mr));
    CHECK_BOTH(mw, ibv_dealloc_mw(mw));
    ends_check_send(&a, &b);
    CHECK_OK(ibv_dereg_mr(b.mr));
    CHECK_OK(ibv_dealloc_mw(mw));
}

CASE(an_overwritten_cq_is_refused)
{
    struct ibv_cq *cq = cq_new(DEPTH), *sound = cq_new(DEPTH);

    CHECK_WITH(cq->handle, 0xdeadbeef, ERROR_OF(make_qp(cq, sound, NULL)));
    CHECK_WITH(cq->handle, 0xdeadbeef, ERROR_OF(make_qp(sound, cq, NULL)));
    CHECK_BOTH(cq, ibv_resize_cq(cq, 2 * DEPTH));
    CHECK_BOTH(cq, ibv_req_notify_cq(cq, 0));
    CHECK_BOTH(cq, ibv_destroy_cq(cq));
    CHECK_OK(ibv_resize_cq(cq, 2 * DEPTH));
    CHECK_OK(ibv_destroy_cq(cq));
}

CASE(an_overwritten_srq_is_refused)
{
    struct ibv_srq *srq = srq_new(DEPTH);
    struct ibv_cq *cq = cq_new(DEPTH);
    struct ibv_srq_attr attr = {.srq_limit = 1};

    CHECK_WITH(srq->handle, 0xdeadbeef, ERROR_OF(make_qp(cq, cq, srq)));
    CHECK_BOTH(srq, ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT));
    CHECK_BOTH(srq, ibv_query_srq(srq, &attr));
    CHECK_BOTH(srq, ibv_destroy_srq(srq));
    CHECK_OK(ibv_query_srq(srq, &attr));
    CHECK_EQUAL(attr.srq_limit, 0);
    CHECK_OK(ibv_destroy_srq(srq));
}

CASE(an_overwritten_qp_is_refused)
{
    struct ibv_qp *ud = end_new(IBV_QPT_UD).qp;
    struct end a, b;

    ends_new(IBV_QPT_RC, &a, &b);
    CHECK_BOTH(a.qp, query_qp(a.qp));
    CHECK_WITH(a.qp->handle, 0, query_qp(a.qp));
    CHECK_BOTH(a.qp, ibv_modify_qp(a.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
    CHECK_BOTH(a.qp, ibv_destroy_qp(a.qp));
    /* Posting does not go through the kernel, and so never looks at the handle. */
    uint32_t handle = a.qp->handle;
    a.qp->handle = 0;
    ends_check_send(&a, &b);
    ends_check_send(&b, &a);
    a.qp->handle = handle;
    CHECK_OK(ibv_destroy_qp(a.qp));

    CHECK_BOTH(ud, ibv_attach_mcast(ud, &group, 0));
    CHECK_OK(ibv_attach_mcast(ud, &group, 0));
    CHECK_BOTH(ud, ibv_detach_mcast(ud, &group, 0));
    CHECK_OK(ibv_detach_mcast(ud, &group, 0));
}

CASE(an_overwritten_address_handle_is_refused)
{
    struct ibv_ah_attr vector = address_vector(&adapter, &(struct qp_address){.gid = adapter.gid});
    struct ibv_ah *ah = MUST(ibv_create_ah(adapter.pd, &vector));

    CHECK_BOTH(adapter.pd, ERROR_OF(ibv_create_ah(adapter.pd, &vector)));
    CHECK_BOTH(ah, ibv_destroy_ah(ah));
    CHECK_OK(ibv_destroy_ah(ah));
}

CASE(overwritten_xrc_objects_are_refused)
{
    struct ibv_xrcd *xrcd = xrcd_open(adapter.context, -1, O_CREAT);
    struct ibv_qp *target = xrc_target_new(xrcd);
    struct ibv_qp_init_attr_ex qp_init = {
        .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd};
    struct ibv_qp_open_attr open = {.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
                                    .qp_num = target->qp_num,
                                    .xrcd = xrcd,
                                    .qp_type = IBV_QPT_XRC_RECV};
    struct ibv_srq_init_attr_ex srq_init = {.attr = {.max_wr = 1, .max_sge = 1},
                                            .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                                         IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                                            .srq_type = IBV_SRQT_XRC,
                                            .pd = adapter.pd,
                                            .xrcd = xrcd,
                                            .cq = cq_new(DEPTH)};

    CHECK_CONTEXT(xrcd, ERROR_OF(ibv_create_qp_ex(adapter.context, &qp_init)));
    CHECK_CONTEXT(xrcd, ERROR_OF(ibv_open_qp(adapter.context, &open)));
    CHECK_CONTEXT(xrcd, ERROR_OF(ibv_create_srq_ex(adapter.context, &srq_init)));
    CHECK_BOTH(srq_init.cq, ERROR_OF(ibv_create_srq_ex(adapter.context, &srq_init)));

    struct ibv_qp *opened = MUST(ibv_open_qp(adapter.context, &open));
    CHECK_BOTH(opened, query_qp(opened));
    CHECK_BOTH(opened, ibv_destroy_qp(opened));
    CHECK_WITH(target->handle, 0, ibv_destroy_qp(target));
    CHECK_OK(ibv_destroy_qp(target));
    CHECK_OK(query_qp(opened));
    CHECK_OK(ibv_destroy_qp(opened));
    CHECK_CONTEXT(xrcd, ibv_close_xrcd(xrcd));
    CHECK_OK(ibv_close_xrcd(xrcd));
}

CASE(overwritten_device_memory_is_refused)
{
    struct ibv_dm *dm = MUST(ibv_alloc_dm(adapter.context, &(struct ibv_alloc_dm_attr){.length = SMALL_SIZE}));

    CHECK_BOTH(dm, ERROR_OF(ibv_reg_dm_mr(adapter.pd, dm, 0, SMALL_SIZE, IBV_ACCESS_ZERO_BASED)));
    CHECK_BOTH(adapter.pd, ERROR_OF(ibv_reg_dm_mr(adapter.pd, dm, 0, SMALL_SIZE, IBV_ACCESS_ZERO_BASED)));
    CHECK_BOTH(dm, ibv_free_dm(dm));
    CHECK_OK(ibv_free_dm(dm));
}

/* libibverbs itself would follow these pointers. */
CASE(a_context_field_that_points_nowhere_is_refused)
{
    struct end end = end_new(IBV_QPT_RC);
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(adapter.context));
    struct ibv_context *nowhere = (struct ibv_context *)8;

    CHECK_WITH(end.qp->context, nowhere, query_qp(end.qp));
    CHECK_WITH(end.qp->context, NULL, ibv_destroy_qp(end.qp));
    CHECK_WITH(end.cq->context, nowhere, ERROR_OF(make_qp(end.cq, end.cq, NULL)));
    CHECK_WITH(adapter.pd->context, nowhere, ERROR_OF(make_qp(end.cq, end.cq, NULL)));
    CHECK_WITH(adapter.pd->context, nowhere, ERROR_OF(ibv_reg_mr(adapter.pd, &end, sizeof end, 0)));
    CHECK_WITH(channel->context, nowhere, ibv_destroy_comp_channel(channel));
    CHECK_OK(ibv_destroy_comp_channel(channel));
}

CASE(a_made_up_object_is_refused)
{
    CHECK_EQUAL(ibv_dealloc_pd(&(struct ibv_pd){.context = adapter.context, .handle = -1}), ENOENT);
    CHECK_EQUAL(ibv_dereg_mr(&(struct ibv_mr){.context = adapter.context, .handle = -1}), ENOENT);
    CHECK_EQUAL(ibv_destroy_cq(&(struct ibv_cq){.context = adapter.context, .handle = -1}), ENOENT);
    CHECK_EQUAL(query_qp(&(struct ibv_qp){.context = adapter.context, .handle = -1}), ENOENT);
}

CASE(closing_a_device_also_releases_overwritten_objects)
{
    struct adapter closed = adapter_open(0);
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(closed.context));
    struct ibv_cq *cq = MUST(ibv_create_cq(closed.context, DEPTH, NULL, channel, 0));
    struct ibv_qp *qp = qp_new(closed.pd, IBV_QPT_RC, cq, DEPTH);
    int fd = channel->fd;

    qp->handle = cq->handle = closed.pd->handle = 0;
    qp->context = NULL;
    CHECK_OK(ibv_close_device(closed.context));
    CHECK(fcntl(fd, F_GETFD) < 0);
}
