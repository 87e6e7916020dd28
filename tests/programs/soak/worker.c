/*
 * A session is a new RC connection on which the client sends, writes, reads and adds at random. Every byte is checked,
 * every request must complete once and in order, and only the death of the other process excuses an error.
 */
#include "worker.h"

#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { SLOTS = 6, LARGEST = 384 << 10, MOST_STEPS = 400, COUNTER = 2 * SLOTS * LARGEST, MEMORY = COUNTER + 8 };
enum kind { SEND, WRITE_AND_READ, ADD, KINDS };

static struct adapter adapter;

struct greeting {
    struct qp_address qp;
    uint64_t address, rkey, seed;
};

/* One thread's. The first SLOTS buffers are sources or receives, and the rest the targets of WRITEs or READs. */
struct session {
    uint8_t *memory;
    unsigned random;
    int socket;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    struct greeting ours, theirs;
    uint64_t sends, adds;
    struct step {
        enum kind kind;
        uint32_t size;
        uint64_t number; /* the pattern's seed, or the counter before the addition */
    } steps[SLOTS];
};

static struct sockaddr_un address_of(int worker)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "soak/%d/%d", getppid(), worker);
    return address;
}

static bool tell(const struct session *session, const void *data, size_t size)
{
    return send(session->socket, data, size, MSG_NOSIGNAL) == (ssize_t)size;
}

static bool hear(const struct session *session, void *data, size_t size)
{
    return recv(session->socket, data, size, 0) == (ssize_t)size;
}

static bool open_session(struct session *session)
{
    char ready = 0;

    session->cq = MUST(ibv_create_cq(adapter.context, 4 * SLOTS, NULL, session->channel, 0));
    session->qp = qp_new(adapter.pd, IBV_QPT_RC, session->cq, 2 * SLOTS);
    session->mr = MUST(ibv_reg_mr(adapter.pd, session->memory, MEMORY, FULL_ACCESS));
    session->sends = session->adds = 0;
    memset(session->memory + COUNTER, 0, 8);
    session->ours = (struct greeting){qp_address(&adapter, session->qp), (uintptr_t)session->memory, session->mr->rkey,
                                      (uint64_t)rand_r(&session->random) << 20};
    if (!tell(session, &session->ours, sizeof session->ours) || !hear(session, &session->theirs, sizeof session->ours))
        return false;
    qp_connect(&adapter, session->qp, &session->theirs.qp);
    return tell(session, &ready, 1) && hear(session, &ready, 1);
}

static void close_session(struct session *session)
{
    CHECK_OK(ibv_destroy_qp(session->qp));
    CHECK_OK(ibv_dereg_mr(session->mr));
    CHECK_OK(ibv_destroy_cq(session->cq));
    close(session->socket);
}

/* Sleeps until a completion comes. False if `other` becomes readable first; it may be -1. */
static bool sleep_for_completion(struct session *session, struct ibv_wc *completion, int other)
{
    for (bool armed = false; !ibv_poll_cq(session->cq, 1, completion); armed = !armed) {
        struct pollfd fds[] = {{session->channel->fd, POLLIN, 0}, {other, POLLIN, 0}};
        if (!armed)
            CHECK_OK(ibv_req_notify_cq(session->cq, 0));
        else if (poll(fds, 2, TIMEOUT_SECONDS * 1000) <= 0)
            FAIL("QP %#x is stuck", session->qp->qp_num);
        else if (fds[0].revents)
            next_cq_event(session->channel);
        else
            return false;
    }
    return true;
}

static struct ibv_sge buffer(const struct session *session, uint64_t index, uint32_t size)
{
    return region_sge(session->mr, index * LARGEST, size);
}

static void check_receive(struct session *session, const struct ibv_wc *completion)
{
    uint64_t slot = session->sends % SLOTS;

    CHECK_EQUAL(completion->status, IBV_WC_SUCCESS);
    CHECK_EQUAL(completion->wr_id, session->sends);
    CHECK_EQUAL(completion->byte_len, completion->imm_data);
    CHECK_PATTERN(session->memory + slot * LARGEST, completion->byte_len, session->theirs.seed + session->sends);
    CHECK_OK(post_receive(session->qp, session->sends++ + SLOTS, buffer(session, slot, LARGEST)));
}

static void serve(struct session *session)
{
    struct ibv_wc completion;
    uint64_t sends;

    for (uint64_t slot = 0; slot < SLOTS; slot++)
        CHECK_OK(post_receive(session->qp, slot, buffer(session, slot, LARGEST)));
    while (sleep_for_completion(session, &completion, session->socket))
        check_receive(session, &completion);
    if (!hear(session, &sends, sizeof sends))
        return;
    while (ibv_poll_cq(session->cq, 1, &completion))
        check_receive(session, &completion);
    CHECK_EQUAL(session->sends, sends);
}

