#include "diag/trace.h"

#include <inttypes.h>
#include <unistd.h>

#include "diag/text.h"
#include "os/clock.h"
#include "os/log.h"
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

void trace_packet(uint64_t time, uint32_t qp_number, const char *event, const struct path *path,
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

void trace_requester(const struct qp *qp, const char *event)
{
    const struct requester *requester = &qp->requester;
    TRACE(qp, event, "unacknowledged=%u next=%u highest=%u outstanding=%u retries=%u/%u rnr_retries=%u/%u",
          (unsigned)(requester->unacknowledged & PSN_MASK), (unsigned)(requester->next & PSN_MASK),
          (unsigned)(requester->highest & PSN_MASK), qp->sq.posted - qp->sq.oldest, requester->retries,
          qp->attr.retry_cnt, requester->rnr_retries, qp->attr.rnr_retry);
}

void trace_responder(const struct qp *qp, const char *event)
{
    TRACE(qp, event, "expected_psn=%u msn=%u receives=%u acks_owed=%u", qp->responder.expected_psn, qp->responder.msn,
          receive_queue_count(&qp->rq), qp->responder.acks_owed);
}

void trace_posts(const struct qp *qp, uint32_t count)
{
    for (uint32_t i = 0; i < count && log_enabled(LOG_TRACE); i++) {
        const struct send_wqe *request = send_queue_at(&qp->sq, qp->sq.posted + i);
        struct text text = {0};
        text_add_request(&text, request);
        TRACE(qp, "post", "%s flags=0x%x", text.bytes, request->flags);
    }
}

void trace_completion(const struct qp *qp, const struct completion *completion)
{
    const struct ibv_wc *wc = &completion->wc;

    TRACE(qp, completion->is_receive ? "receive completion" : "send completion",
          "wr_id=%" PRIu64 " status=%s opcode=%d byte_len=%u", wc->wr_id, status_name(wc->status), wc->opcode,
          wc->byte_len);
}

void trace_async_event(const struct qp *qp, enum ibv_event_type event)
{
    TRACE(qp, "async event", "type=%d", event);
}

void trace_counter(const struct qp *qp, enum counter counter)
{
    if (counter == COUNTER_DUPLICATE_REQUESTS || counter == COUNTER_OUT_OF_SEQUENCE || counter == COUNTER_RNR_NAKS_SENT)
        trace_responder(qp, counter_names[counter]);
    else
        trace_requester(qp, counter_names[counter]);
}
