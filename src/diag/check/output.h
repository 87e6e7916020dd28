/* A finding as text and as JSON. Each is written in one system call, so that processes can share a file. */
#pragma once

#include "diag/check/report.h"

/* On standard error. */
void finding_print(const struct finding *finding, const struct text *text);

/* As one line; docs/ci.md lists the keys. */
void finding_append_json(const struct finding *finding, const struct text *text, const char *path);
