#pragma once

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../support/peer.h"

enum { REGION_SIZE = 512 << 10, DEPTH = 32, WRONG_RESULT = 3 };

#define PAGE ((size_t)getpagesize())

/* Which twin is running. */
extern bool faulty;

/* Two QPs of one process, once rig_connect has made them. */
extern struct rig {
    struct adapter adapter;
    struct ibv_comp_channel *channel; /* of `cq` */
    struct ibv_cq *cq, *responder_cq;
    struct ibv_qp *requester, *responder;
    struct ibv_mr *local, *remote;
    const char *server; /* for a hazard between two processes */
} rig;

struct options {
    enum ibv_mtu path_mtu; /* or 0 for the port's */
    bool signal_all;
    struct ibv_srq *srq; /* the responder's */
};

void rig_connect(struct options options);

#define CONNECT(...) rig_connect((struct options){__VA_ARGS__})

/* A signalled request of the requester's, whose wr_id is its opcode. */
void post_between(enum ibv_wr_opcode opcode, struct ibv_sge local, const struct ibv_mr *remote, size_t offset,
                  unsigned flags);
void await_success(struct ibv_cq *cq, int count);

/* Otherwise exits with WRONG_RESULT. */
void expect_result(bool is_right, const char *what);

struct hazard {
    const char *name;
    void (*run)(void);
};

#define HAZARD(function)                                                                                               \
    {                                                                                                                  \
#function, function                                                                                            \
    }

/* Each list ends with a NULL name. */
extern const struct hazard page_hazards[], registration_hazards[], order_hazards[], sleep_hazards[], habit_hazards[];
