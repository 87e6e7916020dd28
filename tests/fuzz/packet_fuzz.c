/*
 * Two live QPs, with the input in charge of the link between them. It posts work, so that real packets reach every
 * state, and then delivers, drops, repeats, damages or forges them, always with a valid ICRC. No byte outside a granted
 * range may be read, written or sent. RC QPs negotiate TID RDMA, mostly for all but the smallest transfers.
 */
#include <sanitizer/asan_interface.h>

#include "input.h"
#include "link/shm/shm.h"
#include "transport/predicted.h"
#include "transport/tid/internal.h"
#include "unit/host.h"
#include "wire/icrc.h"

enum { ZONE_SIZE = 8192, LARGE_SIZE = 300 << 10, GAP = 64, CANARY = 0xa5, QUEUE_SIZE = 512, MAX_STEPS = 200 };
enum { RUN_PAYLOAD = 2 * MAX_MTU, DEPTH = 16, MAX_BYTES = 4 << 20 };

/* Each has a key. A peer may write only the first three, and read only those and READ_ONLY. */
enum zone_name { LARGE, OPEN, WINDOW, READ_ONLY, LOCAL_ONLY, OTHER_PD, BEHIND_WINDOW, ZONES };

struct zone {
    uint8_t *memory;
    uint32_t size, key_value;
    struct key *key;
    bool readable, writable;
};

struct flight {
    uint32_t size;
    uint8_t bytes[MAX_FRAME_HEAD + RUN_PAYLOAD + 16];
};

static struct side {
    struct host host;
    struct endpoint endpoint;
    struct zone zones[ZONES];
    uint64_t next_send, next_receive, completed_sends;
    uint32_t link_room;
    unsigned oldest, newest;
    struct flight outbox[QUEUE_SIZE];
    _Alignas(4096) uint8_t arena[4096 + LARGE_SIZE + ZONES * (ZONE_SIZE + GAP)];
} sides[2];

static const struct udp_fields udp = {4791, 4791, 0};
static bool in_runs;  /* as on the shared-memory link */
static bool predicts; /* and with header prediction, as the engine does it */
static uint64_t now, bytes_sent;

static struct side *other(const struct side *side)
{
    return &sides[side == sides];
}

static void require_readable(const struct side *side, const struct span_part *part)
{
    bool allowed = part->memory < side->arena || part->memory >= side->arena + sizeof side->arena;
    for (const struct zone *zone = side->zones; zone < side->zones + ZONES; zone++)
        allowed |=
            zone->readable && part->memory >= zone->memory && part->memory + part->length <= zone->memory + zone->size;
    REQUIRE(allowed);
}

/* Returns where the payload goes. */
static uint8_t *build(struct flight *flight, const struct path *path, const struct packet *packet)
{
    if (in_runs) {
        unsigned mtu_shift = packet->mtu ? (unsigned)__builtin_ctz(packet->mtu) : 0;
        struct shm_prefix prefix = {.mtu_and_format = (uint8_t)(mtu_shift | path->format << SHM_FORMAT_SHIFT)};
        memcpy(flight->bytes, &prefix, sizeof prefix);
        size_t head = sizeof prefix + packet_build(flight->bytes + sizeof prefix, packet);
        flight->size = (uint32_t)head + packet->length;
        return flight->bytes + head;
    }
    struct frame_layout layout = frame_measure(path, packet);
    frame_build(flight->bytes, &layout, path, packet);
    flight->size = layout.size;
    return flight->bytes + layout.payload;
}

static int emit(struct endpoint *endpoint, const struct path *path, const struct packet *run, const struct span *span)
{
    struct side *side = CONTAINER_OF(endpoint, struct side, endpoint);
    uint32_t count = MIN(packet_count(run), side->link_room), done = 0;

    for (unsigned i = 0; run->length && i < span->count; i++)
        require_readable(side, &span->parts[i]);
    while (done < count && side->newest - side->oldest < QUEUE_SIZE && bytes_sent < MAX_BYTES) {
        struct packet part = *run;
        uint32_t packets = in_runs && run->mtu ? MIN(count - done, RUN_PAYLOAD / run->mtu) : 1;
        packet_narrow(&part, done, packets);
        REQUIRE(part.length <= packets * MAX_MTU);
        uint8_t *payload = build(&side->outbox[side->newest++ % QUEUE_SIZE], path, &part);
        REQUIRE(!part.length || span_read(span, done * run->mtu, payload, part.length, NULL));
        bytes_sent += MAX(part.length, 1024);
        done += packets;
    }
    return (int)done;
}

