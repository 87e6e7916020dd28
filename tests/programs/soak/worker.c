/*
 * A session is an RC connection on which the client sends, writes, reads and adds at random. Every byte is checked,
 * every request must complete once and in order, and only the death of the other process excuses an error.
 *
 * QPs are reused as in a pool. A thread may keep its QP for the next session, and both ends of a session may reset with
 * requests in flight and start again.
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
enum { LAST_PSN = 0xffffff, PSN_STEP = 1 << 18 };
enum kind { SEND, WRITE_AND_READ, ADD, KINDS };

static struct adapter adapter;

struct greeting {
    struct qp_address qp;
    uint64_t address, rkey, seed;
};

/* The client's last word on a connection. */
struct farewell {
    uint64_t sends, starts_again;
};

/* One thread's. The first SLOTS buffers are sources or receives, and the rest the targets of WRITEs or READs. */
struct session {
    uint8_t *memory;
    unsigned random;
    int socket;
    bool is_steady; /* its peers are never stopped or killed */
    uint32_t first_psn;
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

/* Each worker has a listener, and each survivor a second one for steady sessions. */
static struct sockaddr_un address_of(int listener)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "soak/%d/%d", getppid(), listener);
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

/* Beyond all that one connection uses, for when packets of the last may still come. They would fool an adapter too. */
static void choose_new_psn(struct session *session)
{
    session->first_psn = (session->first_psn + PSN_STEP + rand_r(&session->random) % PSN_STEP) & LAST_PSN;
}

/* Each end is in RESET when it greets, so nothing of an earlier connection between the two is sent afterwards. */
static bool connect_qp(struct session *session)
{
    char ready = 0;

    session->sends = session->adds = 0;
    memset(session->memory + COUNTER, 0, 8);
    session->ours = (struct greeting){qp_address(&adapter, session->qp), (uintptr_t)session->memory, session->mr->rkey,
                                      (uint64_t)rand_r(&session->random) << 20};
    session->ours.qp.psn = session->first_psn;
    if (!tell(session, &session->ours, sizeof session->ours) || !hear(session, &session->theirs, sizeof session->ours))
        return false;
    struct ibv_qp_attr attributes = qp_attributes(&adapter, session->qp, &session->theirs.qp);
    attributes.sq_psn = session->first_psn;
    qp_raise(session->qp, attributes, IBV_QPS_RTS);
    return tell(session, &ready, 1) && hear(session, &ready, 1);
}

static bool open_session(struct session *session)
{
    bool is_new = !session->qp;

    if (is_new) {
        session->cq = MUST(ibv_create_cq(adapter.context, 4 * SLOTS, NULL, session->channel, 0));
        session->qp = qp_new(adapter.pd, IBV_QPT_RC, session->cq, 2 * SLOTS);
    }
    session->mr = MUST(ibv_reg_mr(adapter.pd, session->memory, MEMORY, FULL_ACCESS));
    if (is_new && !path_delays_packets)
        session->first_psn = qp_address(&adapter, session->qp).psn;
    else
        choose_new_psn(session);
    return connect_qp(session);
}

/* For a QP that has been reset. */
static bool reconnect_qp(struct session *session)
{
    if (path_delays_packets)
        choose_new_psn(session);
    return connect_qp(session);
}

