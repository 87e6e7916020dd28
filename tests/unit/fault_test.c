#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <string.h>

#include "link/fault/fault.h"

static struct fault_spec parse(const char *format, const char *value)
{
    struct fault_spec spec;
    struct fault_error error;
    char text[200];

    snprintf(text, sizeof text, format, value);
    if (!fault_spec_parse(&spec, text, &error))
        fail_msg("%s: %s", text, error.text);
    return spec;
}

#define EACH_TEXT(name, ...) for (const char *const *name = (const char *const[]){__VA_ARGS__, NULL}; *(name); (name)++)

static void takes_quantities_as_people_write_them(void **state)
{
    EACH_TEXT (share, "25%", " 25 % ", "25.0%", "2.5e1%", "1/4", "25 / 100", "25 Percent", "25%,", "25%\r\n")
        assert_int_equal(parse(" DROP = %s", *share).rules[0].chance, FAULT_ALWAYS / 4);
    EACH_TEXT (time, "1.5ms", "1500 us", "1500µs", "1500μs", ".0015s", "1.5 MSEC", "1500000ns")
        assert_int_equal(parse("delay=%s", *time).rules[0].delay, 1500000);
    EACH_TEXT (rate, "80Mbit", "80mbit", "80 Mbps", "80Mb/s", "0.08Gbit/s", "10MB/s", "10MBps", "80000kbit", "80MBIT")
        assert_int_equal(parse("rate=%s", *rate).rates.list[0].value, 80000000);
    assert_int_equal(parse("rate=%s", "1MiB/s").rates.list[0].value, 8 << 20);
    EACH_TEXT (separator, ",", " , ", ";", " ", "\n")
        assert_int_equal(parse("loss=0%sduplicate=1%%", *separator).rule_count, 2);
    EACH_TEXT (nothing, "", " ", "off", " None ")
        assert_int_equal(parse("%s", *nothing).rule_count, 0);
    assert_int_equal(parse("drop:qp=%s", "0x01a2b3").rules[0].target.qp_number, 0x1a2b3);
    assert_int_equal(parse("drop@qp=%s", "010").rules[0].target.qp_number, 10);
}

static void refuses_mistakes_at_their_position(void **state)
{
    static const struct {
        const char *text, *message;
    } cases[] = {
        {"drop=1%,reoder=2%", "position 9: unknown fault 'reoder'; expected drop, reorder, dup,"},
        {"drop=1", "position 6: a bare number is ambiguous"},
        {"drop=0.01", "position 6: a bare number is ambiguous"},
        {"drop=0,5%", "position 6: a bare number is ambiguous"},
        {"drop=101%", "position 6: a share cannot be more"},
        {"drop=-1%", "position 6: expected a share"},
        {"drop=1/0", "position 6: expected a share"},
        {"drop=nan%", "position 6: expected a share"},
        {"drop", "position 5: expected a share or a condition"},
        {"drop=1%x", "position 8: expected a comma"},
        {"drop=1%,drop=2%", "position 9: drop is given twice"},
        {"drop=1%,opcode=ack", "position 9: a condition follows its fault"},
        {"drop:when=3", "position 6: unknown condition 'when'; expected nth, every, opcode, qp, device, peer,"},
        {"drop:nth=0", "position 10: expected a whole number"},
        {"drop:nth=5-4", "position 12: expected a whole number from 5"},
        {"drop:opcode=wirte", "position 13: unknown opcode 'wirte'; expected send, write"},
        {"delay=2", "position 8: expected a unit of time"},
        {"delay=1e999s", "position 7: the longest time"},
        {"jitter=1ms", "position 1: jitter needs a delay"},
        {"rate=100M", "position 9: expected a unit that says bits or bytes"},
        {"rate=100mb/s", "position 9: expected a unit that says bits or bytes"},
        {"seed=99999999999999999999", "position 6: expected a whole number"},
        {"drop=1%,off", "position 9: 'off' must stand alone"},
        {"fail", "position 5: expected a verb or a status"},
        {"fail:verb=reg_mrr", "position 11: unknown verb 'reg_mrr'"},
        {"fail:verb=ibv_", "position 11: unknown verb 'ibv_'"},
        {"verb=reg_mr", "position 1: a condition follows its fault"},
        {"fail:verb=reg_mr:errno=0", "position 24: expected a whole number from 1"},
        {"fail:verb=reg_mr:errno=NOMEM", "position 24: unknown errno 'NOMEM'"},
        {"fail:verb=reg_mr:peer=10.0.0.1", "position 18: peer= does not apply to ibv_reg_mr"},
        {"fail:verb=create_id:device=lo", "position 21: device= does not apply to rdma_create_id"},
        {"fail:verb=post_send:opcode=ack", "position 21: no work request has that opcode"},
        {"status=success", "position 8: unknown status 'success'"},
        {"status=rem", "position 8: unknown status 'rem'"},
        {"status=", "position 8: expected an error of"},
        {"status=24", "position 8: expected a whole number from 1 to 23"},
        {"status=fatal:errno=EIO", "position 14: errno= does not apply to a status"},
        {"status=fatal:verb=reg_mr", "position 14: only what post_send"},
        {"status=fatal:verb=post_recv:opcode=send", "position 29: opcode= does not apply to ibv_post_recv"},
        {"drop:opcode=recv", "position 6: opcode=recv applies only to a status"},
        {"drop:verb=reg_mr", "position 6: verb= does not apply to drop"},
        {"drop:device=", "position 13: expected the name of a device"},
        {"drop:peer=10.0.0", "position 11: expected an address"},
        {"drop:peer=10.0.0.256", "position 11: expected an address"},
        {"drop:peer=10.0.0.0/33", "position 20: expected a whole number from 0 to 32"},
        {"drop:peer=[fd00::1", "position 19: expected ']'"},
        {"rate=1Gbit:nth=2", "position 12: nth= does not apply to rate"},
        {"rate=1Gbit,rate=2Gbit", "position 12: rate is given twice"},
    };
    struct fault_spec spec;
    struct fault_error error;

    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        assert_false(fault_spec_parse(&spec, cases[i].text, &error));
        if (!strstr(error.text, cases[i].message))
            fail_msg("%s: %s", cases[i].text, error.text);
    }
}

