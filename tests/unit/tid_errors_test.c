/* Two QPs back to back. Each mishap is played as plain RC and as TID RDMA, and programs must see no difference. */
#include <stdlib.h>

#include "script.h"

enum { LENGTH = 100 * MTU + 5, REQUESTS = 3, MAX_PARCELS = 4096, MIDWAY = 30 };

enum mistake {
    NOTHING,
    /* These are in one request. */
    BAD_RKEY,
    BAD_RANGE,
    BAD_LKEY,
    /* These are there from the start. */
    NO_QP_RIGHTS,
    NO_READ_RESOURCES,
    SMALLER_MTU,
    LARGER_MTU,
    FULL_CQ,
    FULL_PACKETS_LOST,
    TAMPERING,
    /* These come in the middle of the first transfer. */
    REMOTE_REGION_GOES,
    LOCAL_REGION_GOES,
    REQUESTER_FAILS,
    RESPONDER_FAILS,
    RESPONDER_RESETS,
    DRAIN,
    MIGRATION,
};

struct outcome {
    int statuses[REQUESTS];
    unsigned completions, events[2][IBV_EVENT_WQ_FATAL + 1];
    enum ibv_qp_state states[2];
};

static struct {
    struct side {
        struct host host;
        struct endpoint endpoint;
        struct key *region;
        uint8_t memory[REQUESTS * LENGTH];
    } sides[2];
    struct queued {
        struct side *to;
        struct path path;
        struct packet packet;
        uint8_t payload[2 * MTU];
    } queue[MAX_PARCELS];
    unsigned sent, delivered, data_packets;
    enum mistake mistake;
    uint64_t now;
    struct outcome outcome;
} * pair;

#define REQUESTER (&pair->sides[0])
#define RESPONDER (&pair->sides[1])

/* Changes a field of some TID packets, as a peer that can compute an ICRC might. */
static void tamper(struct queued *queued)
{
    static uint64_t random;
    struct packet *packet = &queued->packet;
    uint32_t *fields[] = {&packet->psn,
                          &packet->dma_length,
                          &packet->kdeth.offset,
                          &packet->kdeth.flow_psn,
                          &packet->kdeth.verbs_psn,
                          &packet->kdeth.resync_psn};
    uint64_t choice = random_next(&random);

    if (!opcode_has(packet->opcode, HAS_KDETH) || random_next(&random) % (packet->length > TID_GRANT_SIZE ? 200 : 10))
        return;
    if (choice % 4 == 0)
        *fields[(choice >> 8) % ARRAY_SIZE(fields)] ^= 1U << (choice >> 16) % (choice & 4 ? 3 : 31);
    else if (choice % 4 == 1)
        packet->opcode = OPCODE_TID_WRITE_REQUEST + (choice >> 8) % 8;
    else if (choice % 16 == 2)
        packet->length = (choice >> 8) % sizeof queued->payload;
    else
        queued->payload[(choice >> 8) % TID_GRANT_SIZE] ^= (uint8_t)(choice >> 16);
}

static int emit(struct endpoint *endpoint, const struct path *path, const struct packet *run,
                const struct span *payload)
{
    for (uint32_t i = 0; i < packet_count(run); i++) {
        assert_true(pair->sent - pair->delivered < MAX_PARCELS);
        struct queued *queued = &pair->queue[pair->sent % MAX_PARCELS];
        queued->to = endpoint == &REQUESTER->endpoint ? RESPONDER : REQUESTER;
        queued->path = *path;
        queued->packet = *run;
        packet_narrow(&queued->packet, i, 1);
        span_read(payload, i * run->mtu, queued->payload, queued->packet.length, NULL);
        queued->packet.payload = queued->payload;
        queued->packet.mtu = 0;
        if (pair->mistake == TAMPERING)
            tamper(queued);
        pair->sent += pair->mistake != FULL_PACKETS_LOST || queued->packet.length < MTU;
    }
    return (int)packet_count(run);
}

static bool complete(struct endpoint *endpoint, const struct completion *completion)
{
    if (pair->mistake == FULL_CQ)
        return false;
    assert_int_equal(completion->wc.wr_id, pair->outcome.completions);
    pair->outcome.statuses[pair->outcome.completions++] = completion->wc.status;
    return true;
}

static void move(struct side *side, enum ibv_qp_state state, int mask)
{
    struct ibv_qp_attr attr = {.qp_state = state, .en_sqd_async_notify = 1};
    assert_true(endpoint_modify(&side->endpoint, &attr, IBV_QP_STATE | mask));
}

static void strike_midway(void)
{
    struct side *owner = pair->mistake == LOCAL_REGION_GOES ? REQUESTER : RESPONDER;

    if (pair->mistake == REMOTE_REGION_GOES || pair->mistake == LOCAL_REGION_GOES)
        assert_true(key_destroy(&owner->host.keys, owner->region));
    else if (pair->mistake == REQUESTER_FAILS)
        move(REQUESTER, IBV_QPS_ERR, 0);
    else if (pair->mistake == RESPONDER_FAILS || pair->mistake == RESPONDER_RESETS)
        move(RESPONDER, pair->mistake == RESPONDER_FAILS ? IBV_QPS_ERR : IBV_QPS_RESET, 0);
    else if (pair->mistake == DRAIN)
        move(REQUESTER, IBV_QPS_SQD, IBV_QP_EN_SQD_ASYNC_NOTIFY);
    else if (pair->mistake == MIGRATION)
        assert_true(endpoint_modify(&REQUESTER->endpoint, &(struct ibv_qp_attr){0}, IBV_QP_PATH_MIG_STATE));
}

