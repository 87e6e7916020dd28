/* Printing the findings of --check, and the exit status. */
#pragma once

#include "diag/check/site.h"

/*
 * Counts a finding, and returns whether to print it: one of each kind from each place is enough. `kind` tells kinds
 * apart by its address.
 */
bool finding_is_new(const void *kind, const struct site *site);

/* Prints the text, then each site after its label. `second` may be NULL. */
void finding_print(const struct text *text, const char *label, const struct site *site, const char *second_label,
                   const struct site *second);

/* The status with which a program that ends well should exit. */
int findings_exit_status(void);