/* A bit for each of 16 packets that is struck. SENDs and ACKs take turns, from QP 0x11, the second one, to 0x22. */
static unsigned strikes(const char *text)
{
    struct fault_spec spec = parse("%s", text);
    struct fault_counts counts = {0};
    unsigned struck = 0;

    for (unsigned i = 0; i < 16; i++) {
        struct packet packet = {.opcode = i % 2 ? OPCODE_ACKNOWLEDGE : OPCODE_SEND_ONLY, .dest_qp = 0x22};
        if (fault_match_packet(&spec, &counts, ~0U, &(struct fault_subject){0x11, 0x22, .qp_ordinal = 2}, &packet)
                .actions)
            struck |= 1U << i;
    }
    return struck;
}

static void conditions_aim_a_rule(void **state)
{
    assert_int_equal(strikes("drop:nth=3"), 0x0004);
    assert_int_equal(strikes("drop:nth=5-8"), 0x00f0);
    assert_int_equal(strikes("drop:nth=13-,dup:nth=1"), 0xf001);
    assert_int_equal(strikes("drop:every=4"), 0x8888);
    assert_int_equal(strikes("drop:nth=2:opcode=ack"), 0x0008);
    EACH_TEXT (text, "drop:opcode=send", "drop:opcode=Send-Only", "drop:opcode=RC_SEND_ONLY", "drop:opcode=4",
               "rnr=100%")
        assert_int_equal(strikes(*text), 0x5555);
    EACH_TEXT (text, "drop:qp=0x11", "drop:qp=0x22", "drop:qp=#2", "drop=100%")
        assert_int_equal(strikes(*text), 0xffff);
    EACH_TEXT (text, "drop:qp=0x12", "drop:qp=#1", "drop:opcode=nak", "drop:opcode=cm", "drop:opcode=rdma_write",
               "access=100%", "drop=0")
        assert_int_equal(strikes(*text), 0);
}

static void takes_names_as_people_write_them(void **state)
{
    EACH_TEXT (verb, "reg_mr", "ibv_reg_mr", "IBV_REG_MR", " reg-mr ", "ibv_reg_mr_iova2")
        assert_int_equal(parse("fail:verb=%s", *verb).rules[0].verb, VERB_REG_MR);
    for (enum verb verb = 0; verb < VERB_COUNT; verb++)
        assert_int_equal(parse("fail:verb=%s", verb_table[verb].name).rules[0].verb, verb);
    EACH_TEXT (error, "EOPNOTSUPP", "enotsup", "95")
        assert_int_equal(parse("fail:errno=%s:verb=any", *error).rules[0].error, EOPNOTSUPP);
    EACH_TEXT (status, "IBV_WC_RETRY_EXC_ERR", "wc_retry_exc_err", "retry-exc", "12")
        assert_int_equal(parse("status=%s", *status).rules[0].status, IBV_WC_RETRY_EXC_ERR);
    for (unsigned status = 1; status < WC_STATUS_COUNT; status++)
        assert_int_equal(parse("fail=1%%:status=%s", wc_status_name(status)).rules[0].status, status);
}

