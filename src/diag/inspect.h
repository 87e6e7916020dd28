/* Serves diag/inspection.h from the background thread. */
#pragma once

/* Needs the control lock; a forked child calls it afresh. If it fails, the process is only not listed. */
void inspect_listen(void);
