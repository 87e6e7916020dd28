/* An RC QP for each connection, all on one CQ with a completion channel. It waits as ibv_get_cq_event(3) shows: take
 * the event, arm the CQ, and poll it until it is empty. SENDs are inline, and few are signalled. */
#include <fcntl.h>
#include <sys/epoll.h>

#include "transport.h"

enum { RECEIVES = 4, SIGNAL_EVERY = 16, DEPTH = 4 * SIGNAL_EVERY, BATCH = 64 };

static struct {
    struct ibv_qp *qp;
    unsigned sent;
} ends[MAX_CONNECTIONS];
static struct ibv_cq *cq;
static struct ibv_mr *buffers; /* RECEIVES for each connection; a receive's id is the index of its buffer */
static int epoll_fd;

static void post_buffer(uint64_t index)
{
    CHECK_OK(post_receive(ends[index / RECEIVES].qp, index, region_sge(buffers, index * MESSAGE_BYTES, MESSAGE_BYTES)));
}

static void verbs_connect(int peer, bool is_server, unsigned connections, int epoll)
{
    struct adapter adapter = adapter_open(0);
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(adapter.context));

    cq = MUST(ibv_create_cq(adapter.context, (int)connections * (RECEIVES + DEPTH / SIGNAL_EVERY), NULL, channel, 0));
    buffers = region_new(adapter.pd, (size_t)connections * RECEIVES * MESSAGE_BYTES, IBV_ACCESS_LOCAL_WRITE);
    for (unsigned i = 0; i < connections; i++) {
        ends[i].qp = qp_new(adapter.pd, IBV_QPT_RC, cq, DEPTH);
        peer_connect(peer, &adapter, ends[i].qp);
    }
    for (unsigned i = 0; i < connections * RECEIVES; i++)
        post_buffer(i);
    epoll_fd = epoll;
    if (epoll >= 0) {
        CHECK_OK(fcntl(channel->fd, F_SETFL, fcntl(channel->fd, F_GETFL) | O_NONBLOCK));
        CHECK_OK(epoll_ctl(epoll, EPOLL_CTL_ADD, channel->fd, &(struct epoll_event){.events = EPOLLIN}));
    }
    CHECK_OK(ibv_req_notify_cq(cq, 0));
}

static void verbs_send(unsigned connection, const void *message)
{
    struct ibv_sge sge = {.addr = (uintptr_t)message, .length = MESSAGE_BYTES};
    struct ibv_send_wr request = {.opcode = IBV_WR_SEND, .sg_list = &sge, .num_sge = 1, .send_flags = IBV_SEND_INLINE};

    if (++ends[connection].sent % SIGNAL_EVERY == 0)
        request.send_flags |= IBV_SEND_SIGNALED;
    CHECK_OK(post_request(ends[connection].qp, request));
}

static bool await_event(void)
{
    struct ibv_cq *woken;
    void *context;

    if (epoll_fd >= 0)
        CHECK(epoll_wait(epoll_fd, &(struct epoll_event){0}, 1, -1) == 1 || errno == EINTR);
    if (ibv_get_cq_event(cq->channel, &woken, &context)) {
        CHECK(errno == EAGAIN || errno == EINTR);
        return false;
    }
    ibv_ack_cq_events(woken, 1);
    return true;
}

static void verbs_receive(message_handler *handle)
{
    struct ibv_wc completions[BATCH];

    if (!await_event())
        return;
    CHECK_OK(ibv_req_notify_cq(cq, 0));
    for (int count; (count = ibv_poll_cq(cq, BATCH, completions));) {
        CHECK(count > 0);
        for (const struct ibv_wc *completion = completions; completion < completions + count; completion++) {
            CHECK_EQUAL(completion->status, IBV_WC_SUCCESS);
            if (completion->opcode != IBV_WC_RECV)
                continue;
            CHECK_EQUAL(completion->byte_len, MESSAGE_BYTES);
            handle(completion->wr_id / RECEIVES, region_at(buffers, completion->wr_id * MESSAGE_BYTES));
            post_buffer(completion->wr_id);
        }
    }
}

const struct transport verbs_transport = {verbs_connect, verbs_send, verbs_receive};
