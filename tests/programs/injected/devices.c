/* uroce fault PID fatal, remove and add. */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "../conformance/case.h"
#include "fault.h"

static int listed_devices(void)
{
    int count = -1;

    ibv_free_device_list(MUST(ibv_get_device_list(&count)));
    CHECK_EQUAL(access("/sys/class/infiniband/uroce0", F_OK) == 0, count);
    return count;
}

/* Leaves a SEND and a receive outstanding on `a`. */
static void start_work(struct end *a, struct end *b)
{
    ends_new(IBV_QPT_RC, a, b);
    ends_check_send(a, b);
    CHECK_OK(end_post(a, IBV_WR_SEND, 1, SMALL_SIZE));
    CHECK_OK(end_receive(a, 2, SMALL_SIZE));
}

static void expect_failure(struct end *end)
{
    EXPECT_EVENT(IBV_EVENT_DEVICE_FATAL);
    EXPECT_NO_EVENT();
    EXPECT_COMPLETION(end->cq, 1, IBV_WC_WR_FLUSH_ERR);
    EXPECT_COMPLETION(end->cq, 2, IBV_WC_WR_FLUSH_ERR);
    PERFORM(end, IBV_WR_RDMA_WRITE, SMALL_SIZE, IBV_WC_WR_FLUSH_ERR);
    CHECK_REFUSED(ibv_alloc_pd(adapter.context), EIO);
    CHECK_REFUSED(ibv_reg_mr(adapter.pd, end->mr->addr, 1, 0), EIO);
    CHECK_REFUSED(ibv_create_cq_ex(adapter.context, &(struct ibv_cq_init_attr_ex){.cqe = 1}), EIO);
}

static void end_free(struct end *end)
{
    CHECK_OK(ibv_destroy_qp(end->qp));
    CHECK_OK(ibv_destroy_cq(end->cq));
    region_free(end->mr);
}

static void start_afresh(void)
{
    struct end a, b;

    adapter = adapter_open(0);
    ends_new(IBV_QPT_RC, &a, &b);
    ends_check_send(&a, &b);
}

CASE(failed_device_is_opened_again)
{
    struct end a, b;

    start_work(&a, &b);
    fault("fatal");
    expect_failure(&a);
    CHECK_EQUAL(qp_state(a.qp), IBV_QPS_ERR);
    qp_move(a.qp, IBV_QPS_RESET);
    struct ibv_qp_attr attr = end_aim(&a, &b);
    attr.qp_state = IBV_QPS_INIT;
    CHECK_EQUAL(ibv_modify_qp(a.qp, &attr, IBV_QP_STATE | qp_required_mask(IBV_QPT_RC, IBV_QPS_INIT)), EIO);
    CHECK_EQUAL(listed_devices(), 1);
    end_free(&a);
    end_free(&b);
    adapter_close(&adapter);
    start_afresh();
}

CASE(removed_device_returns_as_a_new_one)
{
    struct ibv_device *device = adapter.context->device;
    int index = ibv_get_device_index(device);
    struct end a, b;

    start_work(&a, &b);
    fault("remove uroce0");
    expect_failure(&a);
    CHECK_EQUAL(ibv_query_port(adapter.context, 1, &adapter.port), EIO);
    CHECK_EQUAL(ibv_modify_qp(a.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE), EIO);
    CHECK_EQUAL(listed_devices(), 0);
    CHECK_REFUSED(ibv_open_device(device), ENOENT);

    fault("add");
    struct adapter old = adapter;
    CHECK_EQUAL(listed_devices(), 1);
    CHECK_REFUSED(ibv_alloc_pd(old.context), EIO);
    start_afresh();
    CHECK(adapter.context->device != device && ibv_get_device_index(adapter.context->device) != index);
    CHECK_EQUAL(ibv_get_device_guid(adapter.context->device), ibv_get_device_guid(device));
    fault("port down");
    EXPECT_EVENT(IBV_EVENT_PORT_ERR);
    CHECK(!readable_within(old.context->async_fd, 0));
    end_free(&a);
    end_free(&b);
    adapter_close(&old);
}

/* The signal comes while the device is still being failed, so the process never answers the command. */
CASE(print_ready_and_die_of_an_event)
{
    CHECK_OK(fcntl(adapter.context->async_fd, F_SETOWN, getpid()));
    CHECK_OK(fcntl(adapter.context->async_fd, F_SETFL, O_ASYNC));
    puts("ready");
    fflush(stdout);
    pause();
}

static void *await_completion(void *channel)
{
    CHECK_EQUAL(ibv_get_cq_event(channel, &(struct ibv_cq *){0}, &(void *){0}), -1);
    CHECK_EQUAL(errno, EIO);
    return NULL;
}

CASE(removal_wakes_every_sleeper)
{
    struct ibv_comp_channel *idle = MUST(ibv_create_comp_channel(adapter.context));
    struct ibv_comp_channel *busy = MUST(ibv_create_comp_channel(adapter.context));
    struct ibv_cq *cq = MUST(ibv_create_cq(adapter.context, 1, NULL, busy, 0));
    struct end end = end_new(IBV_QPT_RC);
    pthread_t threads[3];

    end.qp = qp_new(adapter.pd, IBV_QPT_RC, cq, 1);
    qp_raise(end.qp, end_aim(&end, &end), IBV_QPS_INIT);
    CHECK_OK(end_receive(&end, 1, 1));
    CHECK_OK(ibv_req_notify_cq(cq, 0));
    for (size_t i = 0; i < LENGTH_OF(threads); i++)
        CHECK_OK(pthread_create(&threads[i], NULL, await_completion, idle));
    fault("remove");
    for (size_t i = 0; i < LENGTH_OF(threads); i++)
        CHECK_OK(pthread_join(threads[i], NULL));
    CHECK(next_cq_event(busy) == cq);
    await_completion(busy);
    CHECK(readable_within(busy->fd, 0));
}
