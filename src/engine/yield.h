/*
 * A poller that finds nothing gives up the core now and then, in case whoever it waits for needs it. How long the
 * yield took tells who else was there: nobody, another process that waits as we do, or one that never gives way. Beside
 * the last kind it naps instead, because a yield costs a whole time slice and a nap ends with the next packet.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

void yield_if_idle(uint64_t now, bool idle, const _Atomic uint32_t *completions);

/* Call after packets have been taken. */
void yield_end_naps(void);

/* As sched_yield. A real-time thread also sleeps now and then, since its yield never lets the background thread run. */
void yield_core(void);
