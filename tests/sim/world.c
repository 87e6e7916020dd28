/* Builds a world from a seed and runs it until nothing more happens. */
#include "sim.h"

/* A timer stays in the heap at its old time, so a thread may wake this long after the last packet. */
#define SETTLING_TIME MILLISECONDS(200)

struct world world;

static void plan_harm(struct channel *channel)
{
    channel->loss = ONE_OF(0, 5, 20, 50, 100, 200);
    channel->duplication = ONE_OF(0, 0, 10, 100);
    channel->reordering = ONE_OF(0, 0, 10, 100);
    channel->marking = ONE_OF(0, 0, 0, 50);
    channel->outage_at = chance(100) ? world.now + below(MILLISECONDS(2)) : 0;
    channel->fails_after_grant = chance(300);
    if (channel->carries_runs)
        return;
    channel->corruption = ONE_OF(0, 0, 20);
    if (chance(200))
        channel->capacity = 50 + below(200);
}

static void plan_channel(struct channel *channel, bool carries_runs, bool shared)
{
    channel->carries_runs = carries_runs;
    channel->shared = shared;
    channel->window = ONE_OF(8, 32, 100, 256, 1024) << 10;
    channel->delay = MICROSECONDS(ONE_OF(1, 5, 20, 100));
    channel->packet_time = ONE_OF(50, 300, 1000);
    channel->capacity = carries_runs ? ONE_OF(3, 16, 100, 1000) : MAX_FRAMES_IN_FLIGHT;
    if (!world.clean)
        plan_harm(channel);
}

static void plan_channels(struct process *a, struct process *b)
{
    bool carries_runs = chance(world.predicts ? 800 : 350);
    /* The others bring back-pressure to a window that adapts, and to TID RDMA. */
    bool shared = carries_runs && chance(world.predicts ? 900 : 400);

    plan_channel(channel_between(a, b), carries_runs, shared);
    plan_channel(channel_between(b, a), carries_runs, shared);
}

/* Small transfers, few flows and generations about to wrap bring the rare cases within reach of a short run. */
static void plan_tid(struct process *process)
{
    struct tid_context *tid = &process->worker.tid;

    tid_context_init(tid, ONE_OF(8, 32, 100, 256, 1024) << 10, process->worker.config.tid_secret);
    tid->min_length = world.small ? 1 : ONE_OF(1, 1, 3000, 3000, TID_MIN_LENGTH);
    tid->max_flows = ONE_OF(1, 2, TID_FLOWS);
    if (chance(500))
        tid->generation = 0xffffe - below(8);
}

static void open_processes(void)
{
    bool ipv6 = chance(400), extensions = chance(600);
    struct worker_config config = {.format = ONE_OF(LINK_ROCE, LINK_ROCE, LINK_IB, LINK_OPA)};

    config.predicts = world.predicts;
    world.process_count = world.small ? 2 : ONE_OF(2, 2, 3, MAX_PROCESSES);
    EACH_PROCESS (process) {
        config.slot++;
        config.extensions = extensions && chance(950);
        config.number_secret = random_next(&sim_random);
        config.tid_secret = random_next(&sim_random);
        process_open(process, &config, ipv6);
        plan_tid(process);
        program_plan(&process->program);
        for (struct process *other = world.processes; other < process; other++)
            plan_channels(process, other);
    }
}

static struct path path_between(const struct process *from, const struct process *to)
{
    enum link_format format = from->worker.config.format;
    struct path path = {
        .source = from->address, .destination = to->address, .format = format, .hop_limit = 64, .global = true};

    if (format != LINK_ROCE) {
        path.source_lid = from->worker.config.slot;
        path.destination_lid = to->worker.config.slot;
        path.global = !gid_is_ipv4(&from->address);
    }
    return path;
}

static void open_node(struct node *node, struct node *peer, enum ibv_qp_type type)
{
    bool is_xrc = type == IBV_QPT_XRC_SEND || type == IBV_QPT_XRC_RECV;
    uint32_t depth = ONE_OF(1, 4, 16, 64, 64);

    node->peer = node->flow.to = peer;
    node->flow.from = node;
    node->path = path_between(node->process, peer->process);
    node_open(node, type, depth, !is_xrc && chance(200));
}

static void connect_node(struct node *node, enum ibv_mtu mtu, uint32_t send_psn, uint32_t receive_psn)
{
    struct ibv_qp_attr attr = {.path_mtu = mtu,
                               .qkey = SIM_QKEY,
                               .rq_psn = receive_psn,
                               .sq_psn = send_psn,
                               .dest_qp_num = node->peer->eqp.qp.number,
                               .qp_access_flags = ACCESS_REMOTE_ANY,
                               .max_dest_rd_atomic = MAX_RD_ATOMIC,
                               .port_num = 1,
                               .retry_cnt = 7,
                               .rnr_retry = 7};

    attr.max_rd_atomic = ONE_OF(0, 1, 2, 3, 16, 16);
    attr.min_rnr_timer = 1 + below(12);
    attr.timeout = ONE_OF(0, 8, 14, 18);
    owner_connect(&node->eqp, attr, &node->path);
}

