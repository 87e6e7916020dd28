/* What must be true of memory and completions. Checked memory is cleared, so that a second placement shows too. */
#include "sim.h"

#define CHECK(flow, request, condition)                                                                                \
    REQUIRE(condition, "QP %#x, request %td (%s, %u bytes): not true that %s", (flow)->from->eqp.qp.number,            \
            (request) - (flow)->requests, wr_table[(request)->opcode].name, (request)->length, #condition)

static void fill_part(const struct buffer *buffer, const uint8_t *data, uint32_t length)
{
    for (int i = 0; i < buffer->count; i++) {
        uint32_t size = MIN(buffer->sges[i].length, length);
        if (data) {
            memcpy(sge_memory(&buffer->sges[i]), data, size);
            data += size;
        } else {
            memset(sge_memory(&buffer->sges[i]), 0, size);
        }
        length -= size;
    }
}

void buffer_fill(const struct buffer *buffer, const uint8_t *data)
{
    fill_part(buffer, data, UINT32_MAX);
}

static bool holds(const struct buffer *buffer, uint32_t offset, const void *data, uint32_t length)
{
    for (int i = 0; i < buffer->count; i++) {
        uint32_t skipped = MIN(offset, buffer->sges[i].length), size = MIN(buffer->sges[i].length - skipped, length);
        if (memcmp(sge_memory(&buffer->sges[i]) + skipped, data, size) != 0)
            return false;
        data = (const uint8_t *)data + size;
        offset -= skipped;
        length -= size;
    }
    return length == 0;
}

static bool is_bound(struct node *node, const struct key *window)
{
    struct key_request request = {window->value, IBV_ACCESS_REMOTE_WRITE, SIM_PD, node->eqp.qp.number,
                                  .any_range = true};
    struct key *key = key_pin(&node->process->keys, &request, &(struct diagnosis){0});
    if (key)
        key_unpin(key);
    return key;
}

/* Every WRITE before request `end` must be in place. */
static void require_placed(struct flow *flow, unsigned end)
{
    for (; flow->placed < end; flow->placed++) {
        const struct request *request = &flow->requests[flow->placed];
        if (request_writes(request))
            CHECK(flow, request, holds(&request->remote, 0, request->data, request->length));
    }
}

void model_watch(struct flow *flow)
{
    for (unsigned i = flow->placed; i < flow->posted && flow_is_reliable(flow); i++) {
        const struct request *request = &flow->requests[i];
        if (!request_writes(request) || !request->length || request->overwrites)
            continue;
        const uint8_t *target = sge_memory(request->remote.sges);
        if (target[0] || target[request->length - 1])
            require_placed(flow, target[request->length - 1] ? i + 1 : i);
    }
}

static void retire(struct flow *flow)
{
    const struct request *request = &flow->requests[flow->retired++];

    if (flow_is_reliable(flow)) {
        require_placed(flow, flow->retired);
        if (request_has(request, WR_TAKES_RECEIVE))
            CHECK(flow, request, flow->received >= flow->retired);
        if (request->opcode == IBV_WR_RDMA_READ)
            CHECK(flow, request, holds(&request->local, 0, request->data, request->length));
        else if (request_has(request, WR_SCATTERS))
            CHECK(flow, request, holds(&request->local, 0, &request->original, 8));
        if (request_has(request, WR_LOCAL))
            CHECK(flow, request, is_bound(flow->from, request->window) == (request->opcode == IBV_WR_BIND_MW));
        if (!request->shares_target)
            buffer_fill(&request->remote, NULL);
    }
    buffer_fill(&request->local, NULL);
}

static void check_send(struct flow *flow, const struct ibv_wc *wc)
{
    REQUIRE(wc->wr_id >= flow->retired && wc->wr_id < flow->posted, "send %d completed out of turn", (int)wc->wr_id);
    while (flow->retired <= wc->wr_id) {
        const struct request *request = &flow->requests[flow->retired];
        CHECK(flow, request, !(request->flags & IBV_SEND_SIGNALED) == (flow->retired < wc->wr_id));
        retire(flow);
    }
    const struct request *request = &flow->requests[wc->wr_id];
    CHECK(flow, request, wc->opcode == wr_table[request->opcode].completion && wc->byte_len == request->length);
}

static void check_message(struct flow *flow, const struct request *request, const struct completion *completion)
{
    const struct ibv_wc *wc = &completion->wc;
    uint32_t offset = flow->to->eqp.qp.type == IBV_QPT_UD ? GRH_SIZE : 0;
    bool immediate = request->opcode == IBV_WR_SEND_WITH_IMM || request_writes(request);

    CHECK(flow, request, wc->byte_len == offset + request->length && wc->src_qp == flow->from->eqp.qp.number);
    CHECK(flow, request, completion->solicited == !!(request->flags & IBV_SEND_SOLICITED));
    CHECK(flow, request, wc->opcode == (request_writes(request) ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV));
    CHECK(flow, request, immediate == !!(wc->wc_flags & IBV_WC_WITH_IMM));
    CHECK(flow, request, !immediate || wc->imm_data == request - flow->requests);
    if (request_writes(request))
        CHECK(flow, request, holds(&request->remote, 0, request->data, request->length));
    else
        CHECK(flow, request, holds(&flow->requests[wc->wr_id].receive, offset, request->data, request->length));
    if (request->opcode == IBV_WR_SEND_WITH_INV)
        CHECK(flow, request, wc->invalidated_rkey == request->window->value && !is_bound(flow->to, request->window));
}

static unsigned next_message(const struct flow *flow)
{
    unsigned index = flow->received;
    while (index < flow->count && !request_has(&flow->requests[index], WR_TAKES_RECEIVE))
        index++;
    return index;
}

/* An unreliable service may lose, repeat and reorder messages as its link does, but delivers each one whole. */
static void check_receive(struct flow *flow, const struct completion *completion)
{
    bool reliable = flow_is_reliable(flow);
    uint64_t index = reliable ? completion->wc.wr_id : completion->wc.imm_data;

    REQUIRE(index < flow->posted, "message %d arrived before it was sent", (int)index);
    const struct request *request = &flow->requests[index];
    if (reliable || world.clean)
        CHECK(flow, request, index == next_message(flow));
    flow->received = (unsigned)index + 1;
    check_message(flow, request, completion);
    if (reliable) {
        require_placed(flow, flow->received);
        fill_part(&request->receive, NULL, request->length);
    }
}

void model_complete(struct node *node, const struct completion *completion)
{
    REQUIRE(completion->wc.status == IBV_WC_SUCCESS, "QP %#x, request %d: status %d, cause %d", node->eqp.qp.number,
            (int)completion->wc.wr_id, completion->wc.status, node->eqp.qp.why.cause);
    if (completion->is_receive)
        check_receive(&node->peer->flow, completion);
    else
        check_send(&node->flow, &completion->wc);
}

static void finish_unreliable(struct flow *flow)
{
    if (world.clean)
        require_placed(flow, flow->count);
    for (const struct request *request = flow->requests; request < flow->requests + flow->count; request++) {
        const uint8_t *target = sge_memory(request->remote.sges);
        for (uint32_t i = 0; request_writes(request) && i < request->length; i++)
            CHECK(flow, request, target[i] == 0 || target[i] == request->data[i]);
        buffer_fill(&request->remote, NULL);
        buffer_fill(&request->receive, NULL);
    }
}

static void finish_flow(struct flow *flow)
{
    const struct qp *qp = &flow->from->eqp.qp;

    REQUIRE(qp->state == IBV_QPS_RTS, "QP %#x ends in state %d", qp->number, qp->state);
    REQUIRE(flow->retired == flow->count, "QP %#x is stuck at request %u", qp->number, flow->retired);
    if (flow_is_reliable(flow) || world.clean)
        REQUIRE(next_message(flow) == flow->count, "a message of QP %#x never arrived", qp->number);
    if (!flow_is_reliable(flow))
        finish_unreliable(flow);
    REQUIRE(memcmp(flow->word, &flow->word_value, 8) == 0, "QP %#x: an atomic did not run once", qp->number);
    memset(flow->word, 0, 8);
}

static void check_counters(const uint64_t *counters)
{
    if (world.clean)
        REQUIRE(!counters[COUNTER_PROBES] && (world.late_receives || !counters[COUNTER_RESENT_PACKETS]),
                "packets were sent again though none was lost");
    if (world.small)
        REQUIRE(!counters[COUNTER_TIMEOUTS], "one lost packet cost a timeout");
}

void model_finish(void)
{
    EACH_NODE (node) {
        finish_flow(&node->flow);
        check_counters(node->eqp.counters);
    }
    EACH_PROCESS (process)
        REQUIRE(!process->arena[0] && memcmp(process->arena, process->arena + 1, process->arena_used + 8) == 0,
                "a byte changed outside its target, or after its completion");
}
