/*
 * The state of the QP at the far end of a connection, if that is on this host. Nobody waits for the answer: a QP that
 * hears nothing asks ahead, and uses whatever has come by the time that it needs it.
 */
#pragma once

#include "diag/qp.h"

enum peer_status { PEER_UNKNOWN, PEER_NO_PROCESS, PEER_SILENT, PEER_NO_QP, PEER_FOUND };

enum { FAILURE_TEXT_SIZE = 400 };

/* Passes between processes, older ones too. All but the first two need PEER_FOUND. */
struct qp_facts {
    uint8_t status; /* enum peer_status */
    uint8_t format;
    uint8_t state, service;
    bool port_down, started;
    bool tells_read_depth; /* older ones leave these two bytes zero */
    uint8_t max_dest_rd_atomic;
    uint32_t dest_qp, expected_psn;
    struct gid address, peer_address;
    char failure[FAILURE_TEXT_SIZE]; /* why it is in ERR; empty if its program put it there */
};

/* Answers other processes from now on. `find` gives the QP with a number, or NULL. Both need the control lock. */
void peer_queries_start(struct diag_qp *(*find)(uint32_t number));

/* Whether no process of this fabric has the slot. Needs no lock. */
bool slot_is_free(uint8_t slot);

/* For --check: asks about a QP, and waits for the answer. No lock may be held. Keeps errno. */
void peer_query_wait(uint32_t number, struct qp_facts *facts);

/* The rest needs the worker's lock and the QP's. */

/* Asks once in each silence, or with `again` also if the last query is not fresh. Not if too many are open. */
void peer_query_send(struct diag_qp *dqp, bool again);

/* Takes the answers that have come. Returns whether the QP has none that is recent, but is about to get one. */
bool peer_query_poll(struct diag_qp *dqp);

/* The latest that is known since the QP last heard from its peer. */
void peer_query_result(struct diag_qp *dqp, struct qp_facts *facts);

void peer_query_free(struct diag_qp *dqp);