/* Every request is signalled, so each must complete once and in order. */
static bool complete(struct endpoint *endpoint, const struct completion *completion)
{
    struct side *side = CONTAINER_OF(endpoint, struct side, endpoint);

    if (completion->is_receive)
        REQUIRE(completion->wc.wr_id < side->next_receive);
    else
        REQUIRE(completion->wc.wr_id == side->completed_sends++);
    return true;
}

static void forbid(struct zone *zone)
{
    if (zone->writable)
        memset(zone->memory, CANARY, zone->size);
    zone->readable = zone->writable = false;
    ASAN_POISON_MEMORY_REGION(zone->memory, zone->size);
}

static void lay_out(struct side *side, uint32_t qp_number)
{
    static const uint32_t rights[ZONES] = {
        [LARGE] = ALL_RIGHTS,
        [OPEN] = ALL_RIGHTS,
        [READ_ONLY] = IBV_ACCESS_REMOTE_READ,
        [LOCAL_ONLY] = IBV_ACCESS_LOCAL_WRITE,
        [OTHER_PD] = ALL_RIGHTS,
        [BEHIND_WINDOW] = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND,
    };
    uint8_t *next = side->arena + 4096;

    memset(side->arena, CANARY, sizeof side->arena);
    ASAN_POISON_MEMORY_REGION(side->arena, sizeof side->arena);
    for (enum zone_name name = 0; name < ZONES; next += side->zones[name++].size + GAP) {
        struct zone *zone = &side->zones[name];
        *zone = (struct zone){next, name == LARGE ? LARGE_SIZE : ZONE_SIZE, .readable = name <= READ_ONLY,
                              .writable = name < READ_ONLY};
        if (zone->readable)
            ASAN_UNPOISON_MEMORY_REGION(zone->memory, zone->size);
        /* The window's region is the whole arena. */
        zone->key = name == WINDOW          ? host_window(&side->host, KEY_WINDOW_2)
                    : name == BEHIND_WINDOW ? host_register(&side->host, side->arena, sizeof side->arena, rights[name])
                                            : host_register(&side->host, zone->memory, zone->size, rights[name]);
        zone->key_value = zone->key->value;
    }
    side->zones[OTHER_PD].key->grant.pd++;
    struct window_bind bind = {(uintptr_t)side->zones[WINDOW].memory, ZONE_SIZE, side->zones[WINDOW].key_value,
                               side->zones[BEHIND_WINDOW].key_value, ACCESS_REMOTE_ANY};
    REQUIRE(!key_bind(&side->host.keys, &bind, HOST_PD, qp_number, &(struct diagnosis){0}));
}

static void require_canaries(const uint8_t *from, const uint8_t *to)
{
    REQUIRE(from[0] == CANARY && memcmp(from, from + 1, (size_t)(to - from - 1)) == 0);
}

