#include "host.h"

#include <stdlib.h>

uint64_t host_persisted;

static struct endpoint *endpoint_of(struct qp *qp)
{
    return CONTAINER_OF(qp, struct endpoint, qp);
}

static int on_emit(struct qp *qp, const struct path *path, const struct packet *run, const struct span *payload)
{
    return endpoint_of(qp)->emit(endpoint_of(qp), path, run, payload);
}

static bool on_complete(struct qp *qp, const struct completion *completion)
{
    if (!completion->is_receive)
        qp->sq.released = completion->released;
    return endpoint_of(qp)->complete(endpoint_of(qp), completion);
}

static void on_raise(struct qp *qp, enum ibv_event_type event)
{
    endpoint_of(qp)->events[event]++;
}

static void on_count(struct qp *qp, enum counter counter, uint32_t amount)
{
    endpoint_of(qp)->host->counters[counter] += amount;
}

static void on_failed(struct qp *qp, const struct send_wqe *request, const struct packet *packet)
{
    endpoint_of(qp)->failure = qp->why.cause;
}

static void on_dropped(struct qp *qp, const struct diagnosis *why, const struct path *path, const struct packet *packet)
{
    endpoint_of(qp)->drop = why->cause;
    on_count(qp, COUNTER_DROPPED_PACKETS, 1);
}

static bool take_shared_receive(struct qp *qp, uint32_t srq_number, struct receive_wqe *out)
{
    return receive_queue_take(&endpoint_of(qp)->srq, out);
}

static uint32_t shared_domain(struct qp *qp, uint32_t srq_number)
{
    return qp->shares_receives || srq_number == HOST_SRQ_NUMBER ? HOST_PD : 0;
}

static enum silence_cause explain_silence(struct qp *qp)
{
    return endpoint_of(qp)->silence;
}

static void on_migrated(struct qp *qp)
{
    endpoint_of(qp)->host->path = qp->path;
}

static bool persist(void *memory, uint64_t length)
{
    host_persisted += length;
    return true;
}

static const struct transport_ops ops = {
    .emit = on_emit,
    .complete = on_complete,
    .raise = on_raise,
    .count = on_count,
    .failed = on_failed,
    .dropped = on_dropped,
    .take_shared_receive = take_shared_receive,
    .shared_domain = shared_domain,
    .explain_silence = explain_silence,
    .migrated = on_migrated,
    .persist = persist,
};

void host_open(struct host *host, const struct path *path, uint32_t window, bool adapts)
{
    *host = (struct host){.path = *path};
    /* With one thread, waiting for a pin means that it has leaked. */
    key_table_init(&host->keys, calloc(HOST_KEYS, sizeof(struct key)), HOST_KEYS, path->source.raw[15], abort);
    host_set_window(host, window, adapts);
    tid_context_init(&host->tid, window, path->source.raw[15]);
}

void host_set_window(struct host *host, uint32_t capacity, bool adapts)
{
    struct path_traits traits = {.capacity = capacity, .is_lossless = !adapts, .queue_delay = &host->queue_delay};

    congestion_init(&host->congestion, &traits);
    traits.is_lossless = false;
    tid_peer_init(&host->tid_peer, &traits);
    host->tid_peer.inbound.window = MIN(host->congestion.capacity, HOST_WINDOW);
    if (adapts)
        host->congestion.window = MIN(host->congestion.capacity, HOST_WINDOW);
}

bool host_is_idle(const struct host *host)
{
    const struct tid_peer *peer = &host->tid_peer;

    return !host->congestion.in_flight && !peer->inbound.in_flight && !peer->flows && !peer->sinks &&
           !host->tid.granted && !host->tid.sources;
}

void host_close(struct host *host)
{
    for (uint32_t i = 0; i < host->keys.used; i++)
        if (host->keys.blocks[0][i].pins)
            abort();
    free(host->keys.blocks[0]);
}

struct key *host_register(struct host *host, void *memory, uint64_t length, uint32_t rights)
{
    struct grant grant = {(uintptr_t)memory, length, (uintptr_t)memory, HOST_PD, rights};
    return key_create(&host->keys, KEY_REGION, &grant);
}

struct key *host_window(struct host *host, enum key_kind kind)
{
    return key_create(&host->keys, kind, &(struct grant){.pd = HOST_PD});
}

static struct gid address_of(bool ipv6, uint8_t number)
{
    return ipv6 ? (struct gid){{0xfd, [15] = number}} : gid_from_ipv4((uint8_t[]){10, 0, 0, number});
}

