#include "diag/observe.h"

#include <inttypes.h>
#include <unistd.h>

#include "diag/check/check.h"
#include "diag/text.h"
#include "os/clock.h"
#include "os/log.h"
#include "verbs/adapter.h"
#include "verbs/qp.h"
#include "wire/describe.h"

/* The time is that of the monotonic clock, so the lines of several processes on one host can be sorted together. */
static void print_event(uint64_t time, uint32_t qp_number, const char *event, const char *details)
{
    uint64_t microseconds = time / 1000;
    log_print(LOG_TRACE, "%" PRIu64 ".%06" PRIu64 " [%d] QP 0x%x %s: %s", microseconds / 1000000,
              microseconds % 1000000, getpid(), qp_number, event, details);
}

#define TRACE(qp, event, ...)                                                                                          \
    do {                                                                                                               \
        if (log_enabled(LOG_TRACE)) {                                                                                  \
            struct text details = {0};                                                                                 \
            text_add(&details, __VA_ARGS__);                                                                           \
            print_event(clock_now(), (qp)->number, event, details.bytes);                                              \
        }                                                                                                              \
    } while (0)

static void print_packet(uint64_t time, uint32_t qp_number, const char *event, const struct path *path,
                         const struct packet *packet, bool known_opcode)
{
    char route[DESCRIPTION_SIZE], headers[DESCRIPTION_SIZE];
    struct text text = {0};

    if (!log_enabled(LOG_TRACE))
        return;
    text_add(&text, "%s %s", describe_path(route, sizeof route, path),
             (known_opcode ? describe_packet : describe_bth)(headers, sizeof headers, packet));
    print_event(time, qp_number, event, text.bytes);
}

void trace_state(const struct qp *qp, enum ibv_qp_state to)
{
    TRACE(qp, "state", "%s > %s", state_name(qp->state), state_name(to));
}

static void trace_requester(const struct qp *qp, const char *event)
{
    const struct requester *requester = &qp->requester;
    TRACE(qp, event, "unacknowledged=%u next=%u highest=%u outstanding=%u retries=%u/%u rnr_retries=%u/%u",
          (unsigned)(requester->unacknowledged & PSN_MASK), (unsigned)(requester->next & PSN_MASK),
          (unsigned)(requester->highest & PSN_MASK), qp->sq.posted - qp->sq.oldest, requester->retries,
          qp->attr.retry_cnt, requester->rnr_retries, qp->attr.rnr_retry);
}

static void trace_responder(const struct qp *qp, const char *event)
{
    TRACE(qp, event, "expected_psn=%u msn=%u receives=%u acks_owed=%u", qp->responder.expected_psn, qp->responder.msn,
          receive_queue_count(&qp->rq), qp->responder.acks_owed);
}

static int emit(struct qp *qp, const struct path *path, const struct packet *run, const struct span *payload)
{
    uint64_t before = clock_now(); /* the peer may have it before we print */
    int taken = verbs_qp_ops.emit(qp, path, run, payload);
    if (taken <= 0)
        return taken;
    struct packet sent = *run;
    if ((uint32_t)taken < packet_count(run))
        packet_narrow(&sent, 0, (uint32_t)taken);
    print_packet(before, qp->number, link_is_shared(&engine_qp_of(qp)->route) ? "output shm" : "output udp", path,
                 &sent, true);
    return taken;
}

static bool complete(struct qp *qp, const struct completion *completion)
{
    const struct ibv_wc *wc = &completion->wc;

    TRACE(qp, completion->is_receive ? "receive completion" : "send completion",
          "wr_id=%" PRIu64 " status=%s opcode=%d byte_len=%u", wc->wr_id, status_name(wc->status), wc->opcode,
          wc->byte_len);
    if (completion->is_receive && qp->rq.ring.max_wr && verbs_qp_around(qp)->checks)
        check_receive_taken(verbs_qp_around(qp)->checks);
    return verbs_qp_ops.complete(qp, completion);
}

static void raise_event(struct qp *qp, enum ibv_event_type event)
{
    TRACE(qp, "async event", "type=%d", event);
    verbs_qp_ops.raise(qp, event);
}

/* Whatever is out of the ordinary has a counter. */
static void count(struct qp *qp, enum counter counter, uint32_t amount)
{
    bool is_responders =
        counter == COUNTER_DUPLICATE_REQUESTS || counter == COUNTER_OUT_OF_SEQUENCE || counter == COUNTER_RNR_NAKS_SENT;
    if (amount)
        (is_responders ? trace_responder : trace_requester)(qp, counter_names[counter]);
    verbs_qp_ops.count(qp, counter, amount);
}

static void failed(struct qp *qp, const struct send_wqe *request, const struct packet *packet)
{
    trace_state(qp, request && (qp->service == SERVICE_UC || qp->service == SERVICE_UD) ? IBV_QPS_SQE : IBV_QPS_ERR);
    verbs_qp_ops.failed(qp, request, packet);
}

static bool receive(struct links *links, struct arrival *arrival, uint64_t now)
{
    const struct packet *packet = &arrival->packet;
    uint32_t number = arrival->known_opcode ? packet_qpn(packet) : packet->dest_qp;
    bool is_response = opcode_has(packet->opcode, IS_RESPONSE);
    struct verbs_qp *vqp = verbs_qp_find(number);

    print_packet(clock_now(), number, "input", &arrival->path, packet, arrival->known_opcode);
    if (vqp && vqp->checks && !is_response)
        check_peer_spoke(vqp);
    bool taken = worker_receive(links, arrival, now);
    if (vqp && log_enabled(LOG_TRACE)) {
        lock_take(&vqp->engine.lock);
        if (is_response)
            trace_requester(&vqp->engine.qp, "ack");
        else
            trace_responder(&vqp->engine.qp, taken ? "responder" : "held");
        lock_give(&vqp->engine.lock);
    }
    return taken;
}

bool observe_is_on(void)
{
    return log_enabled(LOG_TRACE) || settings()->check;
}

const struct transport_ops *observe_operations(void)
{
    static struct transport_ops operations;

    if (!observe_is_on())
        return &verbs_qp_ops;
    if (!operations.emit) {
        operations = verbs_qp_ops;
        operations.emit = emit;
        operations.complete = complete;
        operations.raise = raise_event;
        operations.count = count;
        operations.failed = failed;
    }
    return &operations;
}

void observe_worker(struct worker *worker)
{
    if (observe_is_on())
        worker->links.receiver = receive;
}

void observe_posts(struct verbs_qp *vqp, uint32_t count)
{
    const struct qp *qp = &vqp->engine.qp;

    for (uint32_t i = 0; i < count && log_enabled(LOG_TRACE); i++) {
        const struct send_wqe *request = send_queue_at(&qp->sq, qp->sq.posted + i);
        struct text text = {0};
        text_add_request(&text, request);
        TRACE(qp, "post", "%s flags=0x%x", text.bytes, request->flags);
    }
    if (vqp->checks)
        check_sends(vqp, count);
}
