/* UC and UD packets that find no receive. */
#include "pair.h"

enum { TRIES = 200, FLOOD = 8000, SEND_DEPTH = 64 };

/*
 * Had the WRITE waited behind the surplus packet, that would have been dropped by now. So would it be if this thread
 * lost its core for 20 ms, which is why one success is enough.
 */
static void check_overtaking(enum ibv_qp_type type)
{
    struct end a, b;

    ends_new(IBV_QPT_RC, &a, &b);
    for (int i = 0; i < TRIES; i++) {
        struct pair pair = pair_new(type, DEPTH);
        pair_raise(&pair, IBV_QPS_RTS);
        pair_post_receive(&pair);
        pair_send(&pair, 1, SMALL_SIZE);
        pair_send(&pair, 2, SMALL_SIZE);
        PERFORM(&a, IBV_WR_RDMA_WRITE, SMALL_SIZE, IBV_WC_SUCCESS);
        pair_post_receive(&pair);
        pair_expect(&pair, 1);
        pair_post_receive(&pair);
        pair_send(&pair, 3, SMALL_SIZE);
        if (next_completion(pair.to.cq).imm_data == 2)
            return;
    }
    FAIL("the WRITE never passed the packet that waited");
}

CASE(a_packet_that_waits_for_a_receive_holds_up_no_other_qp)
{
    check_overtaking(IBV_QPT_UD);
    check_overtaking(IBV_QPT_UC);
}

static void check_flood(enum ibv_qp_type type)
{
    struct pair pair = pair_new(type, SEND_DEPTH);
    struct end a, b;

    ends_new(IBV_QPT_RC, &a, &b);
    pair_raise(&pair, IBV_QPS_RTS);
    pair_post_receive(&pair);
    for (uint32_t number = 0; number < FLOOD; number++) {
        pair_send(&pair, number, 1024);
        EXPECT_COMPLETION(pair.from.cq, number, IBV_WC_SUCCESS);
        if (number % SEND_DEPTH == 0)
            ends_check_send(&a, &b);
    }
    pair_expect(&pair, 0);
}

CASE(a_flood_for_a_qp_that_is_never_polled_is_dropped)
{
    check_flood(IBV_QPT_UD);
    check_flood(IBV_QPT_UC);
}