static void post_step(struct session *session, uint64_t id)
{
    uint64_t slot = id % SLOTS, target = session->theirs.address + (SLOTS + slot) * LARGEST;
    uint32_t rkey = (uint32_t)session->theirs.rkey, limit = LARGEST >> rand_r(&session->random) % 18;
    struct step *step = &session->steps[slot];

    step->kind = rand_r(&session->random) % KINDS;
    step->size = step->kind == ADD ? 8 : limit - rand_r(&session->random) % (limit / 2);
    step->number =
        step->kind == ADD ? session->adds++ : session->ours.seed + (step->kind == SEND ? session->sends++ : ~id);
    struct ibv_sge source = buffer(session, slot, step->size), result = buffer(session, SLOTS + slot, step->size);
    pattern_fill((void *)source.addr, step->size, step->number);

    struct ibv_send_wr request, read = make_request(IBV_WR_RDMA_READ, id, &result, target, rkey);
    if (step->kind == SEND) {
        request = make_request(IBV_WR_SEND_WITH_IMM, id, &source, 0, 0);
        request.imm_data = step->size;
    } else if (step->kind == ADD) {
        request = make_request(IBV_WR_ATOMIC_FETCH_AND_ADD, id, &result, session->theirs.address + COUNTER, rkey);
        request.wr.atomic.compare_add = 1;
    } else {
        request = make_request(IBV_WR_RDMA_WRITE, id, &source, target, rkey);
        request.send_flags = 0;
        request.next = &read;
    }
    CHECK_OK(post_request(session->qp, request));
    tally->requests += 1 + (step->kind == WRITE_AND_READ);
    tally->bytes += step->size << (step->kind == WRITE_AND_READ);
}

/* False if the server has died. */
static bool finish_step(struct session *session, uint64_t id, bool sleeps)
{
    const struct step *step = &session->steps[id % SLOTS];
    const void *result = session->memory + (SLOTS + id % SLOTS) * LARGEST;
    struct ibv_wc completion;

    if (sleeps)
        sleep_for_completion(session, &completion, -1);
    else
        completion = next_completion(session->cq);
    CHECK_EQUAL(completion.wr_id, id);
    if (completion.status == IBV_WC_RETRY_EXC_ERR && readable_within(session->socket, 5000))
        return false;
    CHECK_EQUAL(completion.status, IBV_WC_SUCCESS);
    if (step->kind == ADD)
        CHECK_EQUAL(*(const uint64_t *)result, step->number);
    if (step->kind == WRITE_AND_READ)
        CHECK_PATTERN(result, step->size, step->number);
    return true;
}

static bool use_server(struct session *session)
{
    uint64_t count = 1 + rand_r(&session->random) % MOST_STEPS, window = 1 + rand_r(&session->random) % SLOTS;
    bool sleeps = rand_r(&session->random) % 4;

    for (uint64_t posted = 0, finished = 0; finished < count; finished++) {
        while (posted < count && posted < finished + window)
            post_step(session, posted++);
        if (!finish_step(session, finished, sleeps))
            return false;
    }
    CHECK(!ibv_poll_cq(session->cq, 1, &(struct ibv_wc){0}));
    return tell(session, &session->sends, sizeof session->sends);
}

static struct session session_for_thread(void)
{
    return (struct session){.memory = memset(map_memory(MEMORY), 1, MEMORY),
                            .random = (unsigned)gettid(),
                            .channel = MUST(ibv_create_comp_channel(adapter.context))};
}

static void *be_client(void *unused)
{
    for (struct session session = session_for_thread();;) {
        struct sockaddr_un address = address_of(rand_r(&session.random) % WORKERS);
        session.socket = socket(AF_UNIX, SOCK_SEQPACKET, 0);
        if (connect(session.socket, (struct sockaddr *)&address, sizeof address)) {
            close(session.socket);
            continue;
        }
        if (open_session(&session) && use_server(&session))
            tally->sessions++;
        else
            tally->broken_sessions++;
        close_session(&session);
    }
    return NULL;
}

static void *be_server(void *listener)
{
    for (struct session session = session_for_thread();;) {
        CHECK((session.socket = accept(*(int *)listener, NULL, NULL)) >= 0);
        if (open_session(&session))
            serve(&session);
        close_session(&session);
    }
    return NULL;
}

void worker_run(int index)
{
    struct sockaddr_un address = address_of(index);
    int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    pthread_t thread;

    adapter = adapter_open(0);
    CHECK_OK(bind(listener, (struct sockaddr *)&address, sizeof address));
    CHECK_OK(listen(listener, WORKERS * THREADS));
    for (int i = 0; i < 2 * THREADS; i++)
        CHECK_OK(pthread_create(&thread, NULL, i % 2 ? be_client : be_server, &listener));
    for (;;)
        pause();
}
