/* What a seed chooses. */
#include <inttypes.h>
#include <stdio.h>

#include "paths.h"

enum { MIN_QUEUE_FRAMES = 4 };

static void plan_path(struct plan *plan)
{
    plan->bits_per_second = ONE_OF(1, 3, 10, 100, 100, 1000, 10000) * 1000000ULL;
    plan->delay = MICROSECONDS(ONE_OF(0, 10, 500, 5000, 20000, 100000));
    plan->queue = MAX(MILLISECONDS(ONE_OF(2, 20, 100, 300, 300)), plan_time_for(plan, MIN_QUEUE_FRAMES * MAX_MTU));
    plan->link = ONE_OF(LINK_DROPS, LINK_DROPS, LINK_DROPS, LINK_DROPS, LINK_PUSHES_BACK, LINK_PUSHES_BACK);
    /* Shared memory that the fault stage slows is to the engine like any link that pushes back. */
    if (plan->bits_per_second >= 1000000000 && plan->delay < MICROSECONDS(100) && chance(400))
        plan->link = LINK_SHARED;
    plan->is_local = plan->link == LINK_SHARED || chance(plan->delay > MILLISECONDS(1) ? 100 : 500);
    /* The engine is told of a delay on loopback, which only its own fault stage can add. */
    plan->is_near = plan->is_local && plan->delay < MICROSECONDS(100);
    plan->capacity = ONE_OF(138, 2048) << 10;
    plan->wake_delay = ONE_OF(1, 5000, 50000);
}

static void plan_attributes(struct plan *plan)
{
    plan->extensions = chance(600);
    plan->attr = (struct ibv_qp_attr){.path_mtu = ONE_OF(IBV_MTU_1024, IBV_MTU_4096),
                                      .qp_access_flags = ACCESS_REMOTE_ANY,
                                      .max_dest_rd_atomic = MAX_RD_ATOMIC,
                                      .port_num = 1,
                                      .retry_cnt = 7,
                                      .rnr_retry = 3};
    plan->attr.max_rd_atomic = ONE_OF(1, 4, 16, 16);
    plan->attr.min_rnr_timer = ONE_OF(1, 12, 20);
    plan->attr.timeout = ONE_OF(8, 14, 14, 14, 17);
}

static void plan_fates(struct plan *plan)
{
    plan->start_at = chance(500) ? 0 : 8 * (plan->delay + plan_time_for(plan, MAX_MTU));
    plan->fate_at =
        chance(400) ? 0
                    : plan->start_at + below(MILLISECONDS(1) + 4 * plan->delay) + plan_time_for(plan, below(1 << 20));
    plan->stop_length = MILLISECONDS(ONE_OF(30, 300, 1500));
    plan->loss = plan->delay > MILLISECONDS(5) ? ONE_OF(2, 20) : ONE_OF(2, 20, 50);
    plan->host_count = ONE_OF(2, 2, 3, MAX_HOSTS);
    /* The first two are the witness's. */
    for (unsigned i = 2; i < plan->host_count; i++)
        plan->host_fates[i] = ONE_OF(HOST_STOPS, HOST_DIES, HOST_LOSES_PACKETS);
}

static void plan_direction(struct connection_plan *connection, uint8_t peer, bool hub_requests)
{
    connection->requester = hub_requests ? 0 : peer;
    connection->responder = hub_requests ? peer : 0;
}

/* `packets` is its part of the workload. */
static struct connection_plan plan_work(const struct plan *plan, uint32_t packets)
{
    uint32_t mtu = 128U << plan->attr.path_mtu;
    struct connection_plan work = {
        .opcode = ONE_OF(IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_RDMA_READ, IBV_WR_SEND)};

    work.length = ONE_OF(8, 1000, 4096, 65536, 65536, TID_MIN_LENGTH, TID_MIN_LENGTH + 1, 1 << 20, 2 << 20);
    work.length = MIN(work.length, packets * mtu);
    work.count = MIN(packets / DIV_ROUND_UP(work.length, mtu), 300U);
    work.depth = (uint8_t)MIN(ONE_OF(1, 4, MAX_DEPTH), work.count);
    plan_direction(&work, 1, chance(600));
    return work;
}

static void plan_connections(struct plan *plan)
{
    unsigned count =
        ONE_OF(1, 1, 1, 2, 2, 4, 4, 8, 8, 32, 40, 128, 128 + below(MAX_CONNECTIONS - 128), MAX_CONNECTIONS);
    uint32_t packets = MAX((chance(20) ? 20000 : ONE_OF(1000, 2000, 2000, 5000)) / count, 1U);
    unsigned failing = ONE_OF(0, 100, 500, 1000);
    enum connection_fate fate =
        ONE_OF(CONNECTION_DESTROYED, CONNECTION_DESTROYED, CONNECTION_NOT_READY, CONNECTION_RESET);
    bool are_alike = chance(600);
    struct connection_plan *witness = &plan->connections[0], work = plan_work(plan, packets);

    *witness = (struct connection_plan){
        .opcode = ONE_OF(IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ), .depth = 1, .count = UINT32_MAX};
    witness->length = ONE_OF(8, 8, 8, 4096, 65536, TID_MIN_LENGTH);
    plan_direction(witness, 1, chance(600));
    for (unsigned i = 1; i <= count; i++) {
        struct connection_plan *connection = &plan->connections[i];
        *connection = are_alike ? work : plan_work(plan, packets);
        plan_direction(connection, (uint8_t)(1 + below(plan->host_count - 1)), connection->requester == 0);
        connection->fate = chance(failing) ? fate : CONNECTION_HEALTHY;
        if (connection->fate == CONNECTION_NOT_READY)
            connection->opcode = IBV_WR_SEND;
    }
    plan->connection_count = count + 1;
}

void plan_make(struct plan *plan)
{
    *plan = (struct plan){0};
    plan_path(plan);
    plan_attributes(plan);
    plan_fates(plan);
    plan_connections(plan);
}

static void print_connection(const char *name, const struct connection_plan *connection)
{
    fprintf(stderr, "%s: %s of %u bytes from host %u to %u, depth %u, fate %d\n", name,
            wr_table[connection->opcode].name, connection->length, connection->requester, connection->responder,
            connection->depth, connection->fate);
}

void plan_print(const struct plan *plan)
{
    static const char *const links[] = {"drops", "pushes back", "is shared memory"};

    fprintf(stderr,
            "%" PRIu64 " Mbit/s, delay %" PRIu64 " us, queue %" PRIu64
            " ms that %s, %s, MTU %u, timeout %u, extensions %s; "
            "%u QPs; fates of hosts %d %d from %" PRIu64 " us\n",
            plan->bits_per_second / 1000000, plan->delay / 1000, plan->queue / 1000000, links[plan->link],
            plan->is_local ? "local" : "remote", 128U << plan->attr.path_mtu, plan->attr.timeout,
            plan->extensions ? "on" : "off", plan->connection_count, plan->host_fates[2], plan->host_fates[3],
            plan->fate_at / 1000);
    print_connection("witness", &plan->connections[0]);
    print_connection("first", &plan->connections[1]);
}
