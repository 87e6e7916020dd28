/* One QP whose peer is the test: it gives the QP packets and the time, and says what must come out. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "host.h"
#include "wire/aeth.h"
#include "wire/tid_grant.h"

/* PSNs in scripts count from FIRST_PSN, so every test crosses the wrap. Those of TID packets do not. */
#define PSN(number) ((FIRST_PSN + (number)) & PSN_MASK)
enum { MTU = 1024, FIRST_PSN = PSN_MASK - 1, OUR_QP = 0x10011, PEER_QP = 0x20022, PEER_KEY = 0x5566 };
enum { MEMORY_SIZE = 1 << 20, PEER_ADDRESS = 0x700000, SCRIPT_SLOTS = 2048, PLAIN_ACK = CREDITS_NOT_COUNTED };

extern struct script {
    struct host host;
    struct endpoint endpoint;
    struct ibv_qp_attr attr; /* for script_connect */
    struct path arrival;
    uint64_t now;
    uint8_t *memory; /* zeroed pages, registered with all rights */
    struct key *region;
    uint8_t data[4 * MAX_MTU]; /* the payload of given packets; no byte is 0 */
    uint32_t link_room, cq_room, next_wr_id;

    struct packet sent[SCRIPT_SLOTS];
    struct tid_grant grants[SCRIPT_SLOTS]; /* of those in `sent` that carry one */
    struct completion completions[SCRIPT_SLOTS];
    unsigned sent_count, sent_seen, completion_count, completions_seen;
    uint8_t last_payload[MAX_MTU];
} script;

#define QP (&script.endpoint.qp)
#define EVENTS(name) script.endpoint.events[IBV_EVENT_##name]
#define COUNTED(name) script.host.counters[COUNTER_##name]
#define AT(offset) ((uintptr_t)script.memory + (offset))

/* Starts afresh, with a QP in RESET or in RTS. */
void script_open(enum ibv_qp_type type, bool shares_receives);
void script_connect(void);
void script_start(enum ibv_qp_type type);

/* As a fixture, with an RC QP in RTS. A test fails if it leaves a packet or completion unread. */
int script_setup(void **state);
int script_teardown(void **state);
#define SCRIPTED(test) cmocka_unit_test_setup_teardown(test, script_setup, script_teardown)

/* Each of these lets the QP transmit afterwards. */
void transmit(void);
void wait_for(uint64_t nanoseconds);
/* A signalled request on the start of `memory`. The wr_id counts from 0. */
void post(uint8_t opcode, uint32_t length);
void post_request(struct send_wqe request, uint32_t length, uint32_t lkey);
void give_packet(struct packet packet);
#define GIVE(code, number, ...) give_packet((struct packet){.opcode = (code), .psn = (number), __VA_ARGS__})
#define GIVE_ACK(number, code) GIVE(OPCODE_ACKNOWLEDGE, number, .syndrome = (code))
/* The fields of a RETH for `memory`. */
#define RETH(offset, size) .address = AT(offset), .rkey = script.region->value, .dma_length = (size)

/* These do not. */
void receive_packet(struct packet packet);
void post_receive(uint32_t offset, uint32_t length);
bool move_to(enum ibv_qp_state state);

/* Macros, so that a failure names the test's line. EXPECT leaves the packet in SENT, and COMPLETES in COMPLETED. */
#define SENT (script.sent[script.sent_seen - 1])
#define COMPLETED (script.completions[script.completions_seen - 1].wc)
#define EXPECT(code, number)                                                                                           \
    (assert_true(script.sent_seen++ < script.sent_count), assert_int_equal(SENT.opcode, code),                         \
     assert_int_equal(SENT.psn, PSN(number)))
#define EXPECT_ACK(number)                                                                                             \
    (EXPECT(OPCODE_ACKNOWLEDGE, number), assert_int_equal(SENT.syndrome & SYNDROME_KIND_MASK, SYNDROME_ACK))
#define EXPECT_NAK(number, code) (EXPECT(OPCODE_ACKNOWLEDGE, number), assert_int_equal(SENT.syndrome, code))
#define EXPECT_SOME(count)                                                                                             \
    (assert_int_equal(script.sent_count - script.sent_seen, count), script.sent_seen = script.sent_count)
#define IGNORE_SENT() (script.sent_seen = script.sent_count)
#define COMPLETES(id, result)                                                                                          \
    (assert_true(script.completions_seen++ < script.completion_count), assert_int_equal(COMPLETED.wr_id, id),          \
     assert_int_equal(COMPLETED.status, IBV_WC_##result))
#define EXPECT_QUIET()                                                                                                 \
    (assert_int_equal(script.sent_count, script.sent_seen),                                                            \
     assert_int_equal(script.completion_count, script.completions_seen))
#define EXPECT_FAILED(cause)                                                                                           \
    (assert_int_equal(QP->state, IBV_QPS_ERR), assert_int_equal(script.endpoint.failure, CAUSE_##cause))
#define EXPECT_DROPPED(cause) (EXPECT_QUIET(), assert_int_equal(script.endpoint.drop, CAUSE_##cause))

bool memory_is_untouched(void);

/* Makes the first page of `memory` fault, and recovers as the device does. */
void protect_memory(void);
