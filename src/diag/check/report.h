/* Which findings of --check are reported, and the exit status. */
#pragma once

#include "diag/check/kind.h"
#include "diag/check/site.h"

enum { MAX_PLACES = 3 };

struct finding {
    enum finding_kind kind;
    /* The calls involved, each with what was done there, such as "posted". Unused ones have no site. */
    struct place {
        const char *label;
        const struct site *site;
    } places[MAX_PLACES];
    const void *variant; /* tells findings of one kind and place apart; may be NULL */
};

/* Whether --check is on, and this kind is not skipped. The first call reads the suppression file. */
bool check_looks_for(enum finding_kind kind);

/* Counts a finding unless it is skipped or suppressed, and returns whether to report it: once is enough. */
bool finding_is_new(const struct finding *finding);

/* Prints it, and adds it to the file of --check-report. These two keep errno and are no cancellation points. */
void finding_report(const struct finding *finding, const struct text *text);

/* The status with which a program that ends well should exit. */
int findings_exit_status(void);
