/* Makes up a flow's requests, and posts them and their receives as time passes. */
#include "sim.h"

enum { POOL_SIZE = MAX_LENGTH + (1 << 16), UNRELIABLE_PACKETS = 5, MAX_GAP = 16 };

static const uint8_t *random_data(void)
{
    static uint8_t pool[POOL_SIZE];
    uint64_t state = 0;

    if (!pool[0])
        for (size_t i = 0; i < POOL_SIZE; i++)
            pool[i] = (uint8_t)(1 + random_next(&state) % 255);
    return pool + below(POOL_SIZE - MAX_LENGTH);
}

static uint8_t *allocate(struct process *process, uint32_t length, uint32_t alignment)
{
    uint32_t start = DIV_ROUND_UP(process->arena_used + 1 + below(MAX_GAP), alignment) * alignment;
    process->arena_used = start + length;
    REQUIRE(process->arena_used + MAX_GAP <= ARENA_SIZE, "the arena is too small");
    return process->arena + start;
}

static struct buffer scattered(struct process *process, uint32_t length)
{
    struct buffer buffer = {.count = chance(600) ? 1 : 1 + (int)below(SIM_MAX_SGE)};

    for (int i = 0; i < buffer.count; i++) {
        uint32_t size = i == buffer.count - 1 ? length : chance(100) ? 0 : below(length + 1);
        buffer.sges[i] = (struct ibv_sge){(uintptr_t)allocate(process, size, 1), size, process->key};
        length -= size;
    }
    return buffer;
}

static struct buffer contiguous(struct process *process, uint32_t length)
{
    return (struct buffer){{{(uintptr_t)allocate(process, length, length == 8 ? 8 : 1), length, process->key}}, 1};
}

static uint32_t unreliable_limit(const struct qp *qp)
{
    return qp->mtu * (qp->type == IBV_QPT_UD ? 1 : UNRELIABLE_PACKETS);
}

static uint32_t pick_length(const struct flow *flow)
{
    const struct qp *qp = &flow->from->eqp.qp;
    bool has_room = MAX(flow->from->process->arena_used, flow->to->process->arena_used) < ARENA_SIZE / 4;
    uint32_t edge = qp->mtu * (1 + below(4)) - 1 + below(3);

    if (!flow_is_reliable(flow))
        return chance(300) ? MIN(edge, unreliable_limit(qp)) : below(unreliable_limit(qp));
    if (flow->ping_pong && chance(800))
        return below(SIM_MAX_INLINE);
    if (!world.small && has_room && chance(10))
        return (256 << 10) + (chance(300) ? 0 : below(chance(100) ? MAX_LENGTH - (256 << 10) : 256 << 10));
    if (chance(300))
        return edge;
    return below(ONE_OF(2, SIM_MAX_INLINE, SIM_MAX_INLINE, qp->mtu, 4 * qp->mtu, world.small ? 8 * qp->mtu : 40000));
}

static uint8_t pick_opcode(const struct flow *flow, const struct request *previous)
{
    const struct qp *qp = &flow->from->eqp.qp;

    /* What an unreliable service delivers is recognised by its immediate. */
    if (!flow_is_reliable(flow))
        return qp->type == IBV_QPT_UD ? IBV_WR_SEND_WITH_IMM
                                      : ONE_OF(IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM);
    if (previous && previous->opcode == IBV_WR_BIND_MW)
        return IBV_WR_LOCAL_INV;
    if (previous && previous->window && previous->opcode == IBV_WR_RDMA_WRITE)
        return IBV_WR_SEND_WITH_INV;
    if (flow->ping_pong && chance(900))
        return IBV_WR_SEND;
    for (;;) {
        uint8_t opcode =
            ONE_OF(IBV_WR_SEND, IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE,
                   IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ, IBV_WR_RDMA_READ, IBV_WR_RDMA_READ,
                   IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_BIND_MW, WR_FLUSH, WR_ATOMIC_WRITE);
        if (qp_supports(qp, opcode))
            return opcode;
    }
}

