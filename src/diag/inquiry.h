/* What is wrong at the far end of a connection, if that is on this host and can be asked. */
#pragma once

#include "verbs/qp.h"

enum peer_status { PEER_UNKNOWN, PEER_NO_PROCESS, PEER_SILENT, PEER_NO_QP, PEER_FOUND };

/* Passes between processes. All but the first two need PEER_FOUND. */
struct qp_facts {
    uint8_t status; /* enum peer_status */
    uint8_t format;
    uint8_t state, service;
    bool port_down, started;
    uint32_t dest_qp, expected_psn;
    struct gid address, peer_address;
    char failure[400]; /* why it is in ERR; empty if its program put it there */
};

/* Starts answering other processes, whose explanations say less if that fails. Needs the control and engine locks. */
void inquiry_listen(uint8_t slot);

/* Whether no process of this fabric has the slot. Needs no lock, and does not wait. */
bool inquiry_slot_is_free(uint8_t slot);

/* Needs the worker's lock and the QP's. It waits long only for a process that is stopped, and then seldom. */
void inquiry_ask(struct verbs_qp *vqp, struct qp_facts *facts);