static void close_side(struct side *side)
{
    const uint8_t *from = side->arena;

    endpoint_modify(&side->endpoint, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
    REQUIRE(side->completed_sends == side->next_send);
    qp_reset(&side->endpoint.qp);
    REQUIRE(host_is_idle(&side->host));
    endpoint_close(&side->endpoint);
    host_close(&side->host);
    ASAN_UNPOISON_MEMORY_REGION(side->arena, sizeof side->arena);
    for (const struct zone *zone = side->zones; zone < side->zones + ZONES; zone++) {
        if (zone->writable) {
            require_canaries(from, zone->memory);
            from = zone->memory + zone->size;
        }
    }
    require_canaries(from, side->arena + sizeof side->arena);
}

static void open_sides(void)
{
    static const enum ibv_qp_type types[] = {IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND};
    enum ibv_qp_type type = TAKE_FROM(types);
    enum link_format format = take(3);
    uint32_t options = take(256), window = 4096U << take(10);
    struct ibv_qp_attr attr = endpoint_defaults(0);

    attr.path_mtu = IBV_MTU_4096 - take(5);
    attr.sq_psn = attr.rq_psn = PSN_MASK - take(256);
    attr.max_rd_atomic = attr.max_dest_rd_atomic = (uint8_t)(MAX_RD_ATOMIC >> take(5));
    in_runs = options & 1;
    predicts = in_runs && type == IBV_QPT_RC && options & 16 && !(options & 32);
    now = MILLISECONDS(1000);
    bytes_sent = 0;
    for (uint8_t i = 0; i < 2; i++) {
        struct side *side = &sides[i];
        struct path path = host_path(format, options & 2, 1 + i, 2 - i);
        memset(side, 0, offsetof(struct side, outbox));
        host_open(&side->host, &path, window, !in_runs);
        endpoint_open(&side->endpoint, &side->host, i && type == IBV_QPT_XRC_SEND ? IBV_QPT_XRC_RECV : type,
                      0x10011U << i, DEPTH, options & 4 && type != IBV_QPT_XRC_SEND);
        side->endpoint.emit = emit;
        side->endpoint.complete = complete;
        side->link_room = UINT32_MAX;
        tid_context_init(&side->host.tid, window, i);
        side->host.tid.min_length = options & 8 ? TID_MIN_LENGTH : 64;
        tid_attach(&side->endpoint.qp, type == IBV_QPT_RC && !(options & 16) ? &side->host.tid : NULL,
                   &side->host.tid_peer);
        lay_out(side, side->endpoint.qp.number);
        attr.dest_qp_num = 0x10011U << !i;
        REQUIRE(endpoint_advance(&side->endpoint, attr, IBV_QPS_RTS));
    }
}

/* Mostly small or nearly `size`, which are the edges. */
static uint32_t take_extent(uint32_t size)
{
    static const uint32_t common[] = {0, 8, 64, 1024, 4096, 4100, 256 << 10};
    uint32_t kind = take(4);
    return kind == 0 ? TAKE_FROM(common) : kind == 1 ? take(256) : kind == 2 ? size - 16 + take(32) : take(size);
}

/* A range in or near a zone. A program may name only its first two zones; a peer may try them all. */
static struct ibv_sge take_range(const struct side *side, enum zone_name bound)
{
    const struct zone *zone = &side->zones[take(bound)];
    uint32_t offset = take(2) ? take_extent(zone->size) : 0;
    return (struct ibv_sge){(uintptr_t)zone->memory + offset, take_extent(zone->size), zone->key_value};
}

static int take_list(const struct side *side, struct ibv_sge list[HOST_MAX_SGE])
{
    int count = (int)(take(HOST_MAX_SGE + 1) + 1) % (HOST_MAX_SGE + 1);
    for (int i = 0; i < count; i++)
        list[i] = take_range(side, WINDOW);
    return count;
}

/* A range that is sure to be valid, since one error ends a reliable connection. */
static struct ibv_sge take_valid_range(const struct side *side, uint32_t length)
{
    const struct zone *zone = &side->zones[LARGE];
    return (struct ibv_sge){(uintptr_t)zone->memory + take(256) * 8UL, length, zone->key_value};
}

static void post_send(struct side *side, bool valid)
{
    const struct qp *qp = &side->endpoint.qp;
    static const uint8_t common[] = {
        IBV_WR_RDMA_WRITE,           IBV_WR_RDMA_READ,         IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM,
        IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_CMP_AND_SWP};
    struct send_wqe request = {.wr_id = side->next_send, .srq_number = HOST_SRQ_NUMBER};

    request.opcode = valid ? TAKE_FROM(common) : (uint8_t)take(WR_ATOMIC_WRITE + 1);
    bool is_atomic = request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || request.opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
    uint32_t length = is_atomic ? 8 : take_extent(ZONE_SIZE);
    struct ibv_sge list[HOST_MAX_SGE] = {take_valid_range(side, length)};
    struct ibv_sge remote = valid ? take_valid_range(other(side), length) : take_range(other(side), ZONES);
    request.immediate = remote.lkey;
    request.flags = IBV_SEND_SIGNALED | (take(256) & (IBV_SEND_FENCE | IBV_SEND_SOLICITED));
    if (qp->service == SERVICE_UD) {
        request.datagram.path = side->host.path;
        request.datagram.qp_number = other(side)->endpoint.qp.number;
        request.datagram.qkey = HOST_QKEY;
    } else {
        request.remote.address = remote.addr;
        request.remote.rkey = remote.lkey;
        request.remote.swap_add = 1;
        request.remote.flush = FLUSH_GLOBAL;
    }
    int count = valid || take(2) ? 1 : take_list(side, list);
    if (request.opcode == WR_ATOMIC_WRITE) {
        list[0] = (struct ibv_sge){(uintptr_t)&now, sizeof now, 0};
        request.flags |= IBV_SEND_INLINE;
        count = 1;
    }
    /* Binding would grant what the zones do not know of. */
    if (qp_accepts_sends(qp) && qp_supports(qp, request.opcode) && request.opcode != IBV_WR_BIND_MW)
        side->next_send += endpoint_post(&side->endpoint, &request, list, count);
}

static void post_receive(struct side *side)
{
    struct ibv_sge list[HOST_MAX_SGE] = {take_valid_range(side, 256 << 10)};
    int count = take(4) ? 1 : take_list(side, list);
    endpoint_post_receive(&side->endpoint, side->next_receive++, list, count);
}

static bool decode(struct arrival *arrival, uint8_t *bytes, uint32_t size)
{
    struct frame_layout layout;

    if (in_runs)
        return shm_decode(arrival, bytes, size);
    enum parse_result result = frame_parse(&arrival->packet, &layout, &arrival->path, bytes, size);
    if (result != PARSE_OK && result != PARSE_UNKNOWN_OPCODE)
        return false;
    arrival->known_opcode = result == PARSE_OK;
    icrc_seal(&arrival->path, &udp, bytes, &layout);
    REQUIRE(icrc_check(&arrival->path, &(struct udp_fields){4791, 4791, (uint16_t)size}, bytes, &layout));
    return true;
}

static bool take_predicted(struct qp *qp, const struct path *path, const uint8_t *bytes, uint32_t size)
{
    struct short_arrival arrival = {0};
    const struct short_packet *packet = &arrival.packet;
    uint64_t wr_id = 0;

    if (!shm_decode_short(&arrival, size > sizeof(struct shm_prefix) ? bytes[sizeof(struct shm_prefix)] : 0, bytes,
                          size) ||
        arrival.mtu_and_format != link_mtu_and_format(qp->mtu, qp->path.format) || !qp_admits_predicted(qp, path) ||
        (packet->has_ack && !qp_take_predicted_ack(qp, packet)))
        return false;
    if (!packet->has_request)
        return true;
    if (!qp_place_predicted(qp, packet, &wr_id))
        return false;
    qp_complete_predicted(qp, packet, wr_id);
    return true;
}

static bool send_predicted(struct side *side)
{
    struct qp *qp = &side->endpoint.qp;
    struct short_packet packet = {.has_request = true};
    struct flight *flight = &side->outbox[side->newest % QUEUE_SIZE];
    struct key *key;

    if (!qp_has_requests(qp) || side->newest - side->oldest == QUEUE_SIZE ||
        !qp_predict_request(qp, qp_next_request(qp), qp_next_request(qp)->opcode, &packet, &key))
        return false;
    if (packet.length)
        require_readable(side, &(struct span_part){(uint8_t *)packet.payload, packet.length, key});
    struct shm_prefix prefix = {.mtu_and_format =
                                    (uint8_t)(__builtin_ctz(qp->mtu) | qp->path.format << SHM_FORMAT_SHIFT)};
    memcpy(flight->bytes, &prefix, sizeof prefix);
    uint8_t *payload = short_build_request(flight->bytes + sizeof prefix, &packet);
    REQUIRE(memory_read(payload, packet.payload, packet.length));
    if (key)
        key_unpin(key);
    flight->size = (uint32_t)(payload - flight->bytes) + packet.length;
    side->newest++;
    qp_sent_predicted(qp, qp_next_request(qp), &packet);
    if (!qp_has_timers(qp))
        qp_defer_timers(qp, now + MILLISECONDS(8));
    return true;
}

static void deliver(struct side *from, const struct flight *flight)
{
    struct side *to = other(from);
    struct arrival arrival = {.path = from->host.path};
    /* A copy of the exact size shows a read past its end. */
    uint8_t *bytes = memcpy(malloc(flight->size + !flight->size), flight->bytes, flight->size);

    if (!(predicts && take_predicted(&to->endpoint.qp, &arrival.path, bytes, flight->size)) &&
        decode(&arrival, bytes, flight->size))
        qp_receive(&to->endpoint.qp, &arrival.path, &arrival.packet, arrival.known_opcode, now);
    free(bytes);
    if (!to->zones[WINDOW].key->region)
        forbid(&to->zones[WINDOW]);
}

static void forge(struct side *from)
{
    static struct flight flight;
    const struct qp *victim = &other(from)->endpoint.qp;
    struct ibv_sge range = take_range(other(from), ZONES);
    struct packet packet = {
        .pkey = DEFAULT_PKEY,
        .migrated = predicts,
        .dest_qp = victim->number,
        .address = range.addr,
        .rkey = range.lkey,
        .invalidate_rkey = range.lkey,
        .dma_length = range.length,
        .swap_add = 1,
        .srq_number = HOST_SRQ_NUMBER,
        .qkey = HOST_QKEY,
        .kdeth = {.version = KDETH_VERSION, .job_key = job_key_of(victim->number), .verbs_qp = victim->number},
        .mtu = in_runs ? (uint16_t)victim->mtu : 0};

    packet.opcode = (uint8_t)take(256) ^ victim->service;
    if (!opcode_table[packet.opcode].name)
        return;
    bool is_response = opcode_has(packet.opcode, IS_RESPONSE);
    packet.psn = (is_response ? (uint32_t)victim->requester.unacknowledged : victim->responder.expected_psn);
    packet.psn = (packet.psn + (uint32_t)(int8_t)take(256)) & PSN_MASK;
    packet.syndrome = packet.flush = take(256);
    packet.ack_request = take(2);
    uint32_t length = take(2) ? range.length : victim->mtu;
    packet.length = opcode_has(packet.opcode, HAS_PAYLOAD) ? MIN(length, in_runs ? RUN_PAYLOAD : MAX_MTU) : 0;
    memset(build(&flight, &from->host.path, &packet), 1, packet.length);
    if (take(4) == 1)
        take_damage(flight.bytes, MIN(flight.size, MAX_FRAME_HEAD));
    deliver(from, &flight);
}

static void transmit(struct side *side)
{
    struct qp *qp = &side->endpoint.qp;

    qp_expire(qp, now);
    qp_respond(qp, true);
    if (qp_has_grants(qp))
        qp_grant(qp, true, now);
    qp_probe(qp);
    while (predicts && send_predicted(side))
        continue;
    qp_request(qp, now);
    if (!side->zones[WINDOW].key->region)
        forbid(&side->zones[WINDOW]);
}

static void pass_on(struct side *side, uint32_t count)
{
    for (; count && side->oldest != side->newest; count--)
        deliver(side, &side->outbox[side->oldest++ % QUEUE_SIZE]);
}

static void tamper(struct side *side)
{
    static struct flight copy;
    uint32_t back = take(8);

    /* The next packet, or one that has been delivered already. */
    if (back > side->oldest || side->oldest - back == side->newest || side->newest - side->oldest + back > QUEUE_SIZE)
        return;
    copy = side->outbox[(side->oldest - back) % QUEUE_SIZE];
    uint32_t how = take(4);
    if (how & 1)
        take_damage(copy.bytes, MIN(copy.size, MAX_FRAME_HEAD));
    if (how & 2)
        copy.size = take(copy.size);
    deliver(side, &copy);
}

static void deregister(struct side *side, struct zone *zone)
{
    if (zone->readable && key_destroy(&side->host.keys, zone->key))
        forbid(zone);
}

static void step(struct side *side, uint32_t action)
{
    static const enum ibv_qp_state states[] = {IBV_QPS_SQD, IBV_QPS_RTS, IBV_QPS_ERR};

    switch (action) {
    case 0:
    case 1:
        for (uint32_t rounds = 1 + take(8); rounds; rounds--, side = other(side)) {
            pass_on(side, QUEUE_SIZE);
            transmit(other(side));
        }
        return;
    case 2:
    case 3:
        return post_send(side, action == 2 || take(4));
    case 4:
        return post_receive(side);
    case 5:
        return pass_on(side, 1 + take(64));
    case 6:
        side->oldest += side->oldest != side->newest;
        return;
    case 7:
        return tamper(side);
    case 8:
        return forge(side);
    case 9:
        now += 1000ULL << take(21);
        return;
    case 10:
        side->link_room = take(256) - 1;
        return;
    default:
        if (take(2))
            deregister(side, &side->zones[take(LOCAL_ONLY)]);
        else
            endpoint_modify(&side->endpoint, &(struct ibv_qp_attr){.qp_state = TAKE_FROM(states)}, IBV_QP_STATE);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    input = (struct input){data, size};
    open_sides();
    for (int steps = 0; steps < MAX_STEPS && input.left; steps++) {
        uint32_t choice = take(24);
        step(&sides[choice & 1], choice >> 1);
        transmit(&sides[0]);
        transmit(&sides[1]);
    }
    close_side(&sides[0]);
    close_side(&sides[1]);
    return 0;
}
