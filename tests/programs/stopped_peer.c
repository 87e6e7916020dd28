/*
 * `stopped_peer nak|silence`: a requester meets an error while its peer is stopped, and then uses and destroys all
 * that it has. It fails if any of its threads waits on a socket alone, or if the one that calls verbs sleeps at all,
 * other than on a futex.
 *
 * With `nak` the peer refuses a WRITE just before it stops. `silence` is for --fault drop=100%.
 */
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/calls.h"
#include "support/peer.h"

enum { SIZE = 64, DEPTH = 4 };

struct end {
    struct adapter adapter;
    struct ibv_cq *cq;
    struct ibv_mr *mr;
    struct ibv_qp *failing, *waiting;
    struct remote_region remote;
};

static bool has_only_sockets(const struct pollfd *fds, size_t count)
{
    struct stat status;

    for (size_t i = 0; i < count; i++)
        if (fstat(fds[i].fd, &status) == 0 && !S_ISSOCK(status.st_mode))
            return false;
    return true;
}

/* The background thread's own sleep is told apart by its eventfd. The caller is held, so its memory can be read. */
__attribute__((no_sanitize("thread"))) static bool is_forbidden(const struct seccomp_notif *call)
{
    bool calls_verbs = call->pid == (uint32_t)getpid();

    if (call->data.nr != SCMP_SYS(ppoll))
        return calls_verbs;
    const struct timespec *timeout = (void *)(uintptr_t)call->data.args[2];
    if (timeout && !timeout->tv_sec && !timeout->tv_nsec)
        return false;
    return calls_verbs || has_only_sockets((void *)(uintptr_t)call->data.args[0], call->data.args[1]);
}

static void start_counting_waits(void)
{
    static const int watched[] = {SCMP_SYS(ppoll),    SCMP_SYS(poll),      SCMP_SYS(select),
                                  SCMP_SYS(pselect6), SCMP_SYS(nanosleep), SCMP_SYS(clock_nanosleep)};
    scmp_filter_ctx filter = MUST(seccomp_init(SCMP_ACT_ALLOW));

    for (size_t i = 0; i < LENGTH_OF(watched); i++)
        CHECK_OK(seccomp_rule_add(filter, SCMP_ACT_NOTIFY, watched[i], 0));
    count_calls(filter, is_forbidden);

    ppoll(NULL, 0, &(struct timespec){.tv_nsec = 1}, NULL);
    CHECK_EQUAL(atomic_exchange(&counted_calls, 0), 1);
}

static struct end end_connect(int peer)
{
    struct end end = {.adapter = adapter_open(0)};

    end.cq = MUST(ibv_create_cq(end.adapter.context, 4 * DEPTH, NULL, NULL, 0));
    end.mr = region_new(end.adapter.pd, SIZE, FULL_ACCESS);
    end.failing = qp_new(end.adapter.pd, IBV_QPT_RC, end.cq, DEPTH);
    end.waiting = qp_new(end.adapter.pd, IBV_QPT_RC, end.cq, DEPTH);
    end.remote = peer_share(peer, end.mr);
    peer_connect(peer, &end.adapter, end.failing);
    peer_connect(peer, &end.adapter, end.waiting);
    return end;
}

static void post_write(struct end *end, struct ibv_qp *qp, uint64_t offset)
{
    struct ibv_sge sge = region_sge(end->mr, 0, SIZE);
    CHECK_OK(
        post_request(qp, make_request(IBV_WR_RDMA_WRITE, 1, &sge, end->remote.address + offset, end->remote.rkey)));
}

static enum ibv_wc_status poll_status(struct ibv_cq *cq)
{
    double deadline = now() + TIMEOUT_SECONDS;
    struct ibv_wc wc;

    while (ibv_poll_cq(cq, 1, &wc) == 0)
        CHECK(now() < deadline);
    return wc.status;
}

static void use_and_destroy(struct end *end)
{
    CHECK_OK(post_receive(end->waiting, 2, region_sge(end->mr, 0, SIZE)));
    post_write(end, end->waiting, 0);
    CHECK_OK(ibv_req_notify_cq(end->cq, 0));
    CHECK_EQUAL(qp_state(end->waiting), IBV_QPS_RTS);
    qp_move(end->waiting, IBV_QPS_ERR);
    CHECK_EQUAL(poll_status(end->cq), IBV_WC_WR_FLUSH_ERR);
    qp_move(end->failing, IBV_QPS_RESET);
    CHECK_OK(ibv_destroy_qp(end->waiting));
    CHECK_OK(ibv_destroy_qp(end->failing));
    region_free(end->mr);
    CHECK_OK(ibv_destroy_cq(end->cq));
    adapter_close(&end->adapter);
}

static void request(int peer, bool expects_nak)
{
    struct end end = end_connect(peer);

    start_counting_waits();
    raise(SIGSTOP);
    post_write(&end, end.failing, SIZE);
    if (expects_nak)
        raise(SIGSTOP);
    CHECK_EQUAL(poll_status(end.cq), expects_nak ? IBV_WC_REM_ACCESS_ERR : IBV_WC_RETRY_EXC_ERR);
    fputs("polled the error\n", stderr);
    use_and_destroy(&end);
    CHECK_EQUAL(counted_calls, 0);
}

static void respond(int peer)
{
    struct end end = end_connect(peer);

    raise(SIGSTOP);
    CHECK_EQUAL(next_event(end.adapter.context).event_type, IBV_EVENT_QP_ACCESS_ERR);
    /* This sends the NAK, if it has not gone yet. */
    qp_move(end.failing, IBV_QPS_RESET);
    raise(SIGSTOP);
}

static void await_stop(pid_t child)
{
    int status;

    CHECK_EQUAL(waitpid(child, &status, WUNTRACED), child);
    CHECK(WIFSTOPPED(status));
}

static void run_until_stop(pid_t child)
{
    CHECK_OK(kill(child, SIGCONT));
    await_stop(child);
}

int main(int argc, char **argv)
{
    int ends[2], status;

    CHECK_EQUAL(argc, 2);
    bool expects_nak = strcmp(argv[1], "nak") == 0;
    CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    pid_t responder = fork();
    if (responder == 0) {
        respond(ends[0]);
        return 0;
    }
    pid_t requester = fork();
    if (requester == 0) {
        request(ends[1], expects_nak);
        return 0;
    }
    CHECK(responder > 0 && requester > 0);

    await_stop(responder);
    await_stop(requester);
    if (expects_nak) {
        run_until_stop(requester);
        run_until_stop(responder);
    }
    CHECK_OK(kill(requester, SIGCONT));
    CHECK_EQUAL(waitpid(requester, &status, 0), requester);
    CHECK_OK(kill(responder, SIGKILL));
    CHECK_EQUAL(status, 0);
    return 0;
}
