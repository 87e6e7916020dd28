/* The program at both ends of a connection. It keeps its requests outstanding, and checks every byte. */
#include "paths.h"

/* How long the witness waits between requests, as a part of the time that the run has taken so far. */
enum { WITNESS_PAUSE_DIVISOR = 8 };

/* Every host registers the same memory. It starts with the pool, from which all data is sent. */
uint8_t *connection_arena(void)
{
    static uint8_t arena[ARENA_SIZE];
    uint64_t state = 0;

    if (!arena[0])
        for (size_t i = 0; i < POOL_SIZE; i++)
            arena[i] = (uint8_t)(1 + random_next(&state) % 255);
    return arena;
}

static uint8_t *source_of(const struct connection *connection, uint32_t index)
{
    return connection_arena() + ((uint64_t)(connection - world.connections) * 977 + index) % (POOL_SIZE / 2);
}

static uint8_t *target_of(const struct connection *connection, uint32_t index)
{
    return connection->targets + (size_t)(index % connection->plan->depth) * connection->plan->length;
}

static bool is_witness(const struct connection *connection)
{
    return connection == world.connections;
}

static bool host_may_fail_it(const struct host *host)
{
    return host->fate == HOST_DIES || (host->fate == HOST_STOPS && !world.plan->is_local);
}

static void check_failure(const struct connection *connection, enum ibv_wc_status status)
{
    bool loses_an_end = connection->fate == CONNECTION_DESTROYED || host_may_fail_it(connection->responder.host) ||
                        host_may_fail_it(connection->requester.host);

    /* A path does not deliver if it has dropped more than an adapter would have sent. */
    if (status == IBV_WC_RETRY_EXC_ERR && !loses_an_end && connection->dropped > world.plan->attr.retry_cnt) {
        world.outcome.locked_out++;
        return;
    }
    REQUIRE((status == IBV_WC_RETRY_EXC_ERR && loses_an_end) ||
                (status == IBV_WC_RNR_RETRY_EXC_ERR && connection->fate == CONNECTION_NOT_READY),
            "no progress: request %u of connection %td ended with status %d", connection->completed,
            connection - world.connections, status);
}

static void end_connection(struct connection *connection)
{
    if (is_witness(connection))
        world.witness_at = NEVER - 1;
    else if (!connection->has_ended)
        world.running--;
    connection->has_ended = true;
}

static void check_data(const struct connection *connection, uint32_t index)
{
    uint8_t *target = target_of(connection, index);

    REQUIRE(memcmp(target, source_of(connection, index), connection->plan->length) == 0,
            "request %u of connection %td has wrong bytes", index, connection - world.connections);
    target[0] = 0;
}

static bool complete(struct qp *qp, const struct completion *completion)
{
    struct end *end = CONTAINER_OF(qp, struct end, eqp.qp);
    struct connection *connection = end->connection;

    if (completion->wc.status != IBV_WC_SUCCESS) {
        if (!connection->has_ended)
            check_failure(connection, completion->wc.status);
        end_connection(connection);
        return true;
    }
    uint32_t index = completion->is_receive ? connection->received++ : connection->completed++;
    REQUIRE(completion->wc.wr_id == index, "a completion is out of order");
    if (completion->is_receive || connection->plan->opcode != IBV_WR_SEND)
        check_data(connection, index);
    if (!completion->is_receive)
        qp->sq.released = completion->released;
    if (!end->completed.linked)
        list_append(&end->host->completed, &end->completed);
    return true;
}

static void raise_event(struct qp *qp, enum ibv_event_type event)
{
    REQUIRE(event == IBV_EVENT_COMM_EST, "QP %#x has raised event %d", qp->number, event);
}

static void open_end(struct end *end, struct connection *connection, uint8_t host)
{
    static const struct transport_ops ops = {ENGINE_TRANSPORT_OPS, .complete = complete, .raise = raise_event};
    uint32_t depth = connection->plan->depth;

    *end = (struct end){.host = &world.hosts[host], .connection = connection, .is_open = true};
    end->eqp.qp =
        (struct qp){.ops = &ops, .keys = &end->host->keys, .pd = SIM_PD, .type = IBV_QPT_RC, .signal_all = true};
    owner_open(&end->eqp, &end->host->worker, &end->host->port, (struct ibv_qp_cap){depth, depth, 1, 1, 0});
}

static void connect_end(struct end *end, const struct end *other, uint32_t send_psn, uint32_t receive_psn)
{
    struct path path = {
        .source = end->host->address, .destination = other->host->address, .hop_limit = 64, .global = true};
    struct ibv_qp_attr attr = world.plan->attr;

    attr.sq_psn = send_psn;
    attr.rq_psn = receive_psn;
    attr.dest_qp_num = other->eqp.qp.number;
    owner_connect(&end->eqp, attr, &path);
}