struct path host_path(enum link_format format, bool ipv6, uint8_t from, uint8_t to)
{
    return (struct path){.source = address_of(ipv6, from),
                         .destination = address_of(ipv6, to),
                         .source_lid = format == LINK_ROCE ? 0 : from,
                         .destination_lid = format == LINK_ROCE ? 0 : to,
                         .format = format,
                         .hop_limit = 64,
                         .global = format == LINK_ROCE || ipv6};
}

void endpoint_open(struct endpoint *endpoint, struct host *host, enum ibv_qp_type type, uint32_t number, uint32_t depth,
                   bool shares_receives)
{
    struct qp *qp = &endpoint->qp;

    *endpoint = (struct endpoint){.host = host};
    *qp = (struct qp){.ops = &ops,
                      .keys = &host->keys,
                      .number = number,
                      .pd = HOST_PD,
                      .type = type,
                      .shares_receives = shares_receives};
    qp->sq.ring.entries = malloc(send_queue_layout(&qp->sq, depth, HOST_MAX_SGE, HOST_MAX_INLINE));
    qp->rq.ring.entries = malloc(receive_queue_layout(&qp->rq, HOST_MAX_RECEIVES, HOST_MAX_SGE));
    endpoint->srq.ring.entries = malloc(receive_queue_layout(&endpoint->srq, HOST_MAX_RECEIVES, HOST_MAX_SGE));
    qp_reset(qp);
    if (type != IBV_QPT_UC && type != IBV_QPT_UD)
        qp_set_congestion(qp, &host->congestion);
}

void endpoint_close(struct endpoint *endpoint)
{
    qp_reset(&endpoint->qp);
    tid_detach(&endpoint->qp);
    free(endpoint->qp.sq.ring.entries);
    free(endpoint->qp.rq.ring.entries);
    free(endpoint->srq.ring.entries);
}

struct ibv_qp_attr endpoint_defaults(uint32_t peer_number)
{
    return (struct ibv_qp_attr){.path_mtu = IBV_MTU_1024,
                                .qkey = HOST_QKEY,
                                .dest_qp_num = peer_number,
                                .qp_access_flags = ACCESS_REMOTE_ANY,
                                .max_rd_atomic = MAX_RD_ATOMIC,
                                .max_dest_rd_atomic = MAX_RD_ATOMIC,
                                .min_rnr_timer = 12,
                                .port_num = 1,
                                .timeout = 14,
                                .retry_cnt = 7,
                                .rnr_retry = 7};
}

bool endpoint_modify(struct endpoint *endpoint, const struct ibv_qp_attr *attr, int mask)
{
    struct modify_refusal refusal;
    if (!qp_may_modify(&endpoint->qp, attr, mask, &refusal))
        return false;
    qp_modify(&endpoint->qp, attr, mask, &endpoint->host->path, NULL);
    return true;
}

bool endpoint_advance(struct endpoint *endpoint, struct ibv_qp_attr attr, enum ibv_qp_state state)
{
    if (endpoint->qp.type == IBV_QPT_UD)
        endpoint->qp.mtu = 128U << attr.path_mtu;
    while (endpoint->qp.state < state) {
        struct modify_refusal missing = {0};
        attr.qp_state = endpoint->qp.state + 1;
        qp_may_modify(&endpoint->qp, &attr, IBV_QP_STATE, &missing);
        if (!endpoint_modify(endpoint, &attr, IBV_QP_STATE | missing.attributes))
            return false;
    }
    return true;
}

bool endpoint_post(struct endpoint *endpoint, const struct send_wqe *request, const struct ibv_sge *sges, int count)
{
    struct send_wqe *wqe = send_queue_vacancy(&endpoint->qp.sq, 0);
    if (!wqe)
        return false;

    *wqe = *request;
    for (int i = 0; i < count; wqe->length += sges[i++].length) {
        if (wqe->flags & IBV_SEND_INLINE)
            memcpy((uint8_t *)wqe->sges + wqe->length, sge_memory(&sges[i]), sges[i].length);
        else
            wqe->sges[wqe->sge_count++] = sges[i];
    }
    qp_post_sends(&endpoint->qp, 1);
    qp_flush_if_failed(&endpoint->qp);
    return true;
}

int endpoint_post_receive(struct endpoint *endpoint, uint64_t wr_id, struct ibv_sge *sges, int count)
{
    struct ibv_recv_wr wr = {.wr_id = wr_id, .sg_list = sges, .num_sge = count};
    bool shared = endpoint->qp.shares_receives || endpoint->qp.type == IBV_QPT_XRC_RECV;
    return shared ? receive_queue_post(&endpoint->srq, &wr) : qp_post_receive(&endpoint->qp, &wr);
}
