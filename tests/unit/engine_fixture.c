#include "engine_fixture.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "os/control.h"
#include "wire/aeth.h"

enum { PD = 7, KEYS = 4, QUEUE_DEPTH = 16 };

struct fixture fixture;

static struct link_channel *find_channel(struct link *link, const struct path *path, uint8_t slot)
{
    return link_find_port(link->links, &path->source) ? &fixture.channel : NULL;
}

static uint32_t capacity(const struct link_channel *channel)
{
    return 1 << 20;
}

static int keep_packet(struct link_channel *channel, struct link_route *route, const struct path *path,
                       const struct packet *run, const struct span *payload)
{
    struct packet ack;

    if (fixture.sent_count + 2 > FIXTURE_PACKETS)
        return 0;
    if (link_take_held_ack(route, &ack)) {
        fixture.sent[fixture.sent_count] = (struct sent_packet){*path, ack};
        fixture.sent_count++;
    }
    fixture.sent[fixture.sent_count] = (struct sent_packet){*path, *run};
    fixture.sent_count++;
    return (int)packet_count(run);
}

static unsigned receive(struct link *link, uint64_t now)
{
    unsigned first = fixture.read;
    eventfd_t count;

    if (fixture.read < fixture.arrived)
        eventfd_read(fixture.eventfd, &count);
    for (; fixture.read < fixture.arrived; fixture.read++) {
        struct arrival copy = fixture.arrivals[fixture.read % FIXTURE_PACKETS];
        link->links->receiver(link->links, &copy, now);
    }
    return fixture.read - first;
}

static int prepare_sleep(struct link *link, struct pollfd *fds, bool listening, uint64_t until)
{
    fds[0] = (struct pollfd){.fd = listening ? fixture.eventfd : -1, .events = POLLIN};
    return 1;
}

static int join_group(struct link *link, struct port *port, const struct gid *group, unsigned scope)
{
    if (!fixture.join_error)
        fixture.groups_joined++;
    return fixture.join_error;
}

static void leave_group(struct link *link, struct port *port, const struct gid *group)
{
    fixture.groups_joined--;
}

static void pause_qp(struct link *link, uint32_t qp_number, bool paused)
{
    fixture.paused_qp = paused ? qp_number : 0;
}

static const struct link_ops link_ops = {.join_group = join_group,
                                         .leave_group = leave_group,
                                         .find_channel = find_channel,
                                         .capacity = capacity,
                                         .send = keep_packet,
                                         .receive = receive,
                                         .drain = receive,
                                         .pause = pause_qp,
                                         .prepare_sleep = prepare_sleep};

enum receive_supply fixture_receive_supply(struct engine_qp *eqp)
{
    return receive_queue_count(&eqp->qp.rq) ? RECEIVE_POSTED : fixture.supply;
}

void fixture_report(struct worker *worker, const struct engine_event *event)
{
    if (event->type != ENGINE_PACKET_DROPPED)
        return;
    fixture.drops++;
    fixture.drop_cause = event->why->cause;
}

static struct gid address_of(uint8_t host)
{
    return gid_from_ipv4((uint8_t[]){10, 0, 0, host});
}

struct path path_to(uint8_t host)
{
    return (struct path){.source = address_of(1), .destination = address_of(host), .hop_limit = 64, .global = true};
}

struct path path_from(uint8_t host)
{
    return (struct path){.source = address_of(host), .destination = address_of(1), .hop_limit = 64, .global = true};
}

void fixture_configure(void)
{
    CONTROL_SCOPE();
    struct gid address = address_of(1);

    worker_lock(WORKER);
    links_add(&WORKER->links, &fixture.link, &link_ops);
    fixture.channel.link = &fixture.link;
    assert_int_equal(link_add_address(&WORKER->links, &fixture.port, &address, 0), 0);
    worker_configure(WORKER, &(struct worker_config){.slot = OWN_SLOT, .number_secret = 1});
    worker_unlock_and_wake(WORKER);
}

void fixture_open(const struct worker_ops *ops)
{
    uintptr_t memory = (uintptr_t)fixture.memory;
    struct grant grant = {memory, FIXTURE_MEMORY, memory, PD, IBV_ACCESS_LOCAL_WRITE | ACCESS_REMOTE_ANY};

    memset(&fixture, 0, sizeof fixture);
    fixture.thread.eventfd = -1;
    fixture.supply = RECEIVE_MISSING;
    fixture.eventfd = eventfd(0, EFD_NONBLOCK);
    key_table_init(&fixture.keys, calloc(KEYS, sizeof(struct key)), KEYS, 1, abort);
    fixture.key = key_create(&fixture.keys, KEY_REGION, &grant)->value;
    worker_init(WORKER, ops);
    fixture_configure();
}

void fixture_close(void)
{
    assert_int_equal(WORKER->qps.count, 0);
    assert_int_equal(WORKER->peers.count, 0);
    assert_int_equal(fixture.groups_joined, 0);
    free(fixture.keys.blocks[0]);
    close(fixture.eventfd);
}

static struct test_qp *test_qp_of(struct qp *qp)
{
    return CONTAINER_OF(qp, struct test_qp, eqp.qp);
}