static void post_receives(struct connection *connection)
{
    const struct connection_plan *plan = connection->plan;
    struct end *end = &connection->responder;

    if (plan->opcode != IBV_WR_SEND || connection->fate == CONNECTION_NOT_READY || !end->is_open)
        return;
    for (; connection->receives_posted < connection->received + plan->depth; connection->receives_posted++) {
        struct ibv_sge sge = {(uintptr_t)target_of(connection, connection->receives_posted), plan->length,
                              end->host->key};
        struct ibv_recv_wr wr = {.wr_id = connection->receives_posted, .sg_list = &sge, .num_sge = 1};
        REQUIRE(qp_post_receive(&end->eqp.qp, &wr) == 0, "a receive was refused");
    }
}

uint8_t *connection_open(struct connection *connection, const struct connection_plan *plan, uint8_t *memory)
{
    uint32_t psn = below(PSN_MASK);

    *connection =
        (struct connection){.plan = plan, .fate = world.has_fates ? plan->fate : CONNECTION_HEALTHY, .targets = memory};
    open_end(&connection->requester, connection, plan->requester);
    open_end(&connection->responder, connection, plan->responder);
    connect_end(&connection->requester, &connection->responder, psn, 0);
    connect_end(&connection->responder, &connection->requester, 0, psn);
    post_receives(connection);
    for (uint32_t i = 0; i < plan->depth; i++)
        *target_of(connection, i) = 0;
    return memory + (size_t)plan->depth * plan->length;
}

static void reset_one_end(struct connection *connection)
{
    bool resets_requester = chance(500);
    struct end *end = resets_requester ? &connection->requester : &connection->responder;
    struct ibv_qp_attr attr;

    qp_query(&end->eqp.qp, &attr);
    owner_modify(&end->eqp, NULL, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RESET}, IBV_QP_STATE);
    connect_end(end, resets_requester ? &connection->responder : &connection->requester, attr.sq_psn, attr.rq_psn);
    if (!resets_requester)
        connection->receives_posted = connection->received;
    post_receives(connection);
    connection->was_reset = true;
}

static void post_request(struct connection *connection)
{
    const struct connection_plan *plan = connection->plan;
    struct end *end = &connection->requester;
    uint32_t index = connection->posted++;
    bool reads = plan->opcode == IBV_WR_RDMA_READ;
    uintptr_t source = (uintptr_t)source_of(connection, index), target = (uintptr_t)target_of(connection, index);

    lock_take(&end->eqp.lock);
    struct send_wqe *wqe = send_queue_vacancy(&end->eqp.qp.sq, 0);
    *wqe = (struct send_wqe){.wr_id = index,
                             .length = plan->length,
                             .opcode = plan->opcode,
                             .flags = IBV_SEND_SIGNALED,
                             .sge_count = 1,
                             .remote = {.address = reads ? source : target, .rkey = connection->responder.host->key}};
    wqe->sges[0] = (struct ibv_sge){reads ? target : source, plan->length, end->host->key};
    connection->posted_at = world.now;
    engine_qp_post_and_unlock(&end->eqp, 1, &end->host->caller);
}

/* A connection that is to be reset lets its first requests finish. */
void connection_post(struct connection *connection)
{
    const struct connection_plan *plan = connection->plan;
    bool awaits_reset = connection->fate == CONNECTION_RESET && !connection->was_reset && connection->posted;

    if (awaits_reset && connection->completed < connection->posted)
        return;
    if (awaits_reset && !host_is_dead(connection->responder.host))
        reset_one_end(connection);
    while (!connection->has_ended && connection->posted < MIN(plan->count, connection->completed + plan->depth))
        post_request(connection);
}

void connection_serve(struct end *end)
{
    struct connection *connection = end->connection;

    if (end == &connection->responder) {
        post_receives(connection);
    } else if (is_witness(connection)) {
        world.outcome.worst_latency = MAX(world.outcome.worst_latency, world.now - connection->posted_at);
        world.witness_at = world.now + (world.now - START) / WITNESS_PAUSE_DIVISOR;
        if (world.now < START + world.plan->start_at)
            world.witness_at = MIN(world.witness_at, START + world.plan->start_at);
    } else if (connection->completed == connection->plan->count) {
        end_connection(connection);
    } else {
        connection_post(connection);
    }
}

void end_close(struct end *end)
{
    if (!end->is_open)
        return;
    end->is_open = false;
    list_remove(&end->host->completed, &end->completed);
    owner_close(&end->eqp, world.outcome.counters);
    if (end == &end->connection->requester)
        end_connection(end->connection);
}
