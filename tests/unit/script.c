#include "script.h"

#include <signal.h>
#include <sys/mman.h>

struct script script;

static int record_run(struct endpoint *endpoint, const struct path *path, const struct packet *run,
                      const struct span *payload)
{
    uint32_t count = MIN(packet_count(run), script.link_room);

    for (uint32_t i = 0; i < count; i++) {
        struct packet packet = *run;
        packet_narrow(&packet, i, 1);
        if (!span_read(payload, i * run->mtu, script.last_payload, packet.length, NULL))
            return EMIT_FAULT;
        assert_true(script.sent_count < SCRIPT_SLOTS);
        script.sent[script.sent_count] = packet;
        packet.payload = script.last_payload;
        tid_grant_parse(&script.grants[script.sent_count++], &packet);
    }
    script.link_room -= count;
    return (int)count;
}

static bool record_completion(struct endpoint *endpoint, const struct completion *completion)
{
    if (script.completion_count >= script.cq_room)
        return false;
    script.completions[script.completion_count++] = *completion;
    return true;
}

static void close_script(void)
{
    if (!script.memory)
        return;
    qp_reset(QP);
    assert_true(host_is_idle(&script.host));
    endpoint_close(&script.endpoint);
    host_close(&script.host);
    munmap(script.memory, MEMORY_SIZE);
    script.memory = NULL;
}

void script_open(enum ibv_qp_type type, bool shares_receives)
{
    struct path path = host_path(LINK_ROCE, false, 1, 2);

    close_script();
    memset(&script, 0, sizeof script);
    host_open(&script.host, &path, 1 << 20, true);
    endpoint_open(&script.endpoint, &script.host, type, OUR_QP, 32, shares_receives);
    script.endpoint.emit = record_run;
    script.endpoint.complete = record_completion;
    script.attr = endpoint_defaults(PEER_QP);
    script.attr.sq_psn = script.attr.rq_psn = FIRST_PSN;
    script.arrival = host_path(LINK_ROCE, false, 2, 1);
    script.now = MILLISECONDS(1000);
    script.link_room = script.cq_room = SCRIPT_SLOTS;
    script.memory = mmap(NULL, MEMORY_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    script.region = host_register(&script.host, script.memory, MEMORY_SIZE, ALL_RIGHTS);
    for (size_t i = 0; i < sizeof script.data; i++)
        script.data[i] = (uint8_t)(1 + i % 251);
}

void script_connect(void)
{
    assert_true(endpoint_advance(&script.endpoint, script.attr, IBV_QPS_RTS));
}

void script_start(enum ibv_qp_type type)
{
    script_open(type, false);
    script_connect();
}

int script_setup(void **state)
{
    script_start(IBV_QPT_RC);
    return 0;
}

int script_teardown(void **state)
{
    EXPECT_QUIET();
    close_script();
    return 0;
}

void transmit(void)
{
    while (qp_respond(QP, true) == TRANSMIT_TURN_OVER)
        continue;
    qp_probe(QP);
    while (qp_request(QP, script.now) == TRANSMIT_TURN_OVER)
        continue;
    while (qp_has_grants(QP) && qp_grant(QP, true, script.now) == TRANSMIT_TURN_OVER)
        continue;
}

void wait_for(uint64_t nanoseconds)
{
    uint64_t end = script.now + nanoseconds;

    do {
        script.now = MIN(end, qp_deadline(QP));
        qp_expire(QP, script.now);
        transmit();
    } while (script.now < end);
}

void post_request(struct send_wqe request, uint32_t length, uint32_t lkey)
{
    request.wr_id = script.next_wr_id++;
    assert_true(endpoint_post(&script.endpoint, &request, &(struct ibv_sge){AT(0), length, lkey}, 1));
    transmit();
}

void post(uint8_t opcode, uint32_t length)
{
    post_request((struct send_wqe){.opcode = opcode,
                                   .flags = IBV_SEND_SIGNALED,
                                   .remote = {.address = PEER_ADDRESS, .rkey = PEER_KEY}},
                 length, script.region->value);
}

void receive_packet(struct packet packet)
{
    if (!opcode_has(packet.opcode, HAS_KDETH))
        packet.psn = PSN(packet.psn);
    packet.pkey = packet.pkey ? packet.pkey : DEFAULT_PKEY;
    packet.payload = packet.payload ? packet.payload : script.data;
    qp_receive(QP, &script.arrival, &packet, opcode_table[packet.opcode].name, script.now);
}

void give_packet(struct packet packet)
{
    receive_packet(packet);
    transmit();
}

void post_receive(uint32_t offset, uint32_t length)
{
    struct ibv_sge sge = {AT(offset), length, script.region->value};
    assert_int_equal(endpoint_post_receive(&script.endpoint, script.next_wr_id++, &sge, 1), 0);
}

bool move_to(enum ibv_qp_state state)
{
    return endpoint_modify(&script.endpoint, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE);
}

bool memory_is_untouched(void)
{
    return !script.memory[0] && memcmp(script.memory, script.memory + 1, MEMORY_SIZE - 1) == 0;
}

static void on_fault(int number)
{
    memory_recover();
    signal(number, SIG_DFL);
}

void protect_memory(void)
{
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = on_fault, .sa_flags = SA_NODEFER}, NULL);
    assert_int_equal(mprotect(script.memory, MAX_MTU, PROT_NONE), 0);
}
