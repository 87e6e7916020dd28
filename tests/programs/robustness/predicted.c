/* Header prediction starts once a connection has worked for a while. Every check must hold then as it did at first. */
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "traffic.h"

enum { WARM_UP = 50, SHORT_SIZE = 8, THREADS = 4, THREAD_ROUNDS = 3000, MANY_QPS = 5000 };

static struct end from, to;

static void exchange(struct end *sender, struct end *receiver, size_t size, uint64_t seed)
{
    pattern_fill(sender->mr->addr, size, seed);
    CHECK_OK(end_receive(receiver, seed, size));
    PERFORM(sender, IBV_WR_SEND, size, IBV_WC_SUCCESS);
    CHECK_EQUAL(EXPECT_COMPLETION(receiver->cq, seed, IBV_WC_SUCCESS).byte_len, size);
    CHECK_PATTERN(receiver->mr->addr, size, seed);
}

static void warm_up(void)
{
    ends_new(IBV_QPT_RC, &from, &to);
    for (unsigned i = 0; i < WARM_UP; i++) {
        exchange(&from, &to, SHORT_SIZE, i);
        PERFORM(&from, IBV_WR_RDMA_WRITE, SHORT_SIZE, IBV_WC_SUCCESS);
    }
}

CASE(short_messages_of_every_size_and_alignment_arrive_whole)
{
    enum { MARGIN = 16, LONGEST = 200 };

    warm_up();
    for (size_t size = 0; size <= LONGEST; size++) {
        for (size_t offset = MARGIN; offset < MARGIN + 8; offset++) {
            enum ibv_wr_opcode opcode = (size + offset / 2) % 4;
            bool takes_receive = opcode != IBV_WR_RDMA_WRITE;
            struct ibv_sge source = region_sge(from.mr, offset % 3, size);
            struct ibv_send_wr request =
                make_request(opcode, 1, &source, from.remote.address + offset, from.remote.rkey);
            request.imm_data = (uint32_t)size;
            request.send_flags |= size <= 64 && offset % 2 ? IBV_SEND_INLINE : 0;
            pattern_fill(region_at(from.mr, offset % 3), size, size + offset);
            memset(to.mr->addr, 0, LONGEST + 3 * MARGIN);
            if (takes_receive)
                CHECK_OK(post_receive(to.qp, 2, region_sge(to.mr, offset, LONGEST)));
            CHECK_OK(post_request(from.qp, request));
            EXPECT_COMPLETION(from.cq, 1, IBV_WC_SUCCESS);
            if (takes_receive) {
                struct ibv_wc wc = EXPECT_COMPLETION(to.cq, 2, IBV_WC_SUCCESS);
                CHECK_EQUAL(wc.opcode, opcode == IBV_WR_RDMA_WRITE_WITH_IMM ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV);
                CHECK_EQUAL(wc.byte_len, size);
                CHECK_EQUAL(wc.wc_flags, opcode == IBV_WR_SEND ? 0 : IBV_WC_WITH_IMM);
                CHECK(opcode == IBV_WR_SEND || wc.imm_data == size);
            }
            CHECK_PATTERN(region_at(to.mr, offset), size, size + offset);
            CHECK(all_bytes_are(to.mr->addr, offset, 0) && all_bytes_are(region_at(to.mr, offset + size), MARGIN, 0));
        }
    }
}

CASE(a_key_that_has_just_worked_is_refused_once_it_has_gone)
{
    for (int side = 0; side < 3; side++) {
        warm_up();
        struct end *loser = side == 0 ? &from : &to;
        struct ibv_mr copy = *loser->mr;
        CHECK_OK(end_receive(&to, 1, SHORT_SIZE));
        CHECK_OK(ibv_dereg_mr(loser->mr));
        loser->mr = &copy;
        pattern_fill(from.mr->addr, SHORT_SIZE, 77);
        memset(to.mr->addr, 0, SHORT_SIZE);
        if (side == 2)
            PERFORM(&from, IBV_WR_RDMA_WRITE, SHORT_SIZE, IBV_WC_REM_ACCESS_ERR);
        else
            PERFORM(&from, IBV_WR_SEND, SHORT_SIZE, side ? IBV_WC_REM_OP_ERR : IBV_WC_LOC_PROT_ERR);
        CHECK(all_bytes_are(to.mr->addr, SHORT_SIZE, 0));
    }
}

