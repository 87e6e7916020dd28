/* Serves diag/inspection.h from the background thread. */
#pragma once

#include "diag/resources.h"
#include "engine/worker.h"

/* What only the devices' owner knows. These run with the control lock held. */
struct inspect_ops {
    /* The counters leave out those of the QPs that still exist. */
    void (*report_devices)(struct process_report *report);
    /* Carries out a request about ports or devices, and fills in the reply's count or refusal. */
    void (*change_devices)(const struct inspection_request *request, struct inspection_reply *reply);
    /* Adds those of the device on that interface, if there is one. False if there is no memory. */
    bool (*list_resources)(const char *interface, struct resources *list);
    bool (*has_address)(const struct gid *address);
};

/* Needs the control lock. A forked child calls it again. */
void inspect_start(struct worker *worker, const struct inspect_ops *ops);
