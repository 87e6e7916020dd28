/* Work queues, completion queues and shared receive queues. */
#include <fcntl.h>

#include "case.h"

static struct ibv_qp_cap capacity(struct ibv_qp *qp)
{
    struct ibv_qp_init_attr init;
    CHECK_OK(ibv_query_qp(qp, &(struct ibv_qp_attr){0}, IBV_QP_CAP, &init));
    return init.cap;
}

/* An RC end whose completions go to `cq`. */
static struct end end_on(struct ibv_cq *cq, unsigned depth)
{
    return (struct end){
        cq, qp_new(adapter.pd, IBV_QPT_RC, cq, depth), region_new(adapter.pd, REGION_SIZE, FULL_ACCESS), {0}};
}

CASE(a_full_receive_queue_refuses_and_names_the_request)
{
    struct end a, b;
    ends_new(IBV_QPT_RC, &a, &b);
    for (unsigned i = 1; i < capacity(b.qp).max_recv_wr; i++)
        CHECK_OK(end_receive(&b, i, 1));
    struct ibv_recv_wr second = {0}, first = {.next = &second}, *refused = NULL;
    CHECK_EQUAL(ibv_post_recv(b.qp, &first, &refused), ENOMEM);
    CHECK(refused == &second);
    PERFORM(&a, IBV_WR_SEND, 1, IBV_WC_SUCCESS);
    EXPECT_COMPLETION(b.cq, 1, IBV_WC_SUCCESS);
    CHECK_OK(end_receive(&b, 0, 1));
}

CASE(a_send_slot_is_free_only_once_its_completion_is_polled)
{
    struct end a, b;
    ends_new(IBV_QPT_RC, &a, &b);
    unsigned depth = capacity(a.qp).max_send_wr;
    for (unsigned i = 0; i < depth; i++)
        CHECK_OK(end_post(&a, IBV_WR_RDMA_WRITE, i, 1));
    CHECK(stays_empty(b.cq, QUIET_SECONDS));
    CHECK_EQUAL(end_post(&a, IBV_WR_RDMA_WRITE, depth, 1), ENOMEM);
    EXPECT_COMPLETION(a.cq, 0, IBV_WC_SUCCESS);
    CHECK_OK(end_post(&a, IBV_WR_RDMA_WRITE, depth, 1));
    CHECK_EQUAL(end_post(&a, IBV_WR_RDMA_WRITE, depth, 1), ENOMEM);
}

CASE(unsignalled_sends_hold_their_slots_until_a_later_completion)
{
    struct end a, b;
    ends_new(IBV_QPT_RC, &a, &b);
    struct ibv_send_wr unsignalled = {.opcode = IBV_WR_RDMA_WRITE};
    unsigned depth = capacity(a.qp).max_send_wr;
    for (unsigned i = 1; i < depth; i++)
        CHECK_OK(post_request(a.qp, unsignalled));
    PERFORM(&a, IBV_WR_RDMA_WRITE, 1, IBV_WC_SUCCESS);
    for (unsigned i = 0; i < depth; i++)
        CHECK_OK(post_request(a.qp, unsignalled));
    CHECK(stays_empty(a.cq, QUIET_SECONDS));
    CHECK_EQUAL(post_request(a.qp, unsignalled), ENOMEM);
}