static uint64_t serve(struct qp *qp)
{
    qp_expire(qp, pair->now);
    while (qp_respond(qp, true) == TRANSMIT_TURN_OVER)
        continue;
    qp_probe(qp);
    while (qp_request(qp, pair->now) == TRANSMIT_TURN_OVER)
        continue;
    while (qp_has_grants(qp) && qp_grant(qp, true, pair->now) == TRANSMIT_TURN_OVER)
        continue;
    return qp_deadline(qp);
}

/* Long enough for retries to run out, which tampering may put off. */
static void run(void)
{
    uint64_t end = pair->now + (pair->mistake == TAMPERING ? MILLISECONDS(20000) : MILLISECONDS(3000));

    while (pair->now < end) {
        uint64_t first = serve(&REQUESTER->endpoint.qp), second = serve(&RESPONDER->endpoint.qp);
        if (pair->delivered == pair->sent) {
            pair->now = MIN(MIN(first, second), end);
            continue;
        }
        struct queued *queued = &pair->queue[pair->delivered++ % MAX_PARCELS];
        pair->now += MICROSECONDS(1);
        if (queued->packet.length == MTU && ++pair->data_packets == MIDWAY)
            strike_midway();
        qp_receive(&queued->to->endpoint.qp, &queued->path, &queued->packet, true, pair->now);
    }
}

static void open_side(uint8_t index, enum mistake mistake, bool extensions)
{
    struct side *side = &pair->sides[index];
    struct qp *qp = &side->endpoint.qp;
    struct path path = host_path(LINK_ROCE, false, 1 + index, 2 - index);
    struct ibv_qp_attr attr = endpoint_defaults(index ? OUR_QP : PEER_QP);

    host_open(&side->host, &path, 32 << 10, true);
    side->host.tid.min_length = LENGTH;
    side->region = host_register(&side->host, side->memory, sizeof side->memory, ALL_RIGHTS);
    endpoint_open(&side->endpoint, &side->host, IBV_QPT_RC, index ? PEER_QP : OUR_QP, 8, false);
    side->endpoint.emit = emit;
    side->endpoint.complete = complete;
    tid_attach(qp, extensions ? &side->host.tid : NULL, &side->host.tid_peer);
    if (index) {
        attr.path_mtu += (mistake == LARGER_MTU) - (mistake == SMALLER_MTU);
        attr.max_dest_rd_atomic *= mistake != NO_READ_RESOURCES;
    }
    assert_true(endpoint_advance(&side->endpoint, attr, IBV_QPS_RTS));
    if (mistake == MIGRATION) {
        qp->alternate_path = host_path(LINK_ROCE, false, 3 + index, 4 - index);
        qp->attr.alt_timeout = attr.timeout;
        qp->attr.path_mig_state = IBV_MIG_ARMED;
    }
    for (size_t i = 0; i < sizeof side->memory; i++)
        side->memory[i] = (uint8_t)(i % 251 + index);
}

static void post_transfer(uint8_t opcode, unsigned index, enum mistake mistake)
{
    struct ibv_sge sge = {(uintptr_t)REQUESTER->memory + index * LENGTH, LENGTH,
                          REQUESTER->region->value ^ (mistake == BAD_LKEY)};
    struct send_wqe request = {
        .wr_id = index,
        .opcode = opcode,
        .flags = IBV_SEND_SIGNALED,
        .remote = {.address = (uintptr_t)RESPONDER->memory + (mistake == BAD_RANGE ? 2 * LENGTH + 1 : index * LENGTH),
                   .rkey = RESPONDER->region->value ^ (mistake == BAD_RKEY)}};
    assert_true(endpoint_post(&REQUESTER->endpoint, &request, &sge, 1));
}

static struct outcome play(uint8_t opcode, enum mistake mistake, unsigned victim, bool extensions)
{
    pair = calloc(1, sizeof *pair);
    pair->now = MILLISECONDS(1000);
    open_side(0, mistake, extensions);
    open_side(1, mistake, extensions);
    /* An empty WRITE lets the requester see the bit. */
    assert_true(endpoint_post(&REQUESTER->endpoint, &(struct send_wqe){.opcode = IBV_WR_RDMA_WRITE}, NULL, 0));
    run();
    pair->mistake = mistake;
    if (mistake == NO_QP_RIGHTS)
        assert_true(endpoint_modify(&RESPONDER->endpoint, &(struct ibv_qp_attr){0}, IBV_QP_ACCESS_FLAGS));
    for (unsigned i = 0; i < REQUESTS; i++)
        post_transfer(opcode, i, i == victim ? mistake : NOTHING);
    run();
    if (mistake == DRAIN) {
        move(REQUESTER, IBV_QPS_RTS, 0);
        run();
    }

