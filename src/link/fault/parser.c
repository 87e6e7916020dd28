#include "link/fault/parser.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

bool parser_open(struct parser *parser, const char *text, struct fault_error *error)
{
    *parser = (struct parser){text, text, error, newlocale(LC_ALL_MASK, "C", NULL)};
    return parser->locale || parser_refuse(parser, text, "out of memory");
}

void parser_close(struct parser *parser)
{
    freelocale(parser->locale);
}

bool parser_refuse(struct parser *parser, const char *at, const char *format, ...)
{
    struct fault_error *error = parser->error;
    va_list arguments;

    error->offset = (size_t)(at - parser->text);
    size_t used = (size_t)snprintf(error->text, sizeof error->text, "at position %zu: ", error->offset + 1);
    va_start(arguments, format);
    vsnprintf(error->text + used, sizeof error->text - used, format, arguments);
    va_end(arguments);
    return false;
}

const char *parser_skip_blanks(struct parser *parser)
{
    return parser->at += strspn(parser->at, BLANKS);
}

bool parser_take(struct parser *parser, const char *any_of)
{
    const char *next = parser->at + strspn(parser->at, BLANKS);
    if (!*next || !strchr(any_of, *next))
        return false;
    parser->at = next + 1;
    return true;
}

struct word parser_take_word(struct parser *parser, const char *alphabet)
{
    struct word word = {parser_skip_blanks(parser), 0};
    word.length = strspn(word.start, alphabet);
    parser->at += word.length;
    return word;
}

bool word_is(const struct parser *parser, struct word word, const char *choices)
{
    for (size_t length; (length = strcspn(choices, " ")); choices += length + (choices[length] == ' '))
        if (length == word.length && strncasecmp_l(word.start, choices, length, parser->locale) == 0)
            return true;
    return false;
}

bool parser_refuse_word(struct parser *parser, struct word word, const char *kind, const char *accepted)
{
    if (word.length == 0)
        return parser_refuse(parser, word.start, "expected %s", accepted);
    return parser_refuse(parser, word.start, "unknown %s '%.*s'; expected %s", kind, (int)MIN(word.length, 40),
                         word.start, accepted);
}

bool parser_take_equals(struct parser *parser, struct word name)
{
    return parser_take(parser, "=") ||
           parser_refuse(parser, parser->at, "expected '=' and a value after '%.*s'", (int)name.length, name.start);
}

static bool take_real(struct parser *parser, double *value)
{
    const char *start = parser_skip_blanks(parser);
    if (!strspn(start + (*start == '.'), DIGITS))
        return false;
    *value = strtod_l(start, (char **)&parser->at, parser->locale);
    return true;
}

/* A leading zero does not mean octal: tools print QP numbers with them. */
bool parser_take_integer(struct parser *parser, uint64_t *value, uint64_t least, uint64_t most)
{
    const char *start = parser_skip_blanks(parser);
    bool is_number = strspn(start, DIGITS);

    errno = 0;
    if (is_number)
        *value = strtoull(start, (char **)&parser->at, (start[1] | 0x20) == 'x' ? 16 : 10);
    return (is_number && !errno && *value >= least && *value <= most && !strspn(parser->at, LETTERS ".")) ||
           parser_refuse(parser, start, "expected a whole number from %llu to %llu", (unsigned long long)least,
                         (unsigned long long)most);
}

bool parser_take_chance(struct parser *parser, uint64_t *chance)
{
    const char *start = parser_skip_blanks(parser);
    double value, whole = 0;

    if (!take_real(parser, &value) || (parser_take(parser, "/") && !(take_real(parser, &whole) && whole > 0)))
        return parser_refuse(parser, start, "expected a share, such as 0.5%% or 1/200");
    const char *end = parser->at;
    if (whole == 0 && (parser_take(parser, "%") || word_is(parser, parser_take_word(parser, LETTERS), "percent pct"))) {
        whole = 100;
    } else if (whole == 0 && value == 0 && !(*end == ',' && strspn(end + 1, DIGITS))) {
        parser->at = end;
        whole = 1;
    } else if (whole == 0) {
        return parser_refuse(parser, start, "a bare number is ambiguous; write a share such as 0.5%% or 1/200");
    }
    if (!(value / whole <= 1))
        return parser_refuse(parser, start, "a share cannot be more than 100%%");
    *chance = (uint64_t)(value / whole * (double)FAULT_ALWAYS);
    return true;
}

bool parser_take_time(struct parser *parser, uint64_t *time, unsigned most_seconds)
{
    static const char *const units[] = {"ns nsec nanosecond nanoseconds",
                                        "us µs μs usec usecs microsecond microseconds",
                                        "ms msec msecs millisecond milliseconds", "s sec secs second seconds"};
    const char *start = parser_skip_blanks(parser);
    double value;

    if (!take_real(parser, &value))
        return parser_refuse(parser, start, "expected a time, such as 2ms");
    const char *end = parser->at;
    struct word unit = parser_take_word(parser, LETTERS "µμ");
    size_t scale = 0;
    for (; scale < ARRAY_SIZE(units) && !word_is(parser, unit, units[scale]); scale++)
        value *= 1000;
    if (scale == ARRAY_SIZE(units) && value != 0)
        return parser_refuse(parser, unit.start, "expected a unit of time: ns, us, ms or s");
    if (scale == ARRAY_SIZE(units))
        parser->at = end;
    if (value > (double)MILLISECONDS(1000) * most_seconds)
        return parser_refuse(parser, start, "the longest time is %us", most_seconds);
    *time = (uint64_t)(value + 0.5);
    return true;
}

/* 1 for bits, 8 for bytes, or 0 if the unit does not say. The case of a lone B counts only where it was chosen. */
static unsigned bits_in_unit(const struct parser *parser, struct word unit, bool upper_case_prefix)
{
    if (word_is(parser, unit, "bit bits bit/s bits/s bit/sec bits/sec"))
        return 1;
    if (word_is(parser, unit, "byte bytes byte/s bytes/s byte/sec bytes/sec"))
        return 8;
    if (!word_is(parser, unit, "bps b/s b/sec"))
        return 0;
    if (unit.start[0] == 'B')
        return unit.start[unit.length - 1] >= 'a' ? 8 : 0;
    return upper_case_prefix || unit.start[1] == 'p';
}

bool parser_take_rate(struct parser *parser, uint64_t *bits_per_second)
{
    static const char prefixes[] = "kKmMgGtT";
    const char *start = parser_skip_blanks(parser);
    double value;

    if (!take_real(parser, &value))
        return parser_refuse(parser, start, "expected a rate, such as 100Mbit");
    struct word whole = parser_take_word(parser, LETTERS "/"), unit = whole;
    const char *prefix = unit.length ? strchr(prefixes, *unit.start) : NULL;
    if (prefix) {
        bool binary = (unit.start[1] | 0x20) == 'i';
        for (const char *step = prefixes; step <= prefix; step += 2)
            value *= binary ? 1024 : 1000;
        unit = (struct word){unit.start + 1 + binary, unit.length - 1 - binary};
    }
    unsigned bits = bits_in_unit(parser, unit, prefix && *prefix < 'a');
    if (!bits)
        return parser_refuse(parser, whole.start,
                             "expected a unit that says bits or bytes: kbit, Mbit, Gbit, kB/s, MB/s or GB/s");
    if (value * bits < 1e3 || value * bits > 1e13)
        return parser_refuse(parser, start, "a rate must be from 1kbit to 10Tbit");
    *bits_per_second = (uint64_t)(value * bits);
    return true;
}
