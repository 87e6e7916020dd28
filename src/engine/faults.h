/* The injected faults that strike a packet as it reaches its QP. */
#pragma once

#include "engine/qp.h"

/* The QP as the faults' conditions see it. Needs the QP's lock, and lasts as long as that is held. */
struct fault_subject engine_qp_subject(const struct engine_qp *eqp);

/* These two need the worker's lock, and take the QP's. */

/* For one packet of a reliable request. False if it has drawn an RNR NAK, and goes no further. */
bool faults_admit_request(struct engine_qp *eqp, struct packet *request, uint64_t now);

/* False if the arrival has ended a receive with a forced status, and goes no further. */
bool faults_admit_message(struct worker *worker, const struct arrival *arrival, uint64_t now);
