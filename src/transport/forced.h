/* Work that the host makes fail, for fault injection. */
#pragma once

#include "transport/qp.h"

/* In a WQE's flags. It is never begun, and ends with its `status` once the work before it has completed. */
enum { WQE_FORCED = 1 << 7 };

/* Takes a receive as qp_receive is about to for this packet. False if it would take none. */
bool qp_take_receive_for(struct qp *qp, const struct path *path, const struct packet *packet);

/* Ends that receive with `status`, in place of qp_receive. A reliable QP then owes the NAK that goes with it. */
void qp_fail_receive(struct qp *qp, const struct packet *packet, enum ibv_wc_status status);