static void close_session(struct session *session)
{
    if (rand_r(&session->random) % 2) {
        qp_move(session->qp, IBV_QPS_RESET);
    } else {
        CHECK_OK(ibv_destroy_qp(session->qp));
        CHECK_OK(ibv_destroy_cq(session->cq));
        session->qp = NULL;
    }
    CHECK_OK(ibv_dereg_mr(session->mr));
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

/* True if the client starts again. */
static bool serve(struct session *session)
{
    struct ibv_wc completion;
    struct farewell farewell;

    for (uint64_t slot = 0; slot < SLOTS; slot++)
        CHECK_OK(post_receive(session->qp, slot, buffer(session, slot, LARGEST)));
    while (sleep_for_completion(session, &completion, session->socket))
        check_receive(session, &completion);
    if (!hear(session, &farewell, sizeof farewell))
        return false;
    if (farewell.starts_again) {
        qp_move(session->qp, IBV_QPS_RESET);
        return true;
    }
    while (ibv_poll_cq(session->cq, 1, &completion))
        check_receive(session, &completion);
    CHECK_EQUAL(session->sends, farewell.sends);
    return false;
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

static bool run_steps(struct session *session)
{
    uint64_t count = 1 + rand_r(&session->random) % MOST_STEPS, window = 1 + rand_r(&session->random) % SLOTS;
    bool sleeps = rand_r(&session->random) % 4;

    for (uint64_t posted = 0, finished = 0; finished < count; finished++) {
        while (posted < count && posted < finished + window)
            post_step(session, posted++);
        if (!finish_step(session, finished, sleeps))
            return false;
        tally->steady_steps += session->is_steady;
    }
    CHECK(!ibv_poll_cq(session->cq, 1, &(struct ibv_wc){0}));
    return true;
}

/* The requests are the connection's first, so that each has a PSN which the next connection expects. */
static bool start_again(struct session *session)
{
    for (uint64_t id = 0, count = 1 + rand_r(&session->random) % SLOTS; id < count; id++)
        post_step(session, id);
    qp_move(session->qp, IBV_QPS_RESET);
    tally->resets++;
    return tell(session, &(struct farewell){.starts_again = true}, sizeof(struct farewell)) && reconnect_qp(session);
}

static bool use_server(struct session *session)
{
    while (rand_r(&session->random) % 2)
        if (!start_again(session))
            return false;
    return run_steps(session) && tell(session, &(struct farewell){.sends = session->sends}, sizeof(struct farewell));
}

static struct session session_for_thread(void)
{
    return (struct session){.memory = memset(map_memory(MEMORY), 1, MEMORY),
                            .random = (unsigned)gettid(),
                            .first_psn = (uint32_t)gettid() * 2654435761U,
                            .channel = MUST(ibv_create_comp_channel(adapter.context))};
}

static void *be_client(void *is_steady)
{
    struct session session = session_for_thread();

    for (session.is_steady = is_steady;;) {
        int server = is_steady ? WORKERS + rand_r(&session.random) % SURVIVORS : rand_r(&session.random) % WORKERS;
        struct sockaddr_un address = address_of(server);
        session.socket = socket(AF_UNIX, SOCK_SEQPACKET, 0);
        if (connect(session.socket, (struct sockaddr *)&address, sizeof address)) {
            close(session.socket);
            continue;
        }
        if (open_session(&session) && use_server(&session))
            tally->sessions++;
        else if (is_steady && !tally->is_over)
            FAIL("a session between survivors was cut off");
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
        for (bool is_connected = open_session(&session); is_connected;)
            is_connected = serve(&session) && reconnect_qp(&session);
        close_session(&session);
    }
    return NULL;
}

static int listen_as(int index)
{
    struct sockaddr_un address = address_of(index);
    int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);

    CHECK_OK(bind(listener, (struct sockaddr *)&address, sizeof address));
    CHECK_OK(listen(listener, WORKERS * THREADS));
    return listener;
}

static void start_thread(void *(*run)(void *), void *argument)
{
    pthread_t thread;
    CHECK_OK(pthread_create(&thread, NULL, run, argument));
}

void worker_run(int index)
{
    adapter = adapter_open(0);
    int listener = listen_as(index), steady_listener = index < SURVIVORS ? listen_as(WORKERS + index) : -1;

    for (int i = 0; i < THREADS; i++) {
        start_thread(be_server, &listener);
        start_thread(be_client, NULL);
    }
    if (index < SURVIVORS) {
        start_thread(be_server, &steady_listener);
        start_thread(be_client, &steady_listener);
    }
    for (;;)
        pause();
}
