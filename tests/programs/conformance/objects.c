/* Making and destroying objects: limits, bad arguments and objects in use. */
#include <fcntl.h>
#include <unistd.h>

#include "case.h"

CASE(queries_refuse_ports_and_indexes_that_do_not_exist)
{
    union ibv_gid gid;
    CHECK_EQUAL(ibv_query_port(adapter.context, 0, &(struct ibv_port_attr){0}), EINVAL);
    CHECK_EQUAL(ibv_query_port(adapter.context, 2, &(struct ibv_port_attr){0}), EINVAL);
    CHECK_EQUAL(ibv_query_gid(adapter.context, 2, 0, &gid), -1);
    CHECK_EQUAL(ibv_query_gid(adapter.context, 1, adapter.port.gid_tbl_len, &gid), -1);
    CHECK_OK(ibv_query_gid(adapter.context, 1, adapter.port.gid_tbl_len - 1, &gid));
    CHECK_EQUAL(ibv_query_pkey(adapter.context, 1, adapter.port.pkey_tbl_len, &(__be16){0}), -1);
}

CASE(a_cq_may_reach_its_limits_and_no_further)
{
    int largest = device_limits().max_cqe;
    CHECK_OK(ibv_destroy_cq(cq_new(largest)));
    CHECK_REFUSED(ibv_create_cq(adapter.context, largest + 1, NULL, NULL, 0), EINVAL);
    CHECK_REFUSED(ibv_create_cq(adapter.context, 0, NULL, NULL, 0), EINVAL);
    CHECK_REFUSED(ibv_create_cq(adapter.context, -1, NULL, NULL, 0), EINVAL);
    CHECK_REFUSED(ibv_create_cq(adapter.context, 1, NULL, NULL, adapter.context->num_comp_vectors), EINVAL);
}

#define CHECK_QP_REFUSED(init, field, value, error)                                                                    \
    do {                                                                                                               \
        struct ibv_qp_init_attr bad = init;                                                                            \
        bad.field = value;                                                                                             \
        CHECK_REFUSED(ibv_create_qp(adapter.pd, &bad), error);                                                         \
    } while (0)

CASE(a_qp_may_reach_its_limits_and_no_further)
{
    struct ibv_device_attr limits = device_limits();
    struct ibv_cq *cq = cq_new(1);
    struct ibv_qp_init_attr init = {.send_cq = cq,
                                    .recv_cq = cq,
                                    .cap = {limits.max_qp_wr, limits.max_qp_wr, limits.max_sge, limits.max_sge, 0},
                                    .qp_type = IBV_QPT_RC};
    CHECK_QP_REFUSED(init, cap.max_send_wr, limits.max_qp_wr + 1, EINVAL);
    CHECK_QP_REFUSED(init, cap.max_recv_wr, limits.max_qp_wr + 1, EINVAL);
    CHECK_QP_REFUSED(init, cap.max_send_sge, limits.max_sge + 1, EINVAL);
    CHECK_QP_REFUSED(init, cap.max_recv_sge, limits.max_sge + 1, EINVAL);
    CHECK_QP_REFUSED(init, cap.max_inline_data, UINT32_MAX, EINVAL);
    CHECK_QP_REFUSED(init, send_cq, NULL, EINVAL);
    CHECK_QP_REFUSED(init, recv_cq, NULL, EINVAL);
    CHECK_QP_REFUSED(init, qp_type, IBV_QPT_RAW_PACKET, EOPNOTSUPP);
    CHECK_OK(ibv_destroy_qp(MUST(ibv_create_qp(adapter.pd, &init))));
}

CASE(an_srq_may_reach_its_limits_and_no_further)
{
    struct ibv_device_attr limits = device_limits();
    struct ibv_srq_attr bad[] = {{0, 1, 0}, {limits.max_srq_wr + 1, 1, 0}, {1, limits.max_srq_sge + 1, 0}};
    for (size_t i = 0; i < LENGTH_OF(bad); i++)
        CHECK_REFUSED(ibv_create_srq(adapter.pd, &(struct ibv_srq_init_attr){.attr = bad[i]}), EINVAL);
    CHECK_OK(ibv_destroy_srq(srq_new(limits.max_srq_wr)));
}

