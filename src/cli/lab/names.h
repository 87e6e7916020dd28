/* What hosts are called, and the view of a lab that any program in it has. */
#pragma once

#include "os/lab_state.h"

/* NULL outside a lab. */
const struct lab_state *lab_view(void);

/* The same, but outside a lab it says that `what` needs one, and exits. */
const struct lab_state *lab_view_for(const char *what);

/* The host of this process. */
unsigned lab_own_host(void);

/* The host with this name or address, or 0 after a complaint. */
unsigned lab_find_host(const struct lab_state *state, const char *name);
