/* Looks up the hosts that a spec names as peers. */
#pragma once

#include "link/fault/spec.h"

/* It may wait for a name server. */
bool fault_spec_resolve(struct fault_spec *spec, struct fault_error *error);
