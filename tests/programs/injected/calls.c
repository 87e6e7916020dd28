/* fail:verb=. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>

#include "../conformance/case.h"
#include "fault.h"

#define MAKES(name, ...) MUST(AFTER_FAILING(#name, name(__VA_ARGS__), NULL))
#define DOES(name, ...) CHECK_OK(AFTER_FAILING(#name, name(__VA_ARGS__), INJECTED_ERRNO))

/* Each object is destroyed in the end, which a leftover from the failed call would prevent. */
CASE(verbs_on_memory)
{
    struct ibv_context *context = MAKES(ibv_open_device, adapter.context->device);
    struct ibv_pd *pd = MAKES(ibv_alloc_pd, context);
    struct ibv_td *td = MAKES(ibv_alloc_td, context, &(struct ibv_td_init_attr){0});
    struct ibv_pd *parent = MAKES(ibv_alloc_parent_domain, context, &(struct ibv_parent_domain_init_attr){.pd = pd});
    struct ibv_mw *mw = MAKES(ibv_alloc_mw, pd, IBV_MW_TYPE_1);
    struct ibv_dm *dm = MAKES(ibv_alloc_dm, context, &(struct ibv_alloc_dm_attr){.length = 64});
    struct ibv_mr *in_dm = MAKES(ibv_reg_dm_mr, pd, dm, 0, 64, IBV_ACCESS_ZERO_BASED);
    char *memory = map_memory(REGION_SIZE);
    struct ibv_mr *mr = MAKES(ibv_reg_mr, pd, memory, 64, IBV_ACCESS_ON_DEMAND);
    struct ibv_sge sge = region_sge(mr, 0, 64);

    DOES(ibv_memcpy_to_dm, dm, 0, memory, 64);
    DOES(ibv_advise_mr, pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, &sge, 1);
    CHECK_OK(ibv_dereg_mr(mr));
    mr = MAKES(ibv_reg_mr_iova, pd, memory, 64, 0, 0);
    CHECK_OK(AFTER_FAILING("ibv_rereg_mr", ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, memory, 128, 0),
                           IBV_REREG_MR_ERR_CMD));

    /* Newer than Debian's headers. */
    void *(*ibv_alloc_buf)(struct ibv_pd *, size_t, void **) = MUST(dlsym(RTLD_DEFAULT, "ibv_alloc_buf"));
    void (*ibv_free_buf)(void *) = MUST(dlsym(RTLD_DEFAULT, "ibv_free_buf"));
    void *buffer;
    MAKES(ibv_alloc_buf, pd, 64, &buffer);
    ibv_free_buf(buffer);

    DOES(ibv_dereg_mr, mr);
    CHECK_OK(ibv_dereg_mr(in_dm));
    DOES(ibv_free_dm, dm);
    DOES(ibv_dealloc_mw, mw);
    CHECK_OK(ibv_dealloc_pd(parent));
    DOES(ibv_dealloc_td, td);
    DOES(ibv_dealloc_pd, pd);
}

static void make_extended_queues(struct ibv_pd *pd, struct ibv_cq *cq)
{
    struct ibv_xrcd_init_attr domain = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
    struct ibv_xrcd *xrcd = MAKES(ibv_open_xrcd, pd->context, &domain);
    struct ibv_qp_init_attr_ex init = {.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd};
    struct ibv_qp *target = MAKES(ibv_create_qp_ex, pd->context, &init);
    struct ibv_qp_open_attr open = {.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
                                    .qp_num = target->qp_num,
                                    .xrcd = xrcd,
                                    .qp_type = IBV_QPT_XRC_RECV};
    struct ibv_srq_init_attr_ex shared = {.attr.max_wr = 1,
                                          .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                                       IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                                          .srq_type = IBV_SRQT_XRC,
                                          .pd = pd,
                                          .xrcd = xrcd,
                                          .cq = cq};
    struct ibv_cq_ex *extended = MAKES(ibv_create_cq_ex, pd->context, &(struct ibv_cq_init_attr_ex){.cqe = 1});

    CHECK_EQUAL(
        AFTER_FAILING("ibv_start_poll", ibv_start_poll(extended, &(struct ibv_poll_cq_attr){0}), INJECTED_ERRNO),
        ENOENT);
    CHECK_OK(ibv_destroy_cq(ibv_cq_ex_to_cq(extended)));
    CHECK_OK(ibv_destroy_srq(MAKES(ibv_create_srq_ex, pd->context, &shared)));
    CHECK_OK(ibv_destroy_qp(MAKES(ibv_open_qp, pd->context, &open)));
    CHECK_OK(ibv_destroy_qp(target));
    DOES(ibv_close_xrcd, xrcd);
}