CASE(registration_refuses_bad_rights_and_missing_memory)
{
    void *memory = map_memory(REGION_SIZE);
    CHECK_REFUSED(ibv_reg_mr(adapter.pd, memory, REGION_SIZE, IBV_ACCESS_REMOTE_WRITE), EINVAL);
    CHECK_REFUSED(ibv_reg_mr(adapter.pd, memory, REGION_SIZE, IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
    CHECK_REFUSED(ibv_reg_mr(adapter.pd, memory, REGION_SIZE, 1 << 15), EINVAL);
    CHECK_REFUSED(ibv_reg_mr(adapter.pd, memory, SIZE_MAX, 0), EINVAL);
    CHECK_REFUSED(ibv_reg_mr(adapter.pd, NULL, REGION_SIZE, 0), EFAULT);
    CHECK_REFUSED(ibv_reg_dmabuf_mr(adapter.pd, 0, REGION_SIZE, 0, -1, 0), EOPNOTSUPP);
    CHECK_OK(ibv_dereg_mr(MUST(ibv_reg_mr(adapter.pd, memory, REGION_SIZE, IBV_ACCESS_RELAXED_ORDERING))));
}

CASE(an_address_handle_needs_a_global_route_from_a_real_gid)
{
    struct ibv_ah_attr good = address_vector(&adapter, &(struct qp_address){.gid = adapter.gid});
    struct ibv_ah_attr bad[] = {good, good, good};
    bad[0].is_global = 0;
    bad[1].port_num = 2;
    bad[2].grh.sgid_index = 255;
    for (size_t i = 0; i < LENGTH_OF(bad); i++)
        CHECK_REFUSED(ibv_create_ah(adapter.pd, &bad[i]), EINVAL);
    struct ibv_ah *ah = MUST(ibv_create_ah(adapter.pd, &good));
    CHECK_EQUAL(ibv_dealloc_pd(adapter.pd), EBUSY);
    CHECK_OK(ibv_destroy_ah(ah));
    adapter_close(&adapter);
}

CASE(objects_in_use_cannot_be_destroyed)
{
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(adapter.context));
    struct ibv_cq *notifying = MUST(ibv_create_cq(adapter.context, 1, NULL, channel, 0));
    CHECK_EQUAL(ibv_destroy_comp_channel(channel), EBUSY);
    CHECK_OK(ibv_destroy_cq(notifying));
    CHECK_OK(ibv_destroy_comp_channel(channel));

    struct ibv_srq *srq = srq_new(1);
    struct end end = end_with_srq(srq);
    CHECK_EQUAL(ibv_destroy_cq(end.cq), EBUSY);
    CHECK_EQUAL(ibv_destroy_srq(srq), EBUSY);
    CHECK_EQUAL(ibv_dealloc_pd(adapter.pd), EBUSY);
    CHECK_OK(ibv_destroy_qp(end.qp));
    CHECK_OK(ibv_destroy_cq(end.cq));
    CHECK_OK(ibv_destroy_srq(srq));
    CHECK_EQUAL(ibv_dealloc_pd(adapter.pd), EBUSY);
    region_free(end.mr);
    adapter_close(&adapter);
}

CASE(closing_a_device_releases_what_was_left_open)
{
    struct end a, b;
    for (int i = 0; i < 3; i++) {
        ends_new(IBV_QPT_RC, &a, &b);
        ends_check_send(&a, &b);
        CHECK_OK(end_post(&a, IBV_WR_SEND, 1, 1));
        CHECK_OK(ibv_close_device(adapter.context));
        adapter = adapter_open(0);
    }
}

CASE(a_parent_domain_stands_in_for_its_pd)
{
    struct end a = end_new(IBV_QPT_RC), b = end_new(IBV_QPT_RC);
    struct ibv_td *td = MUST(ibv_alloc_td(adapter.context, &(struct ibv_td_init_attr){0}));
    struct ibv_parent_domain_init_attr init = {.pd = adapter.pd, .td = td};
    struct ibv_pd *parent = MUST(ibv_alloc_parent_domain(adapter.context, &init));
    a.qp = qp_new(parent, IBV_QPT_RC, a.cq, DEPTH);
    ends_connect(&a, &b);
    ends_check_send(&a, &b);
    CHECK_EQUAL(ibv_dealloc_td(td), EBUSY);
    CHECK_EQUAL(ibv_dealloc_pd(parent), EBUSY);
    CHECK_OK(ibv_destroy_qp(a.qp));
    CHECK_OK(ibv_dealloc_pd(parent));
    CHECK_OK(ibv_dealloc_td(td));
}

CASE(a_parent_domain_may_allow_unprotected_memory)
{
    enum { ALLOW_CC_UNPROTECTED_ALLOC = 1 << 2, UNKNOWN = 1 << 30 };
    struct ibv_parent_domain_init_attr init = {.pd = adapter.pd, .comp_mask = ALLOW_CC_UNPROTECTED_ALLOC};
    struct ibv_pd *parent = MUST(ibv_alloc_parent_domain(adapter.context, &init));
    struct end a = end_new(IBV_QPT_RC), b = end_new(IBV_QPT_RC);

    a.qp = qp_new(parent, IBV_QPT_RC, a.cq, DEPTH);
    a.mr = region_new(parent, REGION_SIZE, FULL_ACCESS);
    ends_connect(&a, &b);
    ends_check_send(&a, &b);
    init.comp_mask |= UNKNOWN;
    CHECK_REFUSED(ibv_alloc_parent_domain(adapter.context, &init), EINVAL);
}

static struct ibv_xrcd *try_xrcd(int fd, int flags)
{
    struct ibv_xrcd_init_attr init = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, flags};
    return ibv_open_xrcd(adapter.context, &init);
}

