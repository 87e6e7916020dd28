/* Pairs of programs: one takes a feature or limit for granted, and its twin asks the device first. */
#pragma once

#include "../support/verbs.h"

/* Returns 0, or the errno with which the device refused. */
int feature_use(const char *name, bool asks_first);
