#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "base/util.h"
#include "os/log.h"

static struct settings parsed;

static bool read_with(const char *variable, const char *value)
{
    for (const struct setting *setting = setting_table; setting->variable; setting++)
        unsetenv(setting->variable);
    setenv(variable, value, true);
    return settings_read(&parsed);
}

static void blank_values_leave_the_defaults(void **state)
{
    for (const struct setting *setting = setting_table; setting->variable; setting++) {
        assert_true(read_with(setting->variable, " \t\r\n"));
        assert_int_equal(parsed.netdev_count, 1);
        assert_string_equal(parsed.netdevs[0], "lo");
        assert_int_equal(parsed.port, 4791);
        assert_int_equal(parsed.log, LOG_WARN);
        assert_true(parsed.extensions && parsed.quirks);
        assert_true(!parsed.wire && !parsed.check && !parsed.fault && !parsed.pcap);
    }
}

static void switches_take_the_usual_spellings(void **state)
{
    static const char *const pairs[][2] = {{"0", "1"}, {"off", "ON"}, {"False", " true "}, {"no\r", "Yes"}};
    for (size_t i = 0; i < ARRAY_SIZE(pairs); i++) {
        assert_true(read_with("UROCE_EXTENSIONS", pairs[i][0]) && !parsed.extensions);
        assert_true(read_with("UROCE_QUIRKS", pairs[i][0]) && !parsed.quirks);
        assert_true(read_with("UROCE_WIRE", pairs[i][1]) && parsed.wire);
        assert_true(read_with("UROCE_CHECK", pairs[i][1]) && parsed.check == CHECK_ON);
    }
}

static void keywords_ignore_case(void **state)
{
    assert_true(read_with("UROCE_CHECK", "Strict") && parsed.check == CHECK_STRICT);
    assert_true(read_with("UROCE_LINK", "OPA") && parsed.link == LINK_OPA);
    assert_true(read_with("UROCE_LOG", "Trace") && parsed.log == LOG_TRACE);
    assert_true(read_with("UROCE_LOG", "0") && parsed.log == LOG_OFF);
}

static void interfaces_keep_their_order(void **state)
{
    assert_true(read_with("UROCE_NETDEV", " eth1, Lo ,fifteen-letters,"));
    assert_int_equal(parsed.netdev_count, 3);
    assert_string_equal(parsed.netdevs[0], "eth1");
    assert_string_equal(parsed.netdevs[1], "Lo");
    assert_string_equal(parsed.netdevs[2], "fifteen-letters");
    assert_true(read_with("UROCE_NETDEV", "a,b,c,d,e,f,g,h"));
}

static void a_refusal_names_the_variable_and_value(void **state)
{
    static const char *const refused[][2] = {
        {"UROCE_PORT", "0"},   {"UROCE_PORT", "65536"},   {"UROCE_PORT", "-18446744073709551615"},
        {"UROCE_PORT", "47x"}, {"UROCE_WIRE", "maybe"},   {"UROCE_LINK", "iwarp"},
        {"UROCE_LOG", "loud"}, {"UROCE_NETDEV", "lo,lo"}, {"UROCE_NETDEV", "a,b,c,d,e,f,g,h,i"},
        {"UROCE_NETDEV", ","}, {"UROCE_RCVBUF", "4M"},    {"UROCE_NETDEV", "sixteen--letters"},
    };
    for (size_t i = 0; i < ARRAY_SIZE(refused); i++) {
        assert_false(read_with(refused[i][0], refused[i][1]));
        assert_non_null(strstr(parsed.error, refused[i][0]));
        assert_non_null(strstr(parsed.error, refused[i][1]));
    }
    assert_true(read_with("UROCE_PORT", "65535") && parsed.port == 65535);
}

static void a_repeating_message_is_cut_off_after_a_burst(void **state)
{
    struct log_limit limit = {0};
    int allowed = 0;
    for (int i = 0; i < 1000; i++)
        allowed += log_limit_allows(&limit);
    assert_in_range(allowed, 2, 20);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(blank_values_leave_the_defaults),
        cmocka_unit_test(switches_take_the_usual_spellings),
        cmocka_unit_test(keywords_ignore_case),
        cmocka_unit_test(interfaces_keep_their_order),
        cmocka_unit_test(a_refusal_names_the_variable_and_value),
        cmocka_unit_test(a_repeating_message_is_cut_off_after_a_burst),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