CASE(a_short_copy_that_faults_gives_an_error_completion)
{
    static const size_t sizes[] = {3, SHORT_SIZE, 90, 200};

    for (size_t i = 0; i < 3 * LENGTH_OF(sizes); i++) {
        size_t side = i % 3, size = sizes[i / 3];
        warm_up();
        CHECK_OK(end_receive(&to, 1, size));
        CHECK_OK(mprotect((side ? to : from).mr->addr, REGION_SIZE, PROT_NONE));
        if (side == 2)
            PERFORM(&from, IBV_WR_RDMA_WRITE, size, IBV_WC_REM_ACCESS_ERR);
        else
            PERFORM(&from, IBV_WR_SEND, size, side ? IBV_WC_REM_OP_ERR : IBV_WC_LOC_PROT_ERR);
    }
}

CASE(a_warm_connection_still_checks_lengths_ranges_and_rights)
{
    warm_up();
    CHECK_OK(end_receive(&to, 1, SHORT_SIZE - 1));
    PERFORM(&from, IBV_WR_SEND, SHORT_SIZE, IBV_WC_REM_INV_REQ_ERR);
    EXPECT_COMPLETION(to.cq, 1, IBV_WC_LOC_LEN_ERR);

    warm_up();
    from.remote.address += REGION_SIZE - SHORT_SIZE + 1;
    PERFORM(&from, IBV_WR_RDMA_WRITE, SHORT_SIZE, IBV_WC_REM_ACCESS_ERR);

    warm_up();
    CHECK_OK(
        ibv_modify_qp(to.qp, &(struct ibv_qp_attr){.qp_access_flags = IBV_ACCESS_REMOTE_READ}, IBV_QP_ACCESS_FLAGS));
    CHECK_OK(end_post(&from, IBV_WR_RDMA_WRITE, 1, SHORT_SIZE));
    CHECK(next_completion(from.cq).status != IBV_WC_SUCCESS);

    warm_up();
    qp_move(to.qp, IBV_QPS_ERR);
    PERFORM(&from, IBV_WR_RDMA_WRITE, SHORT_SIZE, IBV_WC_RETRY_EXC_ERR);
}

CASE(a_warm_connection_waits_for_a_late_receive)
{
    warm_up();
    pattern_fill(from.mr->addr, SHORT_SIZE, 5);
    for (uint64_t id = 0; id < 3; id++)
        CHECK_OK(end_post(&from, IBV_WR_SEND, id, SHORT_SIZE));
    CHECK(stays_empty(from.cq, QUIET_SECONDS));
    for (uint64_t id = 0; id < 3; id++) {
        CHECK_OK(end_receive(&to, id, SHORT_SIZE));
        EXPECT_COMPLETION(to.cq, id, IBV_WC_SUCCESS);
        EXPECT_COMPLETION(from.cq, id, IBV_WC_SUCCESS);
    }
    exchange(&from, &to, SHORT_SIZE, 6);
}

/* Mostly short messages, and among them some for the general path. */
static void *exchange_many(void *argument)
{
    struct end *ends = argument;

    for (unsigned i = 0; i < THREAD_ROUNDS; i++)
        exchange(&ends[i % 2], &ends[1 - i % 2], i % 97 ? 1 + i % 64 : MESSAGE_SIZE, ends->qp->qp_num + i);
    return NULL;
}

CASE(threads_with_cqs_of_their_own_work_while_qps_come_and_go)
{
    static struct end ends[THREADS][2];
    pthread_t threads[THREADS];

    for (unsigned i = 0; i < THREADS; i++) {
        ends_new(IBV_QPT_RC, &ends[i][0], &ends[i][1]);
        CHECK_OK(pthread_create(&threads[i], NULL, exchange_many, ends[i]));
    }
    for (unsigned i = 0; i < 20; i++) {
        warm_up();
        end_free(&from);
        end_free(&to);
    }
    for (unsigned i = 0; i < THREADS; i++)
        CHECK_OK(pthread_join(threads[i], NULL));
}

CASE(a_second_cq_takes_more_qps_than_its_shard_has_numbers)
{
    struct ibv_cq *cq = cq_new(DEPTH);

    warm_up();
    for (unsigned i = 0; i < MANY_QPS; i++)
        qp_new(adapter.pd, IBV_QPT_RC, cq, 1);
    struct end last = {.cq = cq, .qp = qp_new(adapter.pd, IBV_QPT_RC, cq, DEPTH), .mr = from.mr};
    struct end other = end_new(IBV_QPT_RC);
    ends_connect(&last, &other);
    for (unsigned i = 0; i < WARM_UP; i++)
        exchange(&other, &last, SHORT_SIZE, i);
}
