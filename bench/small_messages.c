/*
 * small_messages THREADS COUNT [VECTORS]
 *
 * Each thread SENDs 8 bytes COUNT times between two QPs of its own, and polls both completions from a CQ of its own.
 * The CQs are spread over VECTORS completion vectors, or over all that the device has. Prints millions of SENDs a
 * second in all. For instructions: valgrind --tool=callgrind --toggle-collect=measured
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/verbs.h"

enum { MAX_THREADS = 64, WARM_UP = 200, RECEIVE_OFFSET = 64 };

struct sender {
    struct ibv_qp *from, *to;
    struct ibv_mr *mr;
    pthread_t thread;
};

static uint64_t count;

/* Calls no helper, so that a count of instructions is nearly all the device's. */
static void exchange(const struct sender *sender, uint64_t messages)
{
    struct ibv_sge source = region_sge(sender->mr, 0, sizeof(uint64_t));
    struct ibv_sge target = region_sge(sender->mr, RECEIVE_OFFSET, 64);
    struct ibv_recv_wr receive = {.sg_list = &target, .num_sge = 1}, *refused_receive;
    struct ibv_send_wr send = make_request(IBV_WR_SEND, 0, &source, 0, 0), *refused_send;
    uint64_t *sent = sender->mr->addr, *received = sent + RECEIVE_OFFSET / sizeof *sent;

    send.send_flags |= IBV_SEND_INLINE;
    while (messages--) {
        ++*sent;
        CHECK(!ibv_post_recv(sender->to, &receive, &refused_receive));
        CHECK(!ibv_post_send(sender->from, &send, &refused_send));
        for (int left = 2; left;) {
            struct ibv_wc completion;
            int polled = ibv_poll_cq(sender->from->send_cq, 1, &completion);
            CHECK(polled == 0 || (polled == 1 && completion.status == IBV_WC_SUCCESS));
            left -= polled;
        }
        CHECK(*received == *sent);
    }
}

/* Not static, so that the compiler keeps the name that callgrind looks for. */
void *measured(void *sender);
__attribute__((noinline)) void *measured(void *sender)
{
    exchange(sender, count);
    return NULL;
}

static struct sender sender_new(const struct adapter *adapter, int vector)
{
    struct ibv_cq *cq = MUST(ibv_create_cq(adapter->context, 16, NULL, NULL, vector));
    struct sender sender = {.from = qp_new(adapter->pd, IBV_QPT_RC, cq, 4),
                            .to = qp_new(adapter->pd, IBV_QPT_RC, cq, 4),
                            .mr = region_new(adapter->pd, 4096, FULL_ACCESS)};
    struct qp_address from = qp_address(adapter, sender.from), to = qp_address(adapter, sender.to);

    qp_connect(adapter, sender.from, &to);
    qp_connect(adapter, sender.to, &from);
    exchange(&sender, WARM_UP);
    return sender;
}

int main(int argc, char **argv)
{
    static struct sender senders[MAX_THREADS];

    if (argc != 3 && argc != 4)
        FAIL("usage: small_messages THREADS COUNT [VECTORS]");
    struct adapter adapter = adapter_open(0);
    int threads = (int)strtol(argv[1], NULL, 10);
    int vectors = argc == 4 ? (int)strtol(argv[3], NULL, 10) : adapter.context->num_comp_vectors;
    count = strtoull(argv[2], NULL, 10);
    CHECK(threads > 0 && threads <= MAX_THREADS && vectors > 0 && vectors <= adapter.context->num_comp_vectors);
    for (int i = 0; i < threads; i++)
        senders[i] = sender_new(&adapter, i % vectors);

    double start = now();
    for (int i = 1; i < threads; i++)
        CHECK_OK(pthread_create(&senders[i].thread, NULL, measured, &senders[i]));
    measured(&senders[0]);
    for (int i = 1; i < threads; i++)
        CHECK_OK(pthread_join(senders[i].thread, NULL));
    printf("rate %.4f\n", (double)(threads * count) / (now() - start) / 1e6);
    return 0;
}