CASE(verbs_on_queues)
{
    struct ibv_comp_channel *channel = MAKES(ibv_create_comp_channel, adapter.context);
    struct ibv_cq *cq = MAKES(ibv_create_cq, adapter.context, 1, NULL, channel, 0);
    struct ibv_srq *srq = MAKES(ibv_create_srq, adapter.pd, &(struct ibv_srq_init_attr){.attr.max_wr = 2});
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_UD, .cap = {1, 1, 1, 1, 0}};
    struct ibv_qp *qp = MAKES(ibv_create_qp, adapter.pd, &init);
    struct qp_address self = qp_address(&adapter, qp);
    struct ibv_qp_attr attr = qp_attributes(&adapter, qp, &self);
    union ibv_gid group = {.raw = {[10] = 0xff, 0xff, 239, 1, 2, 3}};

    make_extended_queues(adapter.pd, cq);
    struct ibv_ah *ah = MAKES(ibv_create_ah, adapter.pd, &attr.ah_attr);
    DOES(ibv_destroy_ah, ah);
    DOES(ibv_resize_cq, cq, 100);
    DOES(ibv_req_notify_cq, cq, 0);
    CHECK_EQUAL(AFTER_FAILING("ibv_poll_cq", ibv_poll_cq(cq, 1, &(struct ibv_wc){0}), -INJECTED_ERRNO), 0);
    DOES(ibv_modify_srq, srq, &(struct ibv_srq_attr){.max_wr = 4}, IBV_SRQ_MAX_WR);
    attr.qp_state = IBV_QPS_INIT;
    DOES(ibv_modify_qp, qp, &attr, IBV_QP_STATE | qp_required_mask(IBV_QPT_UD, IBV_QPS_INIT));
    DOES(ibv_attach_mcast, qp, &group, 0);
    DOES(ibv_detach_mcast, qp, &group, 0);
    DOES(ibv_query_qp, qp, &attr, IBV_QP_STATE, &init);
    DOES(ibv_query_srq, srq, &(struct ibv_srq_attr){0});
    DOES(ibv_destroy_qp, qp);
    DOES(ibv_destroy_srq, srq);
    DOES(ibv_destroy_cq, cq);
    DOES(ibv_destroy_comp_channel, channel);
    adapter_close(&adapter);
}

CASE(queries)
{
    struct ibv_context *context = adapter.context;
    struct ibv_gid_entry entries[64];
    __be16 pkey;

    DOES(ibv_query_device, context, &(struct ibv_device_attr){0});
    DOES(ibv_query_device_ex, context, NULL, &(struct ibv_device_attr_ex){0});
    DOES(ibv_query_port, context, 1, &adapter.port);
    DOES(ibv_query_gid_ex, context, 1, 0, entries, 0);
    CHECK(AFTER_FAILING("ibv_query_gid_table", ibv_query_gid_table(context, entries, 64, 0), -INJECTED_ERRNO) > 0);
    CHECK_OK(AFTER_FAILING("ibv_query_gid", ibv_query_gid(context, 1, 0, &adapter.gid), -1));
    CHECK_OK(AFTER_FAILING("ibv_query_pkey", ibv_query_pkey(context, 1, 0, &pkey), -1));
}