static bool fits(const char *target, const char *peer)
{
    struct fault_spec spec = parse("drop:%s", target), address = parse("drop:peer=%s", peer);
    struct fault_subject subject = {
        .device = "uroce1", .interface = "eth0.5", .peer = address.rules[0].target.peer.addresses};

    return fault_target_fits(&spec.rules[0].target, &subject);
}

static void devices_and_peers_aim_a_rule(void **state)
{
    EACH_TEXT (target, "device=uroce1", "dev = UROCE1", "device=eth0.5", "peer=10.0.5.9", "peer=::ffff:10.0.5.9",
               "peer=10.0.4.0/23:device=uroce1", "peer=0.0.0.0/0")
        assert_true(fits(*target, "10.0.5.9"));
    EACH_TEXT (target, "device=uroce10", "device=eth0", "peer=10.0.5.90", "peer=10.0.4.0/24", "peer=fd00::/8",
               "peer=10.0.5.9:device=uroce0", "peer=unresolved")
        assert_false(fits(*target, "10.0.5.9"));
    EACH_TEXT (target, "peer=fd00::e", "peer=[FD00::E]:nth=1", "peer=fd00::e:every=1", "peer=fd00::e:device=uroce1",
               "peer=fd00::/64")
        assert_true(fits(*target, "fd00::e"));
    struct fault_spec anyone = parse("drop:peer=%s", "::/0");
    assert_false(fault_target_fits(&anyone.rules[0].target, &(struct fault_subject){0}));
}

static void jitter_varies_only_its_own_device(void **state)
{
    struct fault_spec spec = parse("%s", "delay=2ms,jitter=1ms:device=a");
    struct fault_counts counts = {0};

    EACH_TEXT (device, "a", "b") {
        struct fault_subject subject = {.device = *device, .interface = "lo"};
        uint64_t delay = fault_match_packet(&spec, &counts, ~0U, &subject, &(struct packet){0}).delay;
        assert_int_equal(delay == MILLISECONDS(2), **device == 'b');
    }
}

static void access_error_counts_requests_and_survives_resends(void **state)
{
    static const uint32_t psns[] = {0xffffff, 0xffffff, 0, 1, 0, 1, 2};
    struct fault_spec spec = parse("%s", "access:nth=3");
    struct fault_counts counts = {0};

    for (size_t i = 0; i < ARRAY_SIZE(psns); i++) {
        struct packet packet = {.opcode = OPCODE_WRITE_ONLY, .psn = psns[i], .dma_length = 1};
        struct fault_match match = fault_match_packet(&spec, &counts, ~0U, &(struct fault_subject){0}, &packet);
        assert_int_equal(match_has(&match, FAULT_ACCESS), psns[i] == 1);
    }
}

static void faults_strike_their_share_independently(void **state)
{
    struct fault_spec spec = parse("%s", "dup=10%,corrupt=1%,delay=2ms,jitter=1ms,seed=1");
    struct fault_counts counts = {0};
    unsigned dups = 0, damaged = 0, both = 0, early = 0;

    for (unsigned i = 0; i < 100000; i++) {
        struct fault_match match =
            fault_match_packet(&spec, &counts, ~0U, &(struct fault_subject){0}, &(struct packet){0});
        dups += match_has(&match, FAULT_DUP);
        damaged += match_has(&match, FAULT_CORRUPT);
        both += match_has(&match, FAULT_DUP) && match_has(&match, FAULT_CORRUPT);
        early += match.delay < MICROSECONDS(1500);
        assert_in_range(match.delay, MILLISECONDS(1), MILLISECONDS(3));
    }
    assert_in_range(dups, 9600, 10400);
    assert_in_range(damaged, 880, 1120);
    assert_in_range(both, 60, 140);
    assert_in_range(early, 24000, 26000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(takes_quantities_as_people_write_them),
        cmocka_unit_test(refuses_mistakes_at_their_position),
        cmocka_unit_test(conditions_aim_a_rule),
        cmocka_unit_test(takes_names_as_people_write_them),
        cmocka_unit_test(devices_and_peers_aim_a_rule),
        cmocka_unit_test(jitter_varies_only_its_own_device),
        cmocka_unit_test(access_error_counts_requests_and_survives_resends),
        cmocka_unit_test(faults_strike_their_share_independently),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