static uint32_t pick_psn(void)
{
    return chance(500) ? PSN_MASK - below(100) : below(PSN_MASK);
}

static void add_connection(struct process *first, struct process *second)
{
    struct node *a = &world.nodes[world.node_count++], *b = &world.nodes[world.node_count++];
    enum ibv_qp_type type =
        ONE_OF(IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_XRC_SEND, IBV_QPT_UC, IBV_QPT_UD);
    enum ibv_mtu mtu = IBV_MTU_256 + below(5);
    uint32_t a_psn = pick_psn(), b_psn = pick_psn();

    a->process = first;
    b->process = second;
    open_node(a, b, type);
    open_node(b, a, type == IBV_QPT_XRC_SEND ? IBV_QPT_XRC_RECV : type);
    connect_node(a, mtu, a_psn, b_psn);
    connect_node(b, mtu, b_psn, a_psn);
    workload_plan(a);
}

/* Every process gets a connection. Of the further ones, many join two processes that already have one. */
static void add_connections(void)
{
    struct process *processes = world.processes;
    unsigned count = world.process_count;

    for (unsigned i = 1; i < count; i++)
        add_connection(&processes[below(i)], &processes[i]);
    for (unsigned left = world.small ? 0 : ONE_OF(0, 1, 1, 2, 3); left; left--) {
        const struct node *node = &world.nodes[below(world.node_count)];
        unsigned other = ((unsigned)(node->process - processes) + 1 + below(count - 1)) % count;
        add_connection(node->process, chance(500) ? node->peer->process : &processes[other]);
    }
}

/* Losses cost a few round trips each. Only the first, and one after a long calm, waits for a slow probe. */
static uint64_t time_allowed(void)
{
    uint64_t packets = 0, unharmed = MILLISECONDS(30);

    EACH_NODE (node) {
        struct process *from = node->process, *to = node->peer->process;
        uint64_t round_trip =
            channel_between(from, to)->delay + channel_between(to, from)->delay + 2 * world.wake_delay;
        for (unsigned i = 0; i < node->flow.count; i++) {
            uint64_t count = 2 + node->flow.requests[i].length / node->eqp.qp.mtu;
            packets += count;
            unharmed += count * (round_trip + MICROSECONDS(3));
        }
        if (from->program.is_slow || to->program.is_slow)
            unharmed += node->flow.count * TIME_SLICE;
    }
    return world.clean || world.small ? unharmed : MILLISECONDS(2000) + unharmed + packets * MILLISECONDS(1);
}

/* Runs one step of whichever thread is due first. False if none ever will be. */
static bool step(void)
{
    struct process *next = NULL;
    uint64_t next_due = NEVER;
    bool is_program = false;

    EACH_PROCESS (process) {
        uint64_t background = background_thread_due(process), program = program_due(process);
        if (MIN(background, program) < next_due) {
            next = process;
            next_due = MIN(background, program);
            is_program = program < background;
        }
    }
    if (!next)
        return false;

    world.now = MAX(world.now, next_due);
    uint64_t packets = world.packets;
    engine_check_delays(next);
    link_enter_thread(next, is_program ? &next->program.thread : &next->background.thread);
    if (is_program)
        program_step(next);
    else
        background_thread_step(next);
    link_leave_thread(next);
    engine_check_state(next);

    if (is_program || world.packets != packets)
        REQUIRE(world.now < world.time_limit, "the workload is taking too long");
    REQUIRE(world.now < world.time_limit + SETTLING_TIME, "a background thread does not go to sleep");
    return true;
}

static void close_world(void)
{
    EACH_PROCESS (process)
        engine_check_idle(process);
    EACH_NODE (node)
        node_close(node);
    EACH_PROCESS (process) {
        engine_check_empty(process);
        process_close(process);
    }
}

void world_run(uint64_t seed, bool small, uint64_t doomed)
{
    memset(&world, 0, sizeof world);
    seed_begin(seed);
    world.small = small;
    world.doomed = doomed;
    world.predicts = seed % 4 == 0;
    world.now = MILLISECONDS(1000);
    world.clean = chance(200) || small;
    world.late_receives = chance(400);
    world.wake_delay = ONE_OF(1, 2000, 20000);
    open_processes();
    world.clean &= !doomed;
    add_connections();
    world.time_limit = world.now + time_allowed();

    while (step())
        continue;
    model_finish();
    close_world();
}
