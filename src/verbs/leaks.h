/* --check: objects that the program never destroys. These do nothing without it. */
#pragma once

#include "verbs/qp.h"

/* These need the control lock. */

void leaks_note_creation(struct object *object);
/* The QP is being destroyed. */
void leaks_exempt_spare_cq(const struct verbs_qp *vqp);
/* The context is being closed, or with `at_exit` never was. */
void leaks_report(struct context *context, bool at_exit);

/* Reports those of every context. */
void leaks_report_at_exit(void);
