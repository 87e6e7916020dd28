/* The receiving side of link/fault/stage.h: capture, and the faults that a responder answers with. */
#pragma once

#include "link/link.h"

/* As engine_receive. */
bool staged_receive(struct arrival *arrival, uint64_t now);
