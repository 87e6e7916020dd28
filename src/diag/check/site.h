/* Where in the program a verb was called. */
#pragma once

#include "diag/text.h"

/* More than one frame, because most programs call verbs through a wrapper, and verbs.h has wrappers of its own. */
enum { SITE_FRAMES = 4 };

struct site {
    void *frames[SITE_FRAMES]; /* return addresses outside this library, innermost first; NULL where there are fewer */
};

struct site site_here(void);

/* "post (app.c:10) < main (app.c:52)", or "main (/usr/bin/app+0x1234)" where there is no debugging information. */
void site_describe(struct text *text, const struct site *site);

/* The file name of the program or library that made the call. */
const char *site_module(const struct site *site);
