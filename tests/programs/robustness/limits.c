/* Each limit that ibv_query_device reports can be reached, and no further. */
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "traffic.h"

static size_t resident_bytes(void)
{
    char text[128] = "", *second;
    int file = open("/proc/self/statm", O_RDONLY);
    CHECK(read(file, text, sizeof text - 1) > 0);
    close(file);
    strtoull(text, &second, 10);
    return strtoull(second, NULL, 10) * (size_t)getpagesize();
}

/* Makes `count` objects. One more must be refused until one of them has gone. */
#define CHECK_LIMIT(count, make, destroy)                                                                              \
    do {                                                                                                               \
        for (int left = (count); left > 1; left--)                                                                     \
            MUST(make);                                                                                                \
        __auto_type last = MUST(make);                                                                                 \
        CHECK_REFUSED(make, ENOMEM);                                                                                   \
        CHECK_OK(destroy(last));                                                                                       \
        MUST(make);                                                                                                    \
    } while (0)

CASE(every_qp_of_the_limit_works_and_an_idle_one_is_small)
{
    int count = device_limits().max_qp;
    struct end end = {.cq = cq_new(16), .mr = region_new(adapter.pd, REGION_SIZE, FULL_ACCESS)};
    struct ibv_qp **qps = map_memory(count * sizeof(struct ibv_qp *));
    struct ibv_qp_init_attr init = {NULL, end.cq, end.cq, .cap = {16, 16, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    size_t before = resident_bytes();

    CHECK(count >= 16000);
    for (int i = 0; i < count; i++)
        qps[i] = MUST(ibv_create_qp(adapter.pd, &init));
    CHECK_REFUSED(ibv_create_qp(adapter.pd, &init), ENOMEM);
    for (int i = 0; i < count; i++) {
        struct qp_address other = qp_address(&adapter, qps[i ^ 1]);
        qp_connect(&adapter, qps[i], &other);
    }
    for (int i = 0; i < count; i++) {
        struct ibv_sge one = region_sge(end.mr, 8, 8);
        struct ibv_send_wr add = make_request(IBV_WR_ATOMIC_FETCH_AND_ADD, i, &one, one.addr - 8, end.mr->rkey);
        add.wr.atomic.compare_add = 1;
        CHECK_OK(post_request(qps[i], add));
        EXPECT_COMPLETION(end.cq, i, IBV_WC_SUCCESS);
    }
    CHECK_EQUAL(*(uint64_t *)end.mr->addr, count);
    size_t each = (resident_bytes() - before) / count;
    printf("%zu bytes a QP\n", each);
    CHECK(each < 16 << 10);
    CHECK_OK(ibv_destroy_qp(qps[0]));
    MUST(ibv_create_qp(adapter.pd, &init));
}

CASE(regions_and_windows_reach_their_limits_together)
{
    struct ibv_device_attr limits = device_limits();
    struct end a, b;

    ends_new(IBV_QPT_RC, &a, &b);
    CHECK(limits.max_mr >= 1000000);
    CHECK_LIMIT(limits.max_mw, ibv_alloc_mw(adapter.pd, IBV_MW_TYPE_1), ibv_dealloc_mw);
    /* On-demand regions are the same in the table, and take no system call. */
    CHECK_LIMIT(limits.max_mr - 2, b.mr = ibv_reg_mr(adapter.pd, a.mr->addr, 1, IBV_ACCESS_ON_DEMAND), ibv_dereg_mr);
    CHECK_OK(ibv_dereg_mr(b.mr));
    b.mr = region_new(adapter.pd, REGION_SIZE, FULL_ACCESS);
    end_aim(&a, &b);
    use_target(&a);
    CHECK_PATTERN(b.mr->addr, MESSAGE_SIZE, 1);
}

CASE(domains_queues_and_address_handles_reach_their_limits)
{
    struct ibv_device_attr limits = device_limits();
    struct ibv_ah_attr address = address_vector(&adapter, &(struct qp_address){.gid = adapter.gid});

    CHECK_LIMIT(limits.max_pd - 1, ibv_alloc_pd(adapter.context), ibv_dealloc_pd);
    CHECK_LIMIT(limits.max_cq, ibv_create_cq(adapter.context, 1, NULL, NULL, 0), ibv_destroy_cq);
    CHECK_LIMIT(limits.max_srq, ibv_create_srq(adapter.pd, &(struct ibv_srq_init_attr){.attr = {1, 1, 0}}),
                ibv_destroy_srq);
    CHECK_LIMIT(limits.max_ah, ibv_create_ah(adapter.pd, &address), ibv_destroy_ah);
}

CASE(the_deepest_queues_hold_that_many_requests_and_no_more)
{
    struct ibv_device_attr limits = device_limits();
    int depth = limits.max_qp_wr;
    struct ibv_srq *srq = srq_new(limits.max_srq_wr);
    struct end ends[2], *a = &ends[0], *b = &ends[1];

    for (struct end *end = a; end <= b; end++) {
        *end = (struct end){.cq = cq_new(depth), .mr = region_new(adapter.pd, REGION_SIZE, FULL_ACCESS)};
        end->qp = qp_new(adapter.pd, IBV_QPT_RC, end->cq, depth);
    }
    ends_connect(a, b);
    for (int i = 0; i <= limits.max_srq_wr; i++)
        CHECK_EQUAL(post_srq_receive(srq, i, region_sge(b->mr, 0, 8)), i < limits.max_srq_wr ? 0 : ENOMEM);
    for (int i = 0; i <= depth; i++)
        CHECK_EQUAL(end_receive(b, i, 8), i < depth ? 0 : ENOMEM);
    for (int i = 0; i <= depth; i++)
        CHECK_EQUAL(end_post(a, IBV_WR_SEND, i, 8), i < depth ? 0 : ENOMEM);
    for (struct end *end = a; end <= b; end++)
        for (int i = 0; i < depth; i++)
            EXPECT_COMPLETION(end->cq, i, IBV_WC_SUCCESS);
}

CASE(the_largest_cq_holds_that_many_completions_and_no_more)
{
    int count = device_limits().max_cqe;
    struct end end = {.cq = cq_new(count), .mr = region_new(adapter.pd, REGION_SIZE, FULL_ACCESS)};
    struct ibv_wc completion;

    CHECK_REFUSED(ibv_create_cq(adapter.context, count + 1, NULL, NULL, 0), EINVAL);
    end.qp = qp_new(adapter.pd, IBV_QPT_RC, end.cq, 1);
    qp_raise(end.qp, end_aim(&end, &end), IBV_QPS_INIT);
    qp_move(end.qp, IBV_QPS_ERR);
    for (int i = 0; i < count; i++)
        CHECK_OK(end_receive(&end, i, 1));
    for (int i = 0; i < count; i++) {
        CHECK_EQUAL(ibv_poll_cq(end.cq, 1, &completion), 1);
        CHECK_EQUAL(completion.wr_id, i);
    }
    for (int i = 0; i <= count; i++)
        CHECK_OK(end_receive(&end, i, 1));
    CHECK(EXPECT_EVENT(IBV_EVENT_CQ_ERR).element.cq == end.cq);
}

/* ibv_query_device has no field for it. */
enum { MAX_INLINE = 1024 };

CASE(a_request_may_have_the_most_sges_and_inline_data_and_no_more)
{
    int count = device_limits().max_sge, part = MAX_INLINE / count;
    struct end end = end_new(IBV_QPT_RC);
    struct ibv_qp_init_attr init = {NULL, end.cq, end.cq, .cap = {1, 1, count, count, MAX_INLINE + 1},
                                    .qp_type = IBV_QPT_RC};
    struct ibv_sge from[count + 1], to[count + 1];
    struct ibv_send_wr send = make_request(IBV_WR_SEND, 1, from, 0, 0);
    struct ibv_recv_wr receive = {.wr_id = 1, .sg_list = to, .num_sge = count + 1}, *refused;

    CHECK_REFUSED(ibv_create_qp(adapter.pd, &init), EINVAL);
    init.cap.max_inline_data = MAX_INLINE;
    end.qp = MUST(ibv_create_qp(adapter.pd, &init));
    qp_raise(end.qp, end_aim(&end, &end), IBV_QPS_RTS);
    for (int i = 0; i <= count; i++) {
        from[i] = region_sge(end.mr, (size_t)i * part, i < count ? part : 0);
        to[i] = region_sge(end.mr, MAX_INLINE + (size_t)i * part, part);
    }
    send.num_sge = count + 1;
    CHECK_EQUAL(post_request(end.qp, send), EINVAL);
    CHECK_EQUAL(ibv_post_recv(end.qp, &receive, &refused), EINVAL);
    send.num_sge = receive.num_sge = count;
    for (int seed = 1; seed <= 2; seed++, send.send_flags |= IBV_SEND_INLINE) {
        pattern_fill(end.mr->addr, MAX_INLINE, seed);
        CHECK_OK(ibv_post_recv(end.qp, &receive, &refused));
        CHECK_OK(post_request(end.qp, send));
        EXPECT_COMPLETION(end.cq, 1, IBV_WC_SUCCESS);
        EXPECT_COMPLETION(end.cq, 1, IBV_WC_SUCCESS);
        CHECK_PATTERN(region_at(end.mr, MAX_INLINE), MAX_INLINE, seed);
    }
    from[0].length++;
    CHECK_EQUAL(post_request(end.qp, send), EINVAL);
}

static union ibv_gid group_number(int number)
{
    return (union ibv_gid){.raw = {[10] = 0xff, 0xff, 239, 1, 1, (uint8_t)number}};
}

CASE(multicast_reaches_its_limits)
{
    struct ibv_device_attr limits = device_limits();
    struct ibv_cq *cq = cq_new(1);
    struct ibv_qp *qp = qp_new(adapter.pd, IBV_QPT_UD, cq, 1);
    union ibv_gid group;

    for (int i = 0; i <= limits.max_mcast_grp; i++) {
        group = group_number(i);
        CHECK_EQUAL(ibv_attach_mcast(qp, &group, 0), i < limits.max_mcast_grp ? 0 : ENOMEM);
    }
    group = group_number(0);
    for (int i = 1; i <= limits.max_mcast_qp_attach; i++)
        CHECK_EQUAL(ibv_attach_mcast(qp_new(adapter.pd, IBV_QPT_UD, cq, 1), &group, 0),
                    i < limits.max_mcast_qp_attach ? 0 : ENOMEM);
}

enum { RANKS = 32, EXCHANGES = 4, BLOCK = 48 << 10 };

static struct meeting {
    pthread_barrier_t barrier;
    struct qp_address addresses[RANKS][RANKS];
} * meeting;

static uint64_t block_seed(int from, int to, int exchange)
{
    return ((uint64_t)exchange * RANKS + (uint64_t)from) * RANKS + (uint64_t)to;
}

static void exchange_blocks(int rank, int exchange, struct ibv_qp *qps[RANKS], const struct ibv_mr *mr)
{
    for (int other = 0; other < RANKS; other++) {
        struct ibv_sge out = region_sge(mr, (size_t)(RANKS + other) * BLOCK, BLOCK);
        pattern_fill((void *)out.addr, BLOCK, block_seed(rank, other, exchange));
        CHECK_OK(post_receive(qps[other], other, region_sge(mr, (size_t)other * BLOCK, BLOCK)));
        CHECK_OK(post_request(qps[other], make_request(IBV_WR_SEND, other, &out, 0, 0)));
    }
    for (int i = 0; i < 2 * RANKS; i++) {
        struct ibv_wc completion = next_completion(qps[0]->send_cq);
        CHECK_EQUAL(completion.status, IBV_WC_SUCCESS);
        if (completion.opcode == IBV_WC_RECV)
            CHECK_PATTERN(region_at(mr, completion.wr_id * BLOCK), BLOCK,
                          block_seed((int)completion.wr_id, rank, exchange));
    }
}

static void be_rank(int rank)
{
    struct ibv_cq *cq = cq_new(2 * RANKS);
    struct ibv_mr *mr = region_new(adapter.pd, (size_t)2 * RANKS * BLOCK, FULL_ACCESS);
    struct ibv_qp *qps[RANKS];

    for (int other = 0; other < RANKS; other++) {
        qps[other] = qp_new(adapter.pd, IBV_QPT_RC, cq, 1);
        meeting->addresses[rank][other] = qp_address(&adapter, qps[other]);
    }
    pthread_barrier_wait(&meeting->barrier);
    for (int other = 0; other < RANKS; other++)
        qp_connect(&adapter, qps[other], &meeting->addresses[other][rank]);
    pthread_barrier_wait(&meeting->barrier);
    for (int exchange = 0; exchange < EXCHANGES; exchange++)
        exchange_blocks(rank, exchange, qps, mr);
    pthread_barrier_wait(&meeting->barrier);
}

static void keep_to_two_cores(void)
{
    cpu_set_t cores;

    CHECK_OK(sched_getaffinity(0, sizeof cores, &cores));
    for (int core = 0; CPU_COUNT(&cores) > 2; core++)
        CPU_CLR(core, &cores);
    CHECK_OK(sched_setaffinity(0, sizeof cores, &cores));
}

CASE(thirty_two_processes_send_all_to_all)
{
    pthread_barrierattr_t shared;
    pid_t children[RANKS];

    keep_to_two_cores();
    meeting = mmap(NULL, sizeof *meeting, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    CHECK_OK(pthread_barrier_init(&meeting->barrier, &shared, RANKS));
    for (int rank = 0; rank < RANKS; rank++) {
        close(peer_fork(&children[rank]));
        if (!children[rank]) {
            adapter = adapter_open(0);
            be_rank(rank);
            exit(0);
        }
    }
    for (int rank = 0; rank < RANKS; rank++)
        peer_join(children[rank]);
}
