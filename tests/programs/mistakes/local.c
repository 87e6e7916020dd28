/* Mistakes within one process: verbs that are refused, and what only --check finds. */
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "mistakes.h"

static struct ibv_qp *try_qp(struct end *end, enum ibv_qp_type type, struct ibv_qp_cap cap)
{
    return ibv_create_qp(end->adapter.pd, &(struct ibv_qp_init_attr){
                                              .send_cq = end->cq, .recv_cq = end->cq, .cap = cap, .qp_type = type});
}

/* From the start of the region to its second half. */
static int post_write(struct end *end, unsigned flags)
{
    struct ibv_sge sge = region_sge(end->mr, 0, 64);
    struct ibv_send_wr request =
        make_request(IBV_WR_RDMA_WRITE, WR_ID, &sge, sge.addr + BUFFER_SIZE / 2, end->mr->rkey);
    request.send_flags = flags;
    return post_request(end->qp, request);
}

static void oversized_qp(struct end *end)
{
    CHECK_REFUSED(try_qp(end, IBV_QPT_RC, (struct ibv_qp_cap){.max_send_wr = 100000}), EINVAL);
}

static void oversized_inline(struct end *end)
{
    CHECK_REFUSED(try_qp(end, IBV_QPT_RC, (struct ibv_qp_cap){.max_inline_data = 4096}), EINVAL);
}

static void full_send_queue(struct end *end)
{
    for (int i = 0; i < 3 * DEPTH; i++)
        CHECK_EQUAL(post_write(end, 0), i < DEPTH ? 0 : ENOMEM);
}

static void unmapped_region(struct end *end)
{
    void *memory = map_memory(BUFFER_SIZE);
    CHECK_OK(munmap(memory, BUFFER_SIZE));
    CHECK_REFUSED(ibv_reg_mr(end->adapter.pd, memory, BUFFER_SIZE, FULL_ACCESS), EFAULT);
}

static void no_grh(struct end *end)
{
    CHECK_REFUSED(ibv_create_ah(end->adapter.pd, &(struct ibv_ah_attr){.dlid = 1, .port_num = 1}), EINVAL);
}

static void missing_attribute(struct end *end)
{
    int mask = IBV_QP_STATE | qp_required_mask(IBV_QPT_RC, IBV_QPS_RTR);

    qp_move(end->qp, IBV_QPS_RESET);
    qp_raise(end->qp, end->attributes, IBV_QPS_INIT);
    end->attributes.qp_state = IBV_QPS_RTR;
    CHECK_EQUAL(ibv_modify_qp(end->qp, &end->attributes, mask & ~IBV_QP_MIN_RNR_TIMER), EINVAL);
}

static void unacknowledged_event(struct end *end)
{
    struct ibv_async_event event;

    CHECK_OK(ibv_modify_qp(end->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1},
                           IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
    CHECK_OK(ibv_get_async_event(end->adapter.context, &event));
}

static void repeated_refusal(struct end *end)
{
    for (int i = 0; i < 1000; i++)
        no_grh(end);
    oversized_qp(end);
}

static void fatal_probe(struct end *end)
{
    CHECK_REFUSED(try_qp(end, IBV_QPT_RAW_PACKET, (struct ibv_qp_cap){0}), EOPNOTSUPP);
    exit(3);
}

/* Correct: a search for the inline limit, and a question about a feature. */
static void probes(struct end *end)
{
    struct ibv_qp *qp;
    for (uint32_t size = 1 << 16; !(qp = try_qp(end, IBV_QPT_RC, (struct ibv_qp_cap){.max_inline_data = size}));)
        size /= 2;
    CHECK_OK(ibv_destroy_qp(qp));
    CHECK_REFUSED(try_qp(end, IBV_QPT_RAW_PACKET, (struct ibv_qp_cap){0}), EOPNOTSUPP);
}

/* Posts a WRITE from `source` through a second QP. */
static struct ibv_qp *write_from(struct end *end, const struct ibv_mr *source)
{
    struct ibv_qp *qp = qp_new(end->adapter.pd, IBV_QPT_RC, end->cq, DEPTH);
    struct qp_address ours = qp_address(&end->adapter, qp), theirs = qp_address(&end->adapter, end->qp);
    struct ibv_sge sge = region_sge(source, 0, 64);

    qp_move(end->qp, IBV_QPS_RESET);
    qp_connect(&end->adapter, end->qp, &ours);
    qp_connect(&end->adapter, qp, &theirs);
    CHECK_OK(
        post_request(qp, make_request(IBV_WR_RDMA_WRITE, WR_ID, &sge, (uintptr_t)end->mr->addr + 64, end->mr->rkey)));
    return qp;
}

static void changed_buffer(struct end *end)
{
    struct ibv_qp *qp = write_from(end, end->mr);
    *region_at(end->mr, 63) = 1;
    EXPECT_COMPLETION(end->cq, WR_ID, IBV_WC_SUCCESS);
    CHECK_OK(ibv_destroy_qp(qp));
}

static void deregistered_send(struct end *end)
{
    struct ibv_mr *mr = region_new(end->adapter.pd, BUFFER_SIZE, FULL_ACCESS);
    struct ibv_qp *qp = write_from(end, mr);
    region_free(mr);
    CHECK_OK(ibv_destroy_qp(qp));
}

static void deregistered_receive(struct end *end)
{
    CHECK_OK(post_receive(end->qp, 3, region_sge(end->mr, 0, 64)));
    region_free(end->mr);
    end->mr = NULL;
}

static void overlapping_receives(struct end *end)
{
    CHECK_OK(post_receive(end->qp, 1, region_sge(end->mr, 0, 1024)));
    CHECK_OK(post_receive(end->qp, 2, region_sge(end->mr, 1000, 1024)));
}

static void shared_buffer(struct end *end)
{
    struct ibv_srq *srq = MUST(ibv_create_srq(end->adapter.pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1, 0}}));
    for (int id = 0; id < DEPTH; id++)
        CHECK_OK(post_srq_receive(srq, id, region_sge(end->mr, 0, 64)));
    CHECK_OK(ibv_destroy_srq(srq));
}

