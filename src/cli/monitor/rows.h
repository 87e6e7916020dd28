/* A survey as lines of text, which `uroce stat` prints and `uroce top` draws. */
#pragma once

#include "cli/monitor/survey.h"

enum { ROW_SIZE = 512, WIDE_ROW = 118 };

struct row {
    char text[ROW_SIZE];
};

/* A narrow row leaves out the peer's address, the link and the timeouts. */
struct row row_of_headings(bool wide);
struct row row_of_process(const struct surveyed_process *process);
struct row row_of_totals(const struct surveyed_process *process, bool wide);
struct row row_of_qp(const struct surveyed_qp *qp, bool wide);

/* What to say of an empty survey, and of other users' processes. Empty if there is nothing to say. */
struct row row_of_unlisted(const struct survey *survey);

/* "removed", "failed" or "down"; NULL if the device is active. */
const char *device_report_trouble(const struct device_report *device);

const char *qp_report_type(const struct qp_report *report);
const char *qp_report_state(const struct qp_report *report);

/* "shm" or "udp"; NULL if the QP has no one peer. */
const char *qp_report_link(const struct qp_report *report);
