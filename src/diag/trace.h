/* The lines of --log trace. Each of these does nothing at a lower level. */
#pragma once

#include "transport/qp.h"

void trace_packet(uint64_t time, uint32_t qp_number, const char *event, const struct path *path,
                  const struct packet *packet, bool known_opcode);

/* The rest runs under the QP's lock. */

/* The QP is about to change state. */
void trace_state(const struct qp *qp, enum ibv_qp_state to);
/* This many requests have been filled in, and are about to be posted. */
void trace_posts(const struct qp *qp, uint32_t count);
void trace_completion(const struct qp *qp, const struct completion *completion);
void trace_async_event(const struct qp *qp, enum ibv_event_type event);
/* Whatever is out of the ordinary has a counter. */
void trace_counter(const struct qp *qp, enum counter counter);
void trace_requester(const struct qp *qp, const char *event);
void trace_responder(const struct qp *qp, const char *event);
