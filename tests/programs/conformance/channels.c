/* The descriptors of completion channels, asynchronous events and rdma_cm channels, as files. */
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <unistd.h>

#include "case.h"

/* More than a socket or a pipe of two pages has room for. */
enum { MANY_EVENTS = 10000 };

/* A QP in ERR, so that each receive completes at once. */
static struct ibv_qp *flushing_qp(struct ibv_comp_channel *channel)
{
    struct ibv_cq *cq = MUST(ibv_create_cq(adapter.context, DEPTH, NULL, channel, 0));
    struct ibv_qp *qp = qp_new(adapter.pd, IBV_QPT_RC, cq, DEPTH);
    qp_connect(&adapter, qp, &(struct qp_address){.gid = adapter.gid, .qpn = qp->qp_num});
    qp_move(qp, IBV_QPS_ERR);
    return qp;
}

static void raise_completion_event(struct ibv_qp *qp)
{
    CHECK_OK(ibv_req_notify_cq(qp->recv_cq, 0));
    CHECK_OK(post_receive(qp, 1, (struct ibv_sge){0}));
    EXPECT_COMPLETION(qp->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
}

static void destroy_with_cq(struct ibv_qp *qp)
{
    struct ibv_cq *cq = qp->recv_cq;
    CHECK_OK(ibv_destroy_qp(qp));
    CHECK_OK(ibv_destroy_cq(cq));
}

static void raise_async_event(void)
{
    struct end a = end_new(IBV_QPT_RC), b = end_with_srq(srq_new(DEPTH));

    ends_connect(&a, &b);
    CHECK_OK(ibv_modify_srq(b.qp->srq, &(struct ibv_srq_attr){.srq_limit = 1}, IBV_SRQ_LIMIT));
    ends_check_send(&a, &b);
}

static int epoll_of(int fd, uint32_t events)
{
    int epoll = epoll_create1(0);
    CHECK_OK(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = events}));
    return epoll;
}

static uint32_t epoll_events(int epoll)
{
    struct epoll_event event = {0};
    CHECK(epoll_wait(epoll, &event, 1, 0) >= 0);
    return event.events;
}

/* All three ways of asking must find the descriptor readable or not as given, and nothing else. */
static void check_readiness(int fd, bool readable)
{
    struct pollfd entry = {.fd = fd, .events = POLLIN | POLLOUT | POLLPRI | POLLRDHUP};
    int epoll = epoll_of(fd, EPOLLIN | EPOLLOUT | EPOLLPRI | EPOLLRDHUP);
    fd_set reading, writing;

    CHECK_EQUAL(poll(&entry, 1, 0), readable);
    CHECK_EQUAL(entry.revents, readable ? POLLIN : 0);
    CHECK_EQUAL(epoll_events(epoll), readable ? EPOLLIN : 0);
    close(epoll);
    FD_ZERO(&reading);
    FD_SET(fd, &reading);
    writing = reading;
    CHECK_EQUAL(select(fd + 1, &reading, &writing, NULL, &(struct timeval){0}), readable);
    CHECK(!FD_ISSET(fd, &writing));
}

CASE(verbs_event_descriptors_are_never_writable)
{
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(adapter.context));

    check_readiness(channel->fd, false);
    raise_completion_event(flushing_qp(channel));
    check_readiness(channel->fd, true);
    next_cq_event(channel);
    check_readiness(channel->fd, false);

    check_readiness(adapter.context->async_fd, false);
    raise_async_event();
    check_readiness(adapter.context->async_fd, true);
    EXPECT_EVENT(IBV_EVENT_SRQ_LIMIT_REACHED);
    check_readiness(adapter.context->async_fd, false);
}

CASE(an_rdma_cm_channel_is_never_writable)
{
    struct rdma_event_channel *channel = MUST(rdma_create_event_channel());
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct rdma_cm_event *event;
    struct rdma_cm_id *id;

    check_readiness(channel->fd, false);
    CHECK_EQUAL(write(channel->fd, "?", 1), -1);
    CHECK_OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
    CHECK_OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 1000));
    CHECK(readable_within(channel->fd, TIMEOUT_SECONDS * 1000));
    check_readiness(channel->fd, true);
    CHECK_OK(rdma_get_cm_event(channel, &event));
    check_readiness(channel->fd, false);
}

/* Blocks the signal, so that take_signal can wait for it. */
static void ask_for_signal(int fd, int number)
{
    sigset_t set;

    sigemptyset(&set);
    sigaddset(&set, number);
    CHECK_OK(pthread_sigmask(SIG_BLOCK, &set, NULL));
    CHECK_OK(fcntl(fd, F_SETOWN, getpid()));
    if (number != SIGIO)
        CHECK_OK(fcntl(fd, F_SETSIG, number));
    CHECK_OK(fcntl(fd, F_SETFL, O_ASYNC));
}

