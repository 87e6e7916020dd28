/* Joining packets must give back the run that they were cut from, and nothing else. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "wire/run.h"

enum { MTU = 1024 };

static struct packet whole_of(uint8_t opcode, uint32_t length)
{
    return (struct packet){.opcode = opcode,
                           .ack_request = true,
                           .solicited = true,
                           .mtu = MTU,
                           .dest_qp = 7,
                           .psn = PSN_MASK - 1,
                           .address = 1 << 20,
                           .rkey = 2,
                           .dma_length = length,
                           .immediate = 3,
                           .invalidate_rkey = 4,
                           .kdeth = {.token = 5, .offset = MTU},
                           .length = length};
}

/* As a receiver gets it, with only what its own headers say. */
static struct packet sent(const struct packet *whole, uint32_t index)
{
    static uint8_t bytes[MAX_HEADER_SIZE + MTU];
    struct packet part = *whole, parsed = {0};

    packet_narrow(&part, index, 1);
    assert_int_equal(packet_parse(&parsed, bytes, packet_build(bytes, &part) + part.length), PARSE_OK);
    return parsed;
}

static void check_join(const struct packet *whole, uint32_t first, uint32_t count)
{
    struct packet run = sent(whole, first), expected = *whole;
    uint8_t ours[MAX_HEADER_SIZE], theirs[MAX_HEADER_SIZE];

    for (uint32_t i = 1; i < count; i++) {
        struct packet next = sent(whole, first + i);
        assert_true(run_is_open(&run) && run_is_continued_by(&run, &next));
        run_extend(&run, &next);
    }
    packet_narrow(&expected, first, count);
    assert_int_equal(run.length, expected.length);
    assert_int_equal(packet_count(&run), count);
    packet_build(theirs, &expected);
    assert_memory_equal(ours, theirs, packet_build(ours, &run));
    assert_int_equal(run_is_open(&run), first + count < packet_count(whole));
}

static void every_stretch_of_every_message_is_joined(void **state)
{
    static const uint8_t opcodes[] = {OPCODE_SEND_ONLY,
                                      OPCODE_SEND_ONLY_IMMEDIATE,
                                      OPCODE_SEND_ONLY_INVALIDATE,
                                      OPCODE_WRITE_ONLY,
                                      SERVICE_UC | OPCODE_WRITE_ONLY_IMMEDIATE,
                                      SERVICE_XRC | OPCODE_SEND_ONLY_INVALIDATE,
                                      OPCODE_TID_WRITE_DATA_LAST,
                                      OPCODE_TID_READ_RESPONSE};

    for (size_t i = 0; i < sizeof opcodes; i++) {
        for (uint32_t length = 3 * MTU + 1; length <= 4 * MTU; length += MTU - 1) {
            struct packet whole = whole_of(opcodes[i], length);
            for (uint32_t first = 0; first < 4; first++)
                for (uint32_t count = 1; first + count <= 4; count++)
                    check_join(&whole, first, count);
        }
    }
}

static void last_read_response_stays_apart(void **state)
{
    struct packet whole = whole_of(OPCODE_READ_RESPONSE_ONLY, 4 * MTU);
    struct packet middle = sent(&whole, 2), last = sent(&whole, 3);

    check_join(&whole, 0, 3);
    assert_false(run_is_continued_by(&middle, &last));
}

#define REFUSES(opcode, change)                                                                                        \
    do {                                                                                                               \
        struct packet whole = whole_of(opcode, 4 * MTU), run = sent(&whole, 0), next = sent(&whole, 1);                \
        change;                                                                                                        \
        assert_false(run_is_open(&run) && run_is_continued_by(&run, &next));                                           \
    } while (0)

static void packet_that_differs_stays_apart(void **state)
{
    REFUSES(OPCODE_WRITE_ONLY, next.psn--);
    REFUSES(OPCODE_WRITE_ONLY, next.dest_qp++);
    REFUSES(OPCODE_WRITE_ONLY, next.pkey++);
    REFUSES(OPCODE_WRITE_ONLY, next.length--);
    REFUSES(OPCODE_WRITE_ONLY, next.length *= 2);
    REFUSES(OPCODE_WRITE_ONLY, next.fecn = true);
    REFUSES(OPCODE_WRITE_ONLY, next.opcode = OPCODE_SEND_MIDDLE);
    REFUSES(OPCODE_WRITE_ONLY, next.opcode = OPCODE_WRITE_FIRST);
    REFUSES(OPCODE_WRITE_ONLY, next.opcode |= SERVICE_UC);
    REFUSES(OPCODE_WRITE_ONLY, (next.opcode = OPCODE_WRITE_LAST, next.length = 0));
    REFUSES(OPCODE_WRITE_ONLY, run.ack_request = true);
    REFUSES(OPCODE_WRITE_ONLY, run.length = next.length = MTU - 4);
    REFUSES(SERVICE_XRC | OPCODE_SEND_ONLY, next.srq_number++);
    REFUSES(OPCODE_TID_WRITE_DATA, next.kdeth.token++);
    REFUSES(OPCODE_TID_WRITE_DATA, next.kdeth.job_key++);
    REFUSES(OPCODE_TID_WRITE_DATA, next.kdeth.verbs_qp++);
    REFUSES(OPCODE_TID_WRITE_DATA, next.kdeth.flow_psn++);
    REFUSES(OPCODE_TID_WRITE_DATA, next.kdeth.offset += MTU);
    REFUSES(OPCODE_TID_WRITE_DATA, run.kdeth.suppress_header = false);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_stretch_of_every_message_is_joined),
                                       cmocka_unit_test(last_read_response_stays_apart),
                                       cmocka_unit_test(packet_that_differs_stays_apart)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
