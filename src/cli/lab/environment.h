/* The variables that programs in a lab get. */
#pragma once

#include "cli/lab/lab.h"

/* Checks the run options, begins the capture and sets the variables in process 1. False after a complaint. */
bool environment_prepare(const struct lab *lab);

/* Replaces our environment by the caller's, if that is not NULL, with whatever it lacks to have the devices. */
void environment_for_host(char **callers, unsigned host);