/* Its number is 0 if none came in time. */
static siginfo_t take_signal(int number, time_t seconds)
{
    siginfo_t info = {0};
    sigset_t set;

    sigemptyset(&set);
    sigaddset(&set, number);
    sigtimedwait(&set, &info, &(struct timespec){.tv_sec = seconds});
    return info;
}

CASE(o_async_raises_sigio_for_each_event)
{
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(adapter.context));
    struct ibv_qp *qp = flushing_qp(channel);

    ask_for_signal(channel->fd, SIGIO);
    for (int i = 0; i < 2; i++) {
        CHECK_EQUAL(take_signal(SIGIO, 0).si_signo, 0);
        raise_completion_event(qp);
        CHECK_EQUAL(take_signal(SIGIO, TIMEOUT_SECONDS).si_signo, SIGIO);
    }
    next_cq_event(channel);
    next_cq_event(channel);
    CHECK_OK(fcntl(channel->fd, F_SETFL, 0));
    raise_completion_event(qp);
    CHECK_EQUAL(take_signal(SIGIO, 0).si_signo, 0);
}

CASE(f_setsig_chooses_the_signal_of_an_event_descriptor)
{
    ask_for_signal(adapter.context->async_fd, SIGRTMIN);
    raise_async_event();
    siginfo_t info = take_signal(SIGRTMIN, TIMEOUT_SECONDS);
    CHECK_EQUAL(info.si_signo, SIGRTMIN);
    CHECK_EQUAL(info.si_code, POLL_IN);
    CHECK_EQUAL(info.si_fd, adapter.context->async_fd);
}

CASE(very_many_unread_events_each_give_an_edge_and_none_is_lost)
{
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(adapter.context));
    struct ibv_qp *kept = flushing_qp(channel), *withdrawn = flushing_qp(channel);
    int epoll = epoll_of(channel->fd, EPOLLIN | EPOLLET);

    CHECK_OK(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
    for (int i = 0; i < MANY_EVENTS; i++) {
        raise_completion_event(i % 2 ? kept : withdrawn);
        CHECK_EQUAL(epoll_events(epoll), EPOLLIN);
        CHECK_EQUAL(epoll_events(epoll), 0);
    }
    destroy_with_cq(withdrawn);
    for (int i = 0; i < MANY_EVENTS / 2; i++)
        CHECK(next_cq_event(channel) == kept->recv_cq);
    check_readiness(channel->fd, false);

    for (int i = 0; i < MANY_EVENTS; i++)
        raise_completion_event(kept);
    destroy_with_cq(kept);
    check_readiness(channel->fd, false);
}

static void *take_many_events(void *channel)
{
    for (int i = 0; i < MANY_EVENTS; i++) {
        struct ibv_cq *cq;
        CHECK_OK(ibv_get_cq_event(channel, &cq, &(void *){0}));
        ibv_ack_cq_events(cq, 1);
    }
    return NULL;
}

CASE(two_readers_share_a_backlog_of_events_while_more_come)
{
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(adapter.context));
    struct ibv_qp *qp = flushing_qp(channel);
    pthread_t readers[2];

    for (size_t i = 0; i < LENGTH_OF(readers); i++) {
        for (int event = 0; event < MANY_EVENTS; event++)
            raise_completion_event(qp);
        CHECK_OK(pthread_create(&readers[i], NULL, take_many_events, channel));
    }
    for (size_t i = 0; i < LENGTH_OF(readers); i++)
        CHECK_OK(pthread_join(readers[i], NULL));
    check_readiness(channel->fd, false);
}

CASE(a_child_has_event_descriptors_of_its_own_with_the_same_flags)
{
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(adapter.context));
    struct ibv_qp *qp = flushing_qp(channel);
    pid_t child;

    CHECK_OK(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
    raise_completion_event(qp);
    peer_fork(&child);
    if (!child) {
        check_readiness(channel->fd, false);
        CHECK(fcntl(channel->fd, F_GETFL) & O_NONBLOCK);
        raise_completion_event(flushing_qp(channel));
        check_readiness(channel->fd, true);
        _exit(0);
    }
    peer_join(child);
    CHECK(next_cq_event(channel) == qp->recv_cq);
    check_readiness(channel->fd, false);
}

/* A thread that still waits on it would otherwise wake, and use the freed context. */
CASE(closing_a_device_does_not_hang_up_its_async_fd)
{
    struct adapter closed = adapter_open(0);
    struct pollfd copy = {.fd = dup(closed.context->async_fd), .events = POLLIN | POLLRDHUP};

    adapter_close(&closed);
    CHECK_EQUAL(poll(&copy, 1, 0), 0);
}