static int domain_file(void)
{
    int fd = open(".", O_TMPFILE | O_RDWR, 0600);
    CHECK(fd >= 0);
    return fd;
}

CASE(an_xrc_domain_file_names_one_domain)
{
    int fd = domain_file();
    CHECK(!try_xrcd(fd, 0));
    struct ibv_xrcd *first = MUST(try_xrcd(fd, O_CREAT | O_EXCL)), *second = MUST(try_xrcd(dup(fd), 0));
    CHECK(!try_xrcd(fd, O_CREAT | O_EXCL));

    struct ibv_qp *target = xrc_target_new(first);
    struct ibv_qp_open_attr wanted = {
        .comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
        .qp_num = target->qp_num,
        .xrcd = MUST(try_xrcd(domain_file(), O_CREAT)),
        .qp_type = IBV_QPT_XRC_RECV,
    };
    CHECK_REFUSED(ibv_open_qp(adapter.context, &wanted), EINVAL);
    wanted.xrcd = second;
    struct ibv_qp *opened = MUST(ibv_open_qp(adapter.context, &wanted));
    CHECK_EQUAL(ibv_close_xrcd(first), EBUSY);
    CHECK_OK(ibv_destroy_qp(target));
    CHECK_EQUAL(qp_state(opened), IBV_QPS_RESET);
    CHECK_OK(ibv_destroy_qp(opened));
    CHECK_OK(ibv_close_xrcd(first));
    CHECK_OK(ibv_close_xrcd(second));
}

CASE(a_closed_context_goes_with_the_last_handle_of_its_xrc_target)
{
    int fd = domain_file();
    struct ibv_context *creator = adapter_open(0).context;
    struct ibv_qp_open_attr wanted = {
        .comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
        .qp_num = xrc_target_new(xrcd_open(creator, fd, O_CREAT))->qp_num,
        .xrcd = MUST(try_xrcd(fd, O_CREAT)),
        .qp_type = IBV_QPT_XRC_RECV,
    };
    struct ibv_qp *opened = MUST(ibv_open_qp(adapter.context, &wanted));

    CHECK_OK(ibv_close_device(creator));
    CHECK_EQUAL(qp_state(opened), IBV_QPS_RESET);
    CHECK_OK(ibv_destroy_qp(opened));
    CHECK_OK(ibv_close_xrcd(wanted.xrcd));
    MUST(try_xrcd(fd, O_CREAT | O_EXCL));
}

CASE(two_processes_may_open_one_xrc_domain_file)
{
    int fd = domain_file();
    struct ibv_xrcd *xrcd = MUST(try_xrcd(fd, O_CREAT));
    pid_t child;
    peer_fork(&child);
    if (!child) {
        adapter = adapter_open(0);
        CHECK_OK(ibv_close_xrcd(MUST(try_xrcd(fd, 0))));
        _exit(0);
    }
    peer_join(child);
    CHECK_OK(ibv_close_xrcd(xrcd));
}