CASE(sq_sig_all_signals_every_request)
{
    struct end a = end_new(IBV_QPT_RC), b = end_new(IBV_QPT_RC);
    struct ibv_qp_init_attr init = {
        .send_cq = a.cq, .recv_cq = a.cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
    a.qp = MUST(ibv_create_qp(adapter.pd, &init));
    ends_connect(&a, &b);
    CHECK_OK(post_request(a.qp, (struct ibv_send_wr){.wr_id = 1, .opcode = IBV_WR_RDMA_WRITE}));
    EXPECT_COMPLETION(a.cq, 1, IBV_WC_SUCCESS);
}

CASE(a_list_is_posted_up_to_its_first_bad_request)
{
    struct end a, b;
    ends_new(IBV_QPT_RC, &a, &b);
    struct ibv_sge sges[256] = {region_sge(a.mr, 0, capacity(a.qp).max_inline_data + 1)};
    struct ibv_send_wr good = make_request(IBV_WR_RDMA_WRITE, 1, NULL, 0, 0), *refused;
    struct ibv_send_wr bad[] = {
        {.opcode = IBV_WR_SEND, .sg_list = sges, .num_sge = capacity(a.qp).max_send_sge + 1},
        {.opcode = IBV_WR_SEND, .sg_list = sges, .num_sge = 1, .send_flags = IBV_SEND_INLINE},
        {.opcode = IBV_WR_TSO},
        {.opcode = 1000},
    };
    for (size_t i = 0; i < LENGTH_OF(bad); i++) {
        good.next = &bad[i];
        int result = ibv_post_send(a.qp, &good, &refused);
        CHECK(result == EINVAL || result == ENOMEM); /* adapters differ */
        CHECK(refused == &bad[i]);
        EXPECT_COMPLETION(a.cq, 1, IBV_WC_SUCCESS);
    }
    ends_check_send(&a, &b);
}

CASE(a_service_refuses_operations_that_it_lacks)
{
    struct end a, b;
    ends_new(IBV_QPT_UC, &a, &b);
    CHECK_EQUAL(end_post(&a, IBV_WR_RDMA_READ, 1, 8), EINVAL);
    CHECK_EQUAL(end_post(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 8), EINVAL);
    ends_new(IBV_QPT_UD, &a, &b);
    CHECK_EQUAL(end_post(&a, IBV_WR_RDMA_WRITE, 1, 8), EINVAL);
}

CASE(an_aborted_or_failed_builder_batch_posts_nothing)
{
    struct end a = end_new(IBV_QPT_RC), b = end_new(IBV_QPT_RC);
    a.qp = builder_qp_new(adapter.pd, a.cq, DEPTH, IBV_QP_EX_WITH_RDMA_WRITE);
    ends_connect(&a, &b);
    struct ibv_qp_ex *qp = MUST(ibv_qp_to_qp_ex(a.qp));
    for (unsigned count = 1; count <= 2; count++) {
        ibv_wr_start(qp);
        qp->wr_flags = IBV_SEND_SIGNALED;
        for (unsigned i = 0; i < count * capacity(a.qp).max_send_wr; i++) {
            ibv_wr_rdma_write(qp, a.remote.rkey, a.remote.address);
            ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.mr->addr, 1);
        }
        if (count == 1)
            ibv_wr_abort(qp);
        else
            CHECK_EQUAL(ibv_wr_complete(qp), ENOMEM);
        CHECK(stays_empty(a.cq, QUIET_SECONDS));
    }
    ends_check_send(&a, &b);
}

CASE(overrunning_a_cq_raises_cq_err_and_fails_its_qp)
{
    struct ibv_cq *cq = cq_new(2);
    struct end a = end_on(cq, cq->cqe + 2), b = end_new(IBV_QPT_RC);
    ends_connect(&a, &b);
    for (int i = 0; i < cq->cqe + 2; i++)
        CHECK_OK(end_post(&a, IBV_WR_RDMA_WRITE, i, 1));
    CHECK(EXPECT_EVENT(IBV_EVENT_CQ_ERR).element.cq == cq);
    CHECK(EXPECT_EVENT(IBV_EVENT_QP_FATAL).element.qp == a.qp);
    CHECK_EQUAL(qp_state(a.qp), IBV_QPS_ERR);
}

static void add_completions(struct end *end, int first, int count)
{
    for (int i = first; i < first + count; i++)
        CHECK_OK(end_receive(end, i, 1));
}

CASE(a_long_cq_loses_only_the_completions_of_qps_that_are_destroyed_or_reset)
{
    enum { QPS = 6, EACH = 200 };
    struct ibv_cq *cq = cq_new(QPS * EACH);
    struct end ends[QPS];
    struct ibv_wc completion;

    for (int i = 0; i < QPS; i++) {
        ends[i] = end_on(cq, 1);
        qp_raise(ends[i].qp, end_aim(&ends[i], &ends[i]), IBV_QPS_INIT);
        qp_move(ends[i].qp, IBV_QPS_ERR);
    }
    for (int i = 0; i < QPS * EACH; i++)
        add_completions(&ends[i % QPS], i, 1);
    CHECK_OK(ibv_destroy_qp(ends[0].qp));
    qp_move(ends[2].qp, IBV_QPS_RESET);
    qp_raise(ends[2].qp, end_aim(&ends[2], &ends[2]), IBV_QPS_INIT);
    qp_move(ends[2].qp, IBV_QPS_ERR);
    add_completions(&ends[2], QPS * EACH, 1);
    CHECK_OK(ibv_destroy_qp(ends[4].qp));

    for (int i = 1; i < QPS * EACH; i += 2)
        EXPECT_COMPLETION(cq, i, IBV_WC_WR_FLUSH_ERR);
    EXPECT_COMPLETION(cq, QPS * EACH, IBV_WC_WR_FLUSH_ERR);
    CHECK_EQUAL(ibv_poll_cq(cq, 1, &completion), 0);
}

