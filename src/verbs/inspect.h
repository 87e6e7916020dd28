/* What inspection needs to know of the devices. */
#pragma once

#include "diag/inspect.h"

extern const struct inspect_ops device_inspect_ops;
