/* One real worker whose peers are the test: a fake link gives it packets and keeps what it sends. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "engine/thread.h"

enum { OWN_SLOT = 1, PEER_QP = 0x20022, FIXTURE_QKEY = 0x1234, FIXTURE_PACKETS = 64, FIXTURE_MEMORY = 4096 };

struct test_qp {
    struct engine_qp eqp;
    _Atomic uint32_t completions;
    _Atomic unsigned events[IBV_EVENT_WQ_FATAL + 1];
};

struct sent_packet {
    struct path path;
    struct packet packet; /* without its payload */
};

/* The worker's lock covers what is not atomic, and the sending QP's covers `sent`. */
extern struct fixture {
    struct worker_thread thread;
    struct port port;
    struct key_table keys;
    uint8_t memory[FIXTURE_MEMORY]; /* registered with all rights */
    uint32_t key;
    enum receive_supply supply; /* of a QP that has no receive */

    struct link link;
    struct link_channel channel;
    int eventfd; /* readable while packets wait */
    struct arrival arrivals[FIXTURE_PACKETS];
    unsigned arrived, read;
    struct sent_packet sent[FIXTURE_PACKETS];
    _Atomic unsigned sent_count;
    int join_error; /* for the link to answer with */
    unsigned groups_joined;
    uint32_t paused_qp;

    unsigned drops;
    enum cause drop_cause; /* of the latest */
} fixture;

#define WORKER (&fixture.thread.worker)
#define LAST_SENT (fixture.sent[fixture.sent_count - 1])

/* The part of worker_ops that is the same with a real thread and without. */
#define FIXTURE_OPS .receive_supply = fixture_receive_supply, .report = fixture_report
enum receive_supply fixture_receive_supply(struct engine_qp *eqp);
void fixture_report(struct worker *worker, const struct engine_event *event);

void fixture_open(const struct worker_ops *ops);
void fixture_close(void);

/* Gives a worker that is new, or that a fork has reset, its link and its slot. */
void fixture_configure(void);

/* From the worker's address, 10.0.0.1, to 10.0.0.`host`; and the way back. */
struct path path_to(uint8_t host);
struct path path_from(uint8_t host);

/* Leaves the QP in RESET. */
struct test_qp *test_qp_create(enum ibv_qp_type type);
/* Leaves it in RTS, with PEER_QP at 10.0.0.`host` as its peer and 0 as both first PSNs. */
struct test_qp *test_qp_connect(enum ibv_qp_type type, uint8_t host);
/* The same from its present state, up to `state`. */
void test_qp_raise(struct test_qp *qp, uint8_t host, enum ibv_qp_state state);
void test_qp_destroy(struct test_qp *qp);

/* Returns as engine_qp_set_peers. */
int test_qp_modify(struct test_qp *qp, struct ibv_qp_attr attr, int mask, const struct path *path,
                   const struct path *alternate);

/* A signalled SEND of no bytes, and a receive for all of `memory`. */
void test_qp_post_send(struct test_qp *qp);
void test_qp_post_receive(struct test_qp *qp);

/* A packet from PEER_QP at 10.0.0.2, with no payload, that asks for an ACK if it can. */
struct arrival arrival_for(const struct test_qp *qp, uint8_t opcode, uint32_t psn);

/* Leaves it in the link for the next round. */
void fixture_arrive(struct arrival arrival);