CASE(resizing_a_cq_keeps_its_completions)
{
    struct end end = end_on(cq_new(8), 64);
    qp_raise(end.qp, end_aim(&end, &end), IBV_QPS_INIT);
    qp_move(end.qp, IBV_QPS_ERR);
    add_completions(&end, 0, 6);
    for (int i = 0; i < 6; i++)
        EXPECT_COMPLETION(end.cq, i, IBV_WC_WR_FLUSH_ERR);
    add_completions(&end, 0, 8);
    CHECK_EQUAL(ibv_resize_cq(end.cq, 2), EINVAL);
    CHECK_EQUAL(ibv_resize_cq(end.cq, device_limits().max_cqe + 1), EINVAL);
    CHECK_OK(ibv_resize_cq(end.cq, 40));
    CHECK(end.cq->cqe >= 40);
    add_completions(&end, 8, 32);
    for (int i = 0; i < 40; i++)
        EXPECT_COMPLETION(end.cq, i, IBV_WC_WR_FLUSH_ERR);
    EXPECT_NO_EVENT();
}

CASE(resetting_or_destroying_a_qp_removes_only_its_completions)
{
    struct ibv_cq *cq = cq_new(4 * DEPTH);
    struct end ends[3];
    for (int i = 0; i < 3; i++) {
        ends[i] = end_on(cq, DEPTH);
        qp_raise(ends[i].qp, end_aim(&ends[i], &ends[i]), IBV_QPS_INIT);
        qp_move(ends[i].qp, IBV_QPS_ERR);
    }
    for (int id = 0; id < 6; id++)
        CHECK_OK(end_receive(&ends[id % 3], id, 1));
    qp_move(ends[0].qp, IBV_QPS_RESET);
    CHECK_OK(ibv_destroy_qp(ends[2].qp));
    EXPECT_COMPLETION(cq, 1, IBV_WC_WR_FLUSH_ERR);
    EXPECT_COMPLETION(cq, 4, IBV_WC_WR_FLUSH_ERR);
    CHECK(stays_empty(cq, QUIET_SECONDS));
}

static void send_to(struct end *from, struct end *to, unsigned flags)
{
    CHECK_OK(end_receive(to, 1, 1));
    CHECK_OK(
        post_request(from->qp, (struct ibv_send_wr){.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED | flags}));
    EXPECT_COMPLETION(from->cq, 0, IBV_WC_SUCCESS);
    EXPECT_COMPLETION(to->cq, 1, IBV_WC_SUCCESS);
}

CASE(arming_a_cq_gives_one_event_for_the_kind_asked)
{
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(adapter.context));
    struct end a = end_new(IBV_QPT_RC), b = end_on(MUST(ibv_create_cq(adapter.context, DEPTH, &a, channel, 0)), DEPTH);
    ends_connect(&a, &b);
    send_to(&a, &b, IBV_SEND_SOLICITED);
    CHECK_OK(ibv_req_notify_cq(b.cq, 1));
    send_to(&a, &b, 0);
    CHECK(!readable_within(channel->fd, 0));
    send_to(&a, &b, IBV_SEND_SOLICITED);
    CHECK(next_cq_event(channel) == b.cq);

    CHECK_OK(ibv_req_notify_cq(b.cq, 0));
    send_to(&a, &b, 0);
    send_to(&a, &b, 0);
    CHECK(next_cq_event(channel) == b.cq);
    CHECK(!readable_within(channel->fd, 0));

    /* An error counts as solicited. */
    CHECK_OK(ibv_req_notify_cq(b.cq, 1));
    CHECK_OK(end_receive(&b, 1, 1));
    qp_move(b.qp, IBV_QPS_ERR);
    CHECK(next_cq_event(channel) == b.cq);
}

CASE(event_descriptors_honour_o_nonblock)
{
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(adapter.context));
    CHECK_OK(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
    CHECK(ibv_get_cq_event(channel, &(struct ibv_cq *){0}, &(void *){0}) == -1 && errno == EAGAIN);
    CHECK_OK(fcntl(adapter.context->async_fd, F_SETFL, O_NONBLOCK));
    CHECK(ibv_get_async_event(adapter.context, &(struct ibv_async_event){0}) == -1 && errno == EAGAIN);
}

CASE(destroying_an_object_withdraws_its_unread_events)
{
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(adapter.context));
    struct end end = end_on(MUST(ibv_create_cq(adapter.context, DEPTH, NULL, channel, 0)), DEPTH);
    qp_raise(end.qp, end_aim(&end, &end), IBV_QPS_RTS);
    CHECK_OK(ibv_req_notify_cq(end.cq, 0));
    end.remote.rkey ^= UNKNOWN_KEY_BITS;
    CHECK_OK(end_post(&end, IBV_WR_RDMA_WRITE, 1, 1));
    CHECK(readable_within(channel->fd, TIMEOUT_SECONDS * 1000));
    CHECK(readable_within(adapter.context->async_fd, TIMEOUT_SECONDS * 1000));
    CHECK_OK(ibv_destroy_qp(end.qp));
    CHECK_OK(ibv_destroy_cq(end.cq));
    CHECK(!readable_within(channel->fd, 0));
    EXPECT_NO_EVENT();
}

