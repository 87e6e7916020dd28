/* Why this machine will not let us build a lab. */
#pragma once

#include <stdbool.h>

/* Unless `condition` holds, prints "cannot ACTION" with errno's text, the likely cause and its cure, and exits. */
void lab_require(bool condition, const char *action);