    struct outcome outcome = pair->outcome;
    for (unsigned i = 0; mistake != TAMPERING && i < outcome.completions && outcome.statuses[i] == IBV_WC_SUCCESS; i++)
        assert_memory_equal(REQUESTER->memory + i * LENGTH, RESPONDER->memory + i * LENGTH, LENGTH);
    assert_int_equal(REQUESTER->host.counters[COUNTER_OPFN_AGREED], extensions);
    for (unsigned i = 0; i < 2; i++) {
        struct side *side = &pair->sides[i];
        outcome.states[i] = side->endpoint.qp.state;
        memcpy(outcome.events[i], side->endpoint.events, sizeof outcome.events[i]);
        endpoint_close(&side->endpoint);
        assert_true(host_is_idle(&side->host));
        host_close(&side->host);
    }
    free(pair);
    return outcome;
}

static void compare(uint8_t opcode, enum mistake mistake, unsigned victim, enum ibv_wc_status status)
{
    struct outcome plain = play(opcode, mistake, victim, false), with_tid = play(opcode, mistake, victim, true);

    if (memcmp(&plain, &with_tid, sizeof plain) != 0 || plain.statuses[victim] != (int)status)
        fail_msg("%s, mishap %d in request %u: status %d and responder state %d, but as plain RC %d and %d",
                 wr_table[opcode].name, mistake, victim, with_tid.statuses[victim], with_tid.states[1],
                 plain.statuses[victim], plain.states[1]);
}

static void compare_both(enum mistake mistake, unsigned victim, enum ibv_wc_status status)
{
    compare(IBV_WR_RDMA_WRITE, mistake, victim, status);
    compare(IBV_WR_RDMA_READ, mistake, victim, status);
}

static void a_bad_key_or_range_spares_the_transfers_before_it(void **state)
{
    for (unsigned victim = 0; victim < REQUESTS; victim++) {
        compare_both(BAD_RKEY, victim, IBV_WC_REM_ACCESS_ERR);
        compare_both(BAD_RANGE, victim, IBV_WC_REM_ACCESS_ERR);
        compare_both(BAD_LKEY, victim, IBV_WC_LOC_PROT_ERR);
    }
}

static void the_responders_attributes_are_checked(void **state)
{
    compare_both(NO_QP_RIGHTS, 0, IBV_WC_REM_INV_REQ_ERR);
    compare(IBV_WR_RDMA_READ, NO_READ_RESOURCES, 0, IBV_WC_REM_INV_REQ_ERR);
}

static void path_mtus_must_match(void **state)
{
    for (enum mistake mistake = SMALLER_MTU; mistake <= LARGER_MTU; mistake++) {
        compare(IBV_WR_RDMA_WRITE, mistake, 0, IBV_WC_REM_INV_REQ_ERR);
        compare(IBV_WR_RDMA_READ, mistake, 0, IBV_WC_LOC_LEN_ERR);
    }
}

static void a_path_that_drops_full_packets_runs_out_of_retries(void **state)
{
    compare_both(FULL_PACKETS_LOST, 0, IBV_WC_RETRY_EXC_ERR);
}

static void a_token_dies_with_its_region(void **state)
{
    compare_both(REMOTE_REGION_GOES, 0, IBV_WC_REM_ACCESS_ERR);
    compare_both(LOCAL_REGION_GOES, 0, IBV_WC_LOC_PROT_ERR);
}

static void either_qp_may_end_midway(void **state)
{
    compare_both(REQUESTER_FAILS, 0, IBV_WC_WR_FLUSH_ERR);
    compare_both(RESPONDER_FAILS, 0, IBV_WC_RETRY_EXC_ERR);
    compare_both(RESPONDER_RESETS, 0, IBV_WC_RETRY_EXC_ERR);
    compare_both(FULL_CQ, 0, IBV_WC_SUCCESS);
}

static void transfers_outlast_a_drain_and_a_migration(void **state)
{
    compare_both(DRAIN, 2, IBV_WC_SUCCESS);
    compare_both(MIGRATION, 2, IBV_WC_SUCCESS);
}

/* Any status will do. `play` checks that all is given back, and sanitizers watch the memory. */
static void every_request_completes_whatever_the_peer_sends(void **state)
{
    for (unsigned i = 0; i < 200; i++)
        assert_int_equal(play(i % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, TAMPERING, 0, true).completions, REQUESTS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_bad_key_or_range_spares_the_transfers_before_it),
        cmocka_unit_test(the_responders_attributes_are_checked),
        cmocka_unit_test(path_mtus_must_match),
        cmocka_unit_test(a_path_that_drops_full_packets_runs_out_of_retries),
        cmocka_unit_test(a_token_dies_with_its_region),
        cmocka_unit_test(either_qp_may_end_midway),
        cmocka_unit_test(transfers_outlast_a_drain_and_a_migration),
        cmocka_unit_test(every_request_completes_whatever_the_peer_sends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