static bool complete(struct qp *qp, const struct completion *completion)
{
    if (completion->wc.status == IBV_WC_SUCCESS)
        test_qp_of(qp)->completions++;
    return true;
}

static void raise_event(struct qp *qp, enum ibv_event_type event)
{
    test_qp_of(qp)->events[event]++;
}

struct test_qp *test_qp_create(enum ibv_qp_type type)
{
    static const struct transport_ops ops = {ENGINE_TRANSPORT_OPS, .complete = complete, .raise = raise_event};
    struct test_qp *created = calloc(1, sizeof *created);
    struct qp *qp = &created->eqp.qp;

    *qp = (struct qp){.ops = &ops, .keys = &fixture.keys, .pd = PD, .type = type};
    qp->sq.ring.entries = malloc(send_queue_layout(&qp->sq, QUEUE_DEPTH, 1, 0));
    qp->rq.ring.entries = malloc(receive_queue_layout(&qp->rq, QUEUE_DEPTH, 1));
    qp_reset(qp);
    created->eqp.port = &fixture.port;
    assert_int_equal(engine_qp_add(&created->eqp, WORKER, 0), 0);
    return created;
}

int test_qp_modify(struct test_qp *qp, struct ibv_qp_attr attr, int mask, const struct path *path,
                   const struct path *alternate)
{
    struct modify_refusal refusal;

    if (mask & IBV_QP_STATE && engine_qp_must_drain(&qp->eqp, attr.qp_state))
        engine_qp_drain(&qp->eqp);
    worker_lock(WORKER);
    lock_take(&qp->eqp.lock);
    assert_true(qp_may_modify(&qp->eqp.qp, &attr, mask, &refusal));
    int error = engine_qp_set_peers(&qp->eqp, path, alternate, PEER_QP);
    if (!error)
        engine_qp_modify(&qp->eqp, &attr, mask, path, alternate);
    lock_give(&qp->eqp.lock);
    worker_unlock(WORKER);
    return error;
}

void test_qp_raise(struct test_qp *qp, uint8_t host, enum ibv_qp_state state)
{
    struct path path = path_to(host);
    struct ibv_qp_attr attr = {.path_mtu = IBV_MTU_1024,
                               .qkey = FIXTURE_QKEY,
                               .dest_qp_num = PEER_QP,
                               .qp_access_flags = ACCESS_REMOTE_ANY,
                               .max_dest_rd_atomic = MAX_RD_ATOMIC,
                               .min_rnr_timer = 12,
                               .port_num = 1,
                               .timeout = 14,
                               .retry_cnt = 7};

    qp->eqp.qp.mtu = 1024;
    for (attr.qp_state = qp->eqp.qp.state + 1; attr.qp_state <= state; attr.qp_state++) {
        struct modify_refusal missing = {0};
        qp_may_modify(&qp->eqp.qp, &attr, IBV_QP_STATE, &missing);
        int mask = IBV_QP_STATE | missing.attributes;
        assert_int_equal(test_qp_modify(qp, attr, mask, mask & IBV_QP_AV ? &path : NULL, NULL), 0);
    }
}

struct test_qp *test_qp_connect(enum ibv_qp_type type, uint8_t host)
{
    struct test_qp *qp = test_qp_create(type);

    test_qp_raise(qp, host, IBV_QPS_RTS);
    return qp;
}

void test_qp_destroy(struct test_qp *qp)
{
    engine_qp_remove(&qp->eqp);
    free(qp->eqp.qp.sq.ring.entries);
    free(qp->eqp.qp.rq.ring.entries);
    free(qp);
}

void test_qp_post_send(struct test_qp *qp)
{
    lock_take(&qp->eqp.lock);
    *send_queue_vacancy(&qp->eqp.qp.sq, 0) = (struct send_wqe){.opcode = IBV_WR_SEND, .flags = IBV_SEND_SIGNALED};
    engine_qp_post_and_unlock(&qp->eqp, 1, &(struct caller){0});
}

void test_qp_post_receive(struct test_qp *qp)
{
    struct ibv_sge sge = {(uintptr_t)fixture.memory, FIXTURE_MEMORY, fixture.key};

    lock_take(&qp->eqp.lock);
    assert_int_equal(qp_post_receive(&qp->eqp.qp, &(struct ibv_recv_wr){.sg_list = &sge, .num_sge = 1}), 0);
    lock_give(&qp->eqp.lock);
}

struct arrival arrival_for(const struct test_qp *qp, uint8_t opcode, uint32_t psn)
{
    struct packet packet = {.opcode = opcode,
                            .ack_request = !opcode_is_unreliable(opcode),
                            .syndrome = CREDITS_NOT_COUNTED,
                            .pkey = DEFAULT_PKEY,
                            .dest_qp = qp->eqp.qp.number,
                            .psn = psn,
                            .qkey = FIXTURE_QKEY,
                            .source_qp = PEER_QP,
                            .payload = fixture.memory};

    return (struct arrival){.path = path_from(2), .packet = packet, .port = &fixture.port, .known_opcode = true};
}

void fixture_arrive(struct arrival arrival)
{
    worker_lock(WORKER);
    fixture.arrivals[fixture.arrived++ % FIXTURE_PACKETS] = arrival;
    eventfd_write(fixture.eventfd, 1);
    worker_release(WORKER);
}