CASE(an_extended_cq_reports_fields_and_timestamps)
{
    struct ibv_cq_init_attr_ex init = {.cqe = DEPTH,
                                       .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_QP_NUM |
                                                   IBV_WC_EX_WITH_COMPLETION_TIMESTAMP};
    struct ibv_cq_ex *cq = MUST(ibv_create_cq_ex(adapter.context, &init));
    struct end a = end_new(IBV_QPT_RC), b = end_on(ibv_cq_ex_to_cq(cq), DEPTH);
    ends_connect(&a, &b);
    CHECK_EQUAL(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}), ENOENT);
    for (int i = 1; i <= 2; i++) {
        CHECK_OK(end_receive(&b, i, MESSAGE_SIZE));
        PERFORM(&a, IBV_WR_SEND, i, IBV_WC_SUCCESS);
    }
    CHECK_OK(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}));
    CHECK(cq->wr_id == 1 && cq->status == IBV_WC_SUCCESS && ibv_wc_read_opcode(cq) == IBV_WC_RECV);
    CHECK(ibv_wc_read_byte_len(cq) == 1 && ibv_wc_read_qp_num(cq) == b.qp->qp_num);
    uint64_t first = ibv_wc_read_completion_ts(cq);
    CHECK_OK(ibv_next_poll(cq));
    CHECK(cq->wr_id == 2 && ibv_wc_read_byte_len(cq) == 2 && first && ibv_wc_read_completion_ts(cq) > first);
    CHECK_EQUAL(ibv_next_poll(cq), ENOENT);
    ibv_end_poll(cq);
}

static struct ibv_srq_attr srq_attributes(struct ibv_srq *srq)
{
    struct ibv_srq_attr attributes;
    CHECK_OK(ibv_query_srq(srq, &attributes));
    return attributes;
}

CASE(an_srq_reports_falling_below_its_limit_once)
{
    struct ibv_srq *srq = srq_new(DEPTH);
    struct end a = end_new(IBV_QPT_RC), b = end_with_srq(srq);
    ends_connect(&a, &b);
    add_completions(&b, 0, 4);
    CHECK_OK(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 3}, IBV_SRQ_LIMIT));
    CHECK_EQUAL(srq_attributes(srq).srq_limit, 3);
    PERFORM(&a, IBV_WR_SEND, 1, IBV_WC_SUCCESS);
    EXPECT_NO_EVENT();
    PERFORM(&a, IBV_WR_SEND, 1, IBV_WC_SUCCESS);
    CHECK(EXPECT_EVENT(IBV_EVENT_SRQ_LIMIT_REACHED).element.srq == srq);
    CHECK_EQUAL(srq_attributes(srq).srq_limit, 0);
    PERFORM(&a, IBV_WR_SEND, 1, IBV_WC_SUCCESS);
    EXPECT_NO_EVENT();
}

CASE(a_full_srq_refuses_and_its_qps_have_no_queue_of_their_own)
{
    struct ibv_srq *srq = srq_new(DEPTH);
    struct end end = end_with_srq(srq);
    qp_raise(end.qp, end_aim(&end, &end), IBV_QPS_INIT);
    CHECK_EQUAL(post_receive(end.qp, 1, region_sge(end.mr, 0, 1)), EINVAL);
    unsigned depth = srq_attributes(srq).max_wr;
    add_completions(&end, 0, depth);
    CHECK_EQUAL(end_receive(&end, 0, 1), ENOMEM);
    CHECK_EQUAL(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = depth + 1}, IBV_SRQ_LIMIT), EINVAL);
}

CASE(a_failed_qp_reports_its_last_wqe_and_leaves_the_srq_alone)
{
    struct ibv_srq *srq = srq_new(DEPTH);
    struct end a = end_new(IBV_QPT_RC), b = end_with_srq(srq), failing = end_with_srq(srq);
    ends_connect(&a, &b);
    ends_connect(&failing, &(struct end){0, qp_new(adapter.pd, IBV_QPT_RC, a.cq, 1), a.mr, {0}});
    CHECK_OK(end_receive(&b, 1, 1));
    qp_move(failing.qp, IBV_QPS_ERR);
    CHECK(EXPECT_EVENT(IBV_EVENT_QP_LAST_WQE_REACHED).element.qp == failing.qp);
    CHECK(stays_empty(failing.cq, QUIET_SECONDS));
    PERFORM(&a, IBV_WR_SEND, 1, IBV_WC_SUCCESS);
    CHECK_EQUAL(EXPECT_COMPLETION(b.cq, 1, IBV_WC_SUCCESS).qp_num, b.qp->qp_num);
}