/* The whole list is refused, and the second try posts each request once. */
CASE(lists_of_requests)
{
    struct ibv_srq *srq = srq_new(2);
    struct end a = end_new(IBV_QPT_RC), b = end_with_srq(srq);
    struct ibv_recv_wr receives[] = {{.wr_id = 1, .next = &receives[1]}, {.wr_id = 2}}, *bad_receive = NULL;
    struct ibv_send_wr sends[] = {make_request(IBV_WR_SEND, 3, NULL, 0, 0), make_request(IBV_WR_SEND, 4, NULL, 0, 0)};
    struct ibv_send_wr *bad_send = NULL;

    ends_connect(&a, &b);
    sends[0].next = &sends[1];
    DOES(ibv_post_srq_recv, srq, receives, &bad_receive);
    CHECK(bad_receive == receives);
    DOES(ibv_post_send, a.qp, sends, &bad_send);
    CHECK(bad_send == sends);
    for (uint64_t id = 1; id <= 4; id++)
        EXPECT_COMPLETION(id <= 2 ? b.cq : a.cq, id, IBV_WC_SUCCESS);

    bad_receive = NULL;
    DOES(ibv_post_recv, a.qp, receives, &bad_receive);
    CHECK(bad_receive == receives);
    qp_move(a.qp, IBV_QPS_ERR);
    EXPECT_COMPLETION(a.cq, 1, IBV_WC_WR_FLUSH_ERR);
    EXPECT_COMPLETION(a.cq, 2, IBV_WC_WR_FLUSH_ERR);
    CHECK(stays_empty(a.cq, QUIET_SECONDS) && stays_empty(b.cq, 0));
}

static int build_write(struct ibv_qp_ex *qp)
{
    ibv_wr_start(qp);
    qp->wr_id++;
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_rdma_write(qp, 0, 0);
    ibv_wr_set_sge_list(qp, 0, NULL);
    return ibv_wr_complete(qp);
}

CASE(batches_and_binds)
{
    struct end end = end_new(IBV_QPT_RC);
    end.qp = builder_qp_new(adapter.pd, end.cq, DEPTH, IBV_QP_EX_WITH_RDMA_WRITE);
    qp_raise(end.qp, end_aim(&end, &end), IBV_QPS_RTS);
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end.qp);

    qp->wr_id = 0;
    CHECK_OK(AFTER_FAILING("ibv_wr_complete", build_write(qp), INJECTED_ERRNO));
    EXPECT_COMPLETION(end.cq, 2, IBV_WC_SUCCESS);
    fault("status=rem_op_err");
    CHECK_OK(build_write(qp));
    EXPECT_COMPLETION(end.cq, 3, IBV_WC_REM_OP_ERR);

    struct ibv_qp *looped = looped_qp_new(&adapter);
    struct ibv_mw *mw = MUST(ibv_alloc_mw(adapter.pd, IBV_MW_TYPE_1));
    struct ibv_mw_bind bind = {7, IBV_SEND_SIGNALED, {end.mr, (uintptr_t)end.mr->addr, 64, IBV_ACCESS_REMOTE_READ}};
    uint32_t rkey = mw->rkey;
    DOES(ibv_bind_mw, looped, mw, &bind);
    CHECK_EQUAL(mw->rkey, ibv_inc_rkey(rkey));
    EXPECT_COMPLETION(looped->send_cq, 7, IBV_WC_SUCCESS);
    fault("fail:verb=bind_mw:status=mw_bind_err");
    CHECK_OK(ibv_bind_mw(looped, mw, &bind));
    EXPECT_COMPLETION(looped->send_cq, 7, IBV_WC_MW_BIND_ERR);
}

CASE(conditions_aim_a_post)
{
    struct end a, b;

    ends_new(IBV_QPT_RC, &a, &b);
    fault("fail:verb=post_send:opcode=read:qp=#2:peer=localhost:device=lo,fail:verb=any:peer=10.0.0.0/8");
    PERFORM(&a, IBV_WR_RDMA_READ, SMALL_SIZE, IBV_WC_SUCCESS);
    PERFORM(&b, IBV_WR_RDMA_WRITE, SMALL_SIZE, IBV_WC_SUCCESS);
    CHECK_EQUAL(end_post(&b, IBV_WR_RDMA_READ, 1, SMALL_SIZE), ENOMEM);
    fault("off");
    PERFORM(&b, IBV_WR_RDMA_READ, SMALL_SIZE, IBV_WC_SUCCESS);
}

/* Prints which of 100 windows, and then of 100 receives, fail under the faults that the process began with. */
CASE(print_failures)
{
    struct end end = end_new(IBV_QPT_RC);

    qp_raise(end.qp, end_aim(&end, &end), IBV_QPS_RTS);
    qp_move(end.qp, IBV_QPS_ERR);
    for (int i = 1; i <= 100; i++)
        if (!ibv_alloc_mw(adapter.pd, IBV_MW_TYPE_1))
            printf("%d ", i);
    putchar('\n');
    for (int i = 1; i <= 100; i++)
        if (end_receive(&end, 0, 1))
            printf("%d ", i);
    putchar('\n');
}
