/* What all of a process's devices share: its worker, and its place in the fabric. */
#pragma once

#include "engine/worker.h"

/* It has no thread before adapter_start, and no slot or link before adapter_join. */
struct worker *adapter_worker(void);

/* The calling thread, as the engine knows it. */
extern _Thread_local struct caller this_caller;

/* These two need the control lock, and return 0 or an errno. */

/* Starts the background thread, and watches the interfaces. */
int adapter_start(void);
/* Also joins the fabric. */
int adapter_join(void);

/* Comes before a QP is moved to a state, to take the packets that reached this host first. Needs the control lock. */
void adapter_before_transition(struct engine_qp *eqp, enum ibv_qp_state to);

/* Takes the control lock itself. Nothing watches the interfaces of a forked child until its adapter has started. */
void adapter_refresh_if_stopped(void);
