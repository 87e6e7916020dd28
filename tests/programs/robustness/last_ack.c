/* A message that the program has seen does not fail at its sender, however the receiver then ends. */
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "traffic.h"

enum { LARGE = 1 << 20, LAST_BYTE = 0x77 };

static struct ending {
    enum ibv_wr_opcode opcode;
    uint32_t size;
    int signal;
    bool has_second_poller;
} ending;

/* These make the receiver expect a reply that could carry its ACK. A run that drops all ACKs sets none. */
static int round_trips(void)
{
    const char *count = getenv("ROUND_TRIPS");
    return count ? atoi(count) : 100;
}

static struct end connect_and_converse(int peer, bool speaks_first)
{
    struct end end = {.cq = cq_new(4 * DEPTH), .mr = region_new(adapter.pd, LARGE, FULL_ACCESS)};

    end.qp = qp_new(adapter.pd, IBV_QPT_RC, end.cq, DEPTH);
    peer_connect(peer, &adapter, end.qp);
    CHECK_OK(end_receive(&end, 0, LARGE));
    end.remote = peer_share(peer, end.mr);
    for (int i = 0; i < round_trips(); i++) {
        if (speaks_first)
            PERFORM(&end, IBV_WR_SEND, SMALL_SIZE, IBV_WC_SUCCESS);
        EXPECT_COMPLETION(end.cq, 0, IBV_WC_SUCCESS);
        CHECK_OK(end_receive(&end, 0, LARGE));
        if (!speaks_first)
            PERFORM(&end, IBV_WR_SEND, SMALL_SIZE, IBV_WC_SUCCESS);
    }
    return end;
}

static void *poll_for_ever(void *cq)
{
    for (;;)
        ibv_poll_cq(cq, 1, &(struct ibv_wc){0});
    return NULL;
}

static void receive_and_die(int peer)
{
    pthread_t thread;

    CHECK_OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0}));
    if (ending.has_second_poller)
        CHECK_OK(pthread_create(&thread, NULL, poll_for_ever, cq_new(1)));
    struct end end = connect_and_converse(peer, false);
    if (ending.opcode == IBV_WR_RDMA_WRITE) {
        await_change(region_at(end.mr, ending.size - 1), 0);
        /* This waits for the thread that placed the data, in case we took its core just then. It sends no ACK. */
        qp_state(end.qp);
    } else {
        EXPECT_COMPLETION(end.cq, 0, IBV_WC_SUCCESS);
    }
    if (ending.signal == SIGABRT)
        abort();
    raise(ending.signal);
}

static void check_ending(struct ending how)
{
    pid_t child;
    int status;

    ending = how;
    int peer = start_child(&child, receive_and_die);
    struct end end = connect_and_converse(peer, true);
    *region_at(end.mr, how.size - 1) = LAST_BYTE;
    PERFORM(&end, how.opcode, how.size, IBV_WC_SUCCESS);
    CHECK_EQUAL(waitpid(child, &status, 0), child);
    CHECK_EQUAL(WTERMSIG(status), how.signal);
    end_free(&end);
}

CASE(a_send_succeeds_though_its_receiver_dies_at_once)
{
    static const int signals[] = {SIGTERM, SIGKILL, SIGABRT};

    for (size_t i = 0; i < LENGTH_OF(signals); i++)
        check_ending((struct ending){IBV_WR_SEND, SMALL_SIZE, signals[i], false});
    check_ending((struct ending){IBV_WR_SEND, SMALL_SIZE, SIGKILL, true});
    check_ending((struct ending){IBV_WR_SEND, MESSAGE_SIZE, SIGKILL, false});
}

CASE(a_write_succeeds_though_its_target_dies_at_once)
{
    check_ending((struct ending){IBV_WR_RDMA_WRITE_WITH_IMM, SMALL_SIZE, SIGKILL, false});
    check_ending((struct ending){IBV_WR_RDMA_WRITE_WITH_IMM, SMALL_SIZE, SIGKILL, true});
    check_ending((struct ending){IBV_WR_RDMA_WRITE, 2 * SMALL_SIZE, SIGKILL, false});
    check_ending((struct ending){IBV_WR_RDMA_WRITE, 2 * SMALL_SIZE, SIGKILL, true});
}

CASE(a_large_write_succeeds_though_its_target_dies_at_once)
{
    check_ending((struct ending){IBV_WR_RDMA_WRITE, LARGE, SIGKILL, false});
}

static void receive_one_and_die(int peer)
{
    struct end end = end_across(peer);

    CHECK_OK(end_receive(&end, 0, SMALL_SIZE));
    EXPECT_COMPLETION(end.cq, 0, IBV_WC_SUCCESS);
    /* The next one draws RNR NAKs. */
    CHECK(stays_empty(end.cq, QUIET_SECONDS));
    raise(SIGKILL);
}

CASE(a_send_that_found_no_receive_fails_when_its_receiver_dies)
{
    pid_t child;
    struct end end = end_across(start_child(&child, receive_one_and_die));

    CHECK_OK(end_post(&end, IBV_WR_SEND, 1, SMALL_SIZE));
    CHECK_OK(end_post(&end, IBV_WR_SEND, 2, SMALL_SIZE));
    EXPECT_COMPLETION(end.cq, 1, IBV_WC_SUCCESS);
    EXPECT_COMPLETION(end.cq, 2, IBV_WC_RETRY_EXC_ERR);
}

static void receive_and_reconnect(int peer)
{
    struct end end = end_across(peer);

    CHECK_OK(end_receive(&end, 0, SMALL_SIZE));
    EXPECT_COMPLETION(end.cq, 0, IBV_WC_SUCCESS);
    peer_barrier(peer);
    qp_move(end.qp, IBV_QPS_RESET);
    peer_connect(peer, &adapter, end.qp);
    pause();
}

CASE(a_dead_receiver_acknowledges_nothing_for_its_earlier_connection)
{
    pid_t child;
    int peer = start_child(&child, receive_and_reconnect);
    struct end end = end_across(peer);

    CHECK_OK(end_post(&end, IBV_WR_SEND, 1, SMALL_SIZE));
    peer_barrier(peer);
    qp_move(end.qp, IBV_QPS_RESET);
    peer_connect(peer, &adapter, end.qp);
    stop_child(child);
    CHECK_OK(end_post(&end, IBV_WR_SEND, 2, SMALL_SIZE));
    kill_child(child);
    EXPECT_COMPLETION(end.cq, 2, IBV_WC_RETRY_EXC_ERR);
}

/* With the second of these reordered, the receiver makes a NAK for it and takes it before that NAK has left. */
CASE(a_late_send_succeeds_though_its_receiver_dies_at_once)
{
    pid_t child;

    ending = (struct ending){IBV_WR_SEND_WITH_IMM, SMALL_SIZE, SIGKILL, false};
    struct end end = connect_and_converse(start_child(&child, receive_and_die), true);
    stop_child(child);
    CHECK_OK(end_post(&end, IBV_WR_RDMA_WRITE, 1, SMALL_SIZE));
    CHECK_OK(end_post(&end, IBV_WR_SEND_WITH_IMM, 2, SMALL_SIZE));
    CHECK_OK(end_post(&end, IBV_WR_SEND, 3, 2 * SMALL_SIZE));
    CHECK(stays_empty(end.cq, 0.002));
    CHECK_OK(kill(child, SIGCONT));
    EXPECT_COMPLETION(end.cq, 1, IBV_WC_SUCCESS);
    EXPECT_COMPLETION(end.cq, 2, IBV_WC_SUCCESS);
    CHECK_EQUAL(waitpid(child, NULL, 0), child);
}
