/* One line of a device's counters at log level info, which shows that a program's data really went through it. */
#pragma once

#include "verbs/device.h"

/* Prints the process's totals so far, unless they are all zero or were printed before. Needs the control lock. */
void summary_print(const struct device *device);
