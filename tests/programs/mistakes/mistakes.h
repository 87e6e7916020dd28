#pragma once

#include <stdlib.h>
#include <string.h>

#include "../support/peer.h"

enum { BUFFER_SIZE = 4096, DEPTH = 4, WR_ID = 7 };

/* One of two processes. Its QP is in RESET, and a mistake may change `attributes` before it connects. */
struct end {
    bool is_target;
    int peer;
    struct adapter adapter;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    struct ibv_qp_attr attributes;
    struct remote_region remote;
};

struct mistake {
    const char *name;
    void (*run)(struct end *end);
    enum ibv_qp_type type;
    bool alone; /* one process, whose QP is connected to itself */
};

/* Each list ends with a NULL name. */
extern const struct mistake transfer_mistakes[], local_mistakes[], window_mistakes[], cm_event_mistakes[];

/* Takes the QP to RTS, and waits for the other end. */
void end_connect(struct end *end);

/* Destroys whatever the mistake has not. */
void end_close(struct end *end);
