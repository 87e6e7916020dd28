/* Fault specs on the command line. */
#pragma once

#include "link/fault/spec.h"

/* Parses a spec, or shows where it is wrong. `name` is what the message calls it. */
bool spec_check(const char *name, const char *text, struct fault_spec *spec);

/* Prints the faults, with one seed for the program and all its children. Otherwise each chooses and prints its own. */
void spec_choose_seed(void);