static void plan_atomic(struct flow *flow, struct request *request)
{
    request->length = 8;
    request->local = contiguous(flow->from->process, 8);
    request->original = flow->word_value;
    request->swap_add = random_next(&sim_random);
    request->compare = flow->word_value + chance(300);
    if (request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        flow->word_value += request->swap_add;
    else if (request->compare == flow->word_value)
        flow->word_value = request->swap_add;
}

static void grant_window(struct flow *flow, struct request *request)
{
    struct process *target = flow->to->process;
    struct diagnosis why;

    request->window = process_new_window(target);
    request->rkey = request->window->value;
    struct window_bind bind = {request->remote.sges[0].addr, request->length, request->rkey, target->key,
                               IBV_ACCESS_REMOTE_WRITE};
    REQUIRE(!key_bind(&target->keys, &bind, SIM_PD, flow->to->eqp.qp.number, &why), "a bind failed");
}

/* A READ must see the WRITE before it, and must not see a fenced WRITE after it. */
static bool follow_on(struct request *request, struct request *previous)
{
    bool reads_back = request->opcode == IBV_WR_RDMA_READ && request_writes(previous);
    request->overwrites = request->opcode == IBV_WR_RDMA_WRITE && previous->opcode == IBV_WR_RDMA_READ;
    if (!reads_back && !request->overwrites)
        return false;
    previous->shares_target = true;
    request->remote = previous->remote;
    request->length = previous->length;
    request->data = reads_back ? previous->data : request->data;
    request->flags |= reads_back ? 0 : IBV_SEND_FENCE;
    return true;
}

static void plan_transfer(struct flow *flow, struct request *request, struct request *previous)
{
    bool reads = request->opcode == IBV_WR_RDMA_READ, reliable = flow_is_reliable(flow);
    bool may_follow =
        reliable && previous && previous->length < 65536 && (previous == flow->requests || !previous[-1].shares_target);

    request->length = request->opcode == WR_ATOMIC_WRITE ? 8 : pick_length(flow);
    if ((reads || request_writes(request)) && !(may_follow && chance(400) && follow_on(request, previous))) {
        request->remote = contiguous(flow->to->process, request->length);
        if (reads)
            buffer_fill(&request->remote, request->data);
        else if (reliable && request->opcode == IBV_WR_RDMA_WRITE && request->length && chance(200))
            grant_window(flow, request);
    }
    request->local = scattered(flow->from->process, request->length);
    if (!reads && request->length <= SIM_MAX_INLINE && chance(500))
        request->flags |= IBV_SEND_INLINE;
    if (!reliable)
        request->receive = scattered(flow->to->process, GRH_SIZE + unreliable_limit(&flow->from->eqp.qp));
    else if (request_has(request, WR_TAKES_RECEIVE))
        request->receive =
            scattered(flow->to->process, request_writes(request) ? 0 : request->length + ONE_OF(0, 1, 99));
}

static void plan_request(struct flow *flow, struct request *request, struct request *previous)
{
    request->opcode = pick_opcode(flow, previous);
    request->data = random_data();
    request->rkey = flow->to->process->key;
    request->flags = chance(100) ? IBV_SEND_FENCE : 0;
    request->flags |= chance(200) ? IBV_SEND_SOLICITED : 0;

    if (previous && (request->opcode == IBV_WR_LOCAL_INV || request->opcode == IBV_WR_SEND_WITH_INV))
        request->window = previous->window;
    if (request->opcode == IBV_WR_BIND_MW)
        request->window = process_new_window(flow->from->process);
    if (request_has(request, WR_LOCAL))
        request->flags |= IBV_SEND_SIGNALED;
    else if (request->opcode == IBV_WR_ATOMIC_CMP_AND_SWP || request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        plan_atomic(flow, request);
    else if (request->opcode != WR_FLUSH)
        plan_transfer(flow, request, previous);
}

static void plan_flow(struct flow *flow)
{
    const struct qp *qp = &flow->from->eqp.qp;
    uint64_t post_at = world.now, receive_at = world.now;
    unsigned unsignalled = 0;

    flow->count = qp_accepts_sends(qp) ? 1 + below(world.small ? 12 : MAX_REQUESTS) : 0;
    /* A slow program would have packets held for so long that the QPs behind them would be right to probe. */
    bool posts_all = flow_is_reliable(flow) || (world.clean && flow->to->process->program.is_slow);
    flow->receive_depth = posts_all ? MAX_REQUESTS : ONE_OF(1, 4, MAX_REQUESTS);
    flow->word = allocate(flow->to->process, 8, 8);
    flow->drain_at = flow->count && chance(200) ? world.now + below(MICROSECONDS(500)) : NEVER;
    for (unsigned i = 0; i < flow->count; i++) {
        struct request *request = &flow->requests[i];
        plan_request(flow, request, i ? request - 1 : NULL);
        if (chance(600) || i == flow->count - 1 || ++unsignalled >= qp->sq.ring.max_wr) {
            request->flags |= IBV_SEND_SIGNALED;
            unsignalled = 0;
        }
        if (request_has(request, WR_TAKES_RECEIVE))
            flow->messages++;
        request->post_at = post_at += chance(100) ? below(MICROSECONDS(300)) : 0;
        bool late = world.late_receives && flow_is_reliable(flow) && chance(200);
        request->receive_at = receive_at += late ? below(MILLISECONDS(1)) : 0;
    }
}

/* Request i waits for the messages among the peer's first i + `lead` requests. */
static void plan_replies(struct flow *flow, unsigned lead)
{
    const struct flow *incoming = &flow->to->flow;
    unsigned seen = 0, messages = 0;

    for (unsigned i = 0; i < flow->count; i++) {
        for (; seen < MIN(i + lead, incoming->count); seen++)
            if (request_has(&incoming->requests[seen], WR_TAKES_RECEIVE))
                messages++;
        flow->requests[i].replies_to = messages;
    }
}

void workload_plan(struct node *node)
{
    struct flow *first = &node->flow, *second = &node->peer->flow;

    first->ping_pong = second->ping_pong = node->eqp.qp.type == IBV_QPT_RC && chance(300);
    plan_flow(first);
    plan_flow(second);
    if (first->ping_pong) {
        plan_replies(first, 0);
        plan_replies(second, 1);
    }
    workload_post_receives(node);
    workload_post_receives(node->peer);
}

static struct send_wqe describe(const struct flow *flow, const struct request *request)
{
    struct send_wqe wqe = {.wr_id = (uint64_t)(request - flow->requests),
                           .immediate = request->window && !request_writes(request)
                                            ? request->window->value
                                            : (uint32_t)(request - flow->requests),
                           .srq_number = SIM_SRQ_NUMBER,
                           .opcode = request->opcode,
                           .flags = request->flags};
    const struct process *process = flow->from->process;

    if (flow->from->eqp.qp.type == IBV_QPT_UD) {
        wqe.datagram.path = flow->from->path;
        wqe.datagram.qp_number = flow->to->eqp.qp.number;
        wqe.datagram.qkey = SIM_QKEY;
    } else if (request->opcode == IBV_WR_BIND_MW) {
        wqe.bind =
            (struct window_bind){(uintptr_t)process->arena, 8, wqe.immediate, process->key, IBV_ACCESS_REMOTE_WRITE};
    } else {
        wqe.remote.address = request->remote.count ? request->remote.sges[0].addr : (uintptr_t)flow->word;
        wqe.remote.rkey = request->rkey;
        wqe.remote.swap_add = request->swap_add;
        wqe.remote.compare = request->compare;
        wqe.remote.flush = FLUSH_GLOBAL;
    }
    return wqe;
}

static void fill_wqe(struct send_wqe *wqe, const struct flow *flow, const struct request *request)
{
    const struct buffer *local = &request->local;

    *wqe = describe(flow, request);
    if (!request_has(request, WR_SCATTERS))
        buffer_fill(local, request->data);
    for (const struct ibv_sge *sge = local->sges; sge < local->sges + local->count; sge++) {
        if (wqe->flags & IBV_SEND_INLINE)
            memcpy((uint8_t *)wqe->sges + wqe->length, sge_memory(sge), sge->length);
        else
            wqe->sges[wqe->sge_count++] = *sge;
        wqe->length += sge->length;
    }
    if (request->flags & IBV_SEND_INLINE)
        buffer_fill(local, NULL);
}

/* For the request `ahead` places past the last that was posted. */
static uint64_t send_due(const struct flow *flow, unsigned ahead)
{
    if (flow->posted + ahead == flow->count || !send_queue_vacancy(&flow->from->eqp.qp.sq, ahead))
        return NEVER;
    const struct request *request = &flow->requests[flow->posted + ahead];
    return flow->to->flow.messages_polled >= request->replies_to ? request->post_at : NEVER;
}

static bool post_sends(struct node *node)
{
    struct flow *flow = &node->flow;
    unsigned count = 0;

    if (send_due(flow, 0) > world.now)
        return false;
    lock_take(&node->eqp.lock);
    for (unsigned limit = ONE_OF(1, 1, 1, 4, MAX_REQUESTS); count < limit && send_due(flow, count) <= world.now;
         count++)
        fill_wqe(send_queue_vacancy(&node->eqp.qp.sq, count), flow, &flow->requests[flow->posted + count]);
    flow->posted += count;
    engine_qp_post_and_unlock(&node->eqp, count, &node->process->program.caller);
    return true;
}

static uint64_t receive_due(const struct flow *flow)
{
    if (flow->receives_posted >= MIN(flow->count, flow->messages_polled + flow->receive_depth))
        return NEVER;
    return flow->requests[flow->receives_posted].receive_at;
}

void workload_post_receives(struct node *node)
{
    struct flow *flow = &node->peer->flow;

    for (; receive_due(flow) <= world.now; flow->receives_posted++) {
        struct buffer *buffer = &flow->requests[flow->receives_posted].receive;
        struct ibv_recv_wr wr = {.wr_id = flow->receives_posted, .sg_list = buffer->sges, .num_sge = buffer->count};
        if (buffer->count)
            node_post_receive(node, &wr);
    }
}

static uint64_t modify_due(const struct node *node)
{
    return node->eqp.qp.state == IBV_QPS_SQD && node->drained ? world.now : node->flow.drain_at;
}

/* Drains the send queue once, and starts it again when the event has come. */
static void modify(struct node *node)
{
    if (node->eqp.qp.state == IBV_QPS_SQD) {
        REQUIRE(node->eqp.qp.requester.probe_at == NEVER, "a drained QP has work under way");
        owner_modify(&node->eqp, NULL, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, IBV_QP_STATE);
        return;
    }
    node->flow.drain_at = NEVER;
    owner_modify(&node->eqp, NULL, &(struct ibv_qp_attr){.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1},
                 IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY);
}

uint64_t workload_due(const struct node *node)
{
    return MIN(MIN(receive_due(&node->peer->flow), send_due(&node->flow, 0)), modify_due(node));
}

bool workload_run(struct node *node)
{
    /* A real program would wait for the worker's lock. This one tries again at its next step. */
    bool lock_is_free = node->process->background.state != THREAD_BEFORE_SLEEP;

    workload_post_receives(node);
    if (lock_is_free && modify_due(node) <= world.now)
        modify(node);
    return post_sends(node);
}

bool workload_is_done(const struct node *node)
{
    const struct flow *incoming = &node->peer->flow;

    if (flow_is_reliable(incoming) && incoming->messages_polled < incoming->messages)
        return false;
    return node->flow.retired == node->flow.count;
}
