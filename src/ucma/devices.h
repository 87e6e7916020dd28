/* Tells IDs when their device is removed or their address moves. */
#pragma once

/* Needs the control lock. */
void devices_follow(void);