static void all_unsignalled(struct end *end)
{
    for (int i = 0; i < DEPTH; i++)
        CHECK_OK(post_write(end, 0));
}

static void leak(struct end *end)
{
    for (int i = 0; i < 3; i++)
        MUST(ibv_alloc_pd(end->adapter.context));
}

static void leave_everything(struct end *end)
{
    CHECK_OK(ibv_destroy_qp(end->qp));
    printf("still in the buffer");
    exit(0);
}

static void leave_at_once(struct end *end)
{
    overlapping_receives(end);
    _exit(0);
}

static void fail_after_finding(struct end *end)
{
    overlapping_receives(end);
    exit(3);
}

/* The child answers neither for its parent's objects nor for its findings. */
static void forked_child(struct end *end)
{
    overlapping_receives(end);
    pid_t child = fork();
    if (child == 0)
        exit(0);
    peer_join(child);
}

static void unset_keys_among_many(struct end *end)
{
    struct ibv_sge sge = {(uintptr_t)end->mr->addr, 64, 0};

    for (int i = 0; i < 5000; i++)
        MUST(ibv_reg_mr(end->adapter.pd, end->mr->addr, 1, 0));
    for (int i = 0; i < 100; i++) {
        CHECK_OK(post_request(end->qp, make_request(IBV_WR_SEND, WR_ID, &sge, 0, 0)));
        EXPECT_COMPLETION(end->cq, WR_ID, IBV_WC_LOC_PROT_ERR);
        qp_move(end->qp, IBV_QPS_RESET);
        end_connect(end);
    }
    exit(0);
}

/* The request fails within the call, and the program may leave without polling. */
static void post_unset_key(struct end *end)
{
    struct ibv_sge sge = {(uintptr_t)end->mr->addr, 64, 0};

    CHECK_OK(post_request(end->qp, make_request(IBV_WR_SEND, WR_ID, &sge, 0, 0)));
    CHECK_EQUAL(qp_state(end->qp), IBV_QPS_ERR);
}

static void error_then_exit(struct end *end)
{
    post_unset_key(end);
    exit(3);
}

static void error_then_exit_at_once(struct end *end)
{
    post_unset_key(end);
    _exit(3);
}

static void error_then_abort(struct end *end)
{
    CHECK_OK(prctl(PR_SET_DUMPABLE, 0L));
    post_unset_key(end);
    abort();
}

static void error_then_kill(struct end *end)
{
    post_unset_key(end);
    EXPECT_COMPLETION(end->cq, WR_ID, IBV_WC_LOC_PROT_ERR);
    raise(SIGKILL);
}

const struct mistake local_mistakes[] = {
    {"oversized-qp", oversized_qp, IBV_QPT_RC, true},
    {"oversized-inline", oversized_inline, IBV_QPT_RC, true},
    {"full-send-queue", full_send_queue, IBV_QPT_RC, true},
    {"unmapped-region", unmapped_region, IBV_QPT_RC, true},
    {"no-grh", no_grh, IBV_QPT_RC, true},
    {"missing-attribute", missing_attribute, IBV_QPT_RC, true},
    {"unacknowledged-event", unacknowledged_event, IBV_QPT_RC, true},
    {"repeated-refusal", repeated_refusal, IBV_QPT_RC, true},
    {"fatal-probe", fatal_probe, IBV_QPT_RC, true},
    {"probes", probes, IBV_QPT_RC, true},
    {"changed-buffer", changed_buffer, IBV_QPT_RC, true},
    {"deregistered-send", deregistered_send, IBV_QPT_RC, true},
    {"deregistered-receive", deregistered_receive, IBV_QPT_RC, true},
    {"overlapping-receives", overlapping_receives, IBV_QPT_RC, true},
    {"shared-buffer", shared_buffer, IBV_QPT_RC, true},
    {"all-unsignalled", all_unsignalled, IBV_QPT_RC, true},
    {"leak", leak, IBV_QPT_RC, true},
    {"leave-everything", leave_everything, IBV_QPT_RC, true},
    {"leave-at-once", leave_at_once, IBV_QPT_RC, true},
    {"fail-after-finding", fail_after_finding, IBV_QPT_RC, true},
    {"forked-child", forked_child, IBV_QPT_RC, true},
    {"unset-keys-among-many", unset_keys_among_many, IBV_QPT_RC, true},
    {"error-then-exit", error_then_exit, IBV_QPT_RC, true},
    {"error-then-exit-at-once", error_then_exit_at_once, IBV_QPT_RC, true},
    {"error-then-abort", error_then_abort, IBV_QPT_RC, true},
    {"error-then-kill", error_then_kill, IBV_QPT_RC, true},
    {0},
};
