/* Sleeping on a CQ that was armed after its completion came. Each sleeps until standard input ends. */
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/select.h>

#include "hazards.h"

/* The flush has completed by the time that the post returns. */
static void complete_one(void)
{
    post_between(IBV_WR_RDMA_WRITE, region_sge(rig.local, 0, 8), rig.remote, 0, 0);
}

static void *wake_at_end_of_input(void *unused)
{
    while (getchar() != EOF)
        continue;
    complete_one();
    return NULL;
}

static void arm_late(bool polls_again)
{
    pthread_t thread;

    CONNECT(0);
    qp_move(rig.requester, IBV_QPS_ERR);
    CHECK_EQUAL(ibv_poll_cq(rig.cq, 1, &(struct ibv_wc){0}), 0);
    complete_one();
    CHECK_OK(ibv_req_notify_cq(rig.cq, 0));
    if (polls_again)
        next_completion(rig.cq);
    CHECK_OK(pthread_create(&thread, NULL, wake_at_end_of_input, NULL));
    CHECK_OK(pthread_detach(thread));
    puts("armed");
    fflush(stdout);
}

static void *get_event(void *unused)
{
    struct ibv_cq *cq;

    CHECK_OK(ibv_get_cq_event(rig.channel, &cq, &(void *){0}));
    ibv_ack_cq_events(cq, 1);
    return NULL;
}

static void sleep_in_verb(void)
{
    arm_late(!faulty);
    get_event(NULL);
}

static void sleep_in_poll(void)
{
    arm_late(!faulty);
    CHECK(readable_within(rig.channel->fd, -1));
}

static void sleep_in_select(void)
{
    fd_set set;

    FD_ZERO(&set);
    FD_SET(rig.channel->fd, &set);
    arm_late(!faulty);
    CHECK_EQUAL(select(rig.channel->fd + 1, &set, NULL, NULL, NULL), 1);
}

static void sleep_in_epoll(void)
{
    struct epoll_event event = {.events = EPOLLIN};
    int epoll = epoll_create1(0);

    CHECK_OK(epoll_ctl(epoll, EPOLL_CTL_ADD, rig.channel->fd, &event));
    arm_late(!faulty);
    CHECK_EQUAL(epoll_wait(epoll, &event, 1, -1), 1);
}

static void sleep_in_other_thread(void)
{
    pthread_t thread;

    arm_late(!faulty);
    CHECK_OK(pthread_create(&thread, NULL, get_event, NULL));
    CHECK_OK(pthread_join(thread, NULL));
}

/* The twin leaves the completion too, but waits for something else. */
static void sleep_on_channel(void)
{
    struct pollfd fds[] = {{.fd = STDIN_FILENO, .events = POLLIN}, {faulty ? rig.channel->fd : -1, POLLIN, 0}};

    arm_late(false);
    CHECK(poll(fds, LENGTH_OF(fds), -1) > 0);
}

const struct hazard sleep_hazards[] = {
    HAZARD(sleep_in_verb),
    HAZARD(sleep_in_poll),
    HAZARD(sleep_in_select),
    HAZARD(sleep_in_epoll),
    HAZARD(sleep_in_other_thread),
    HAZARD(sleep_on_channel),
    {0},
};
