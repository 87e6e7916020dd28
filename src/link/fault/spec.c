#include "link/fault/spec.h"

#include <errno.h>
#include <locale.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "wire/packet.h"

#define FAULT_WORDS "drop, reorder, dup, corrupt, ecn, rnr, access, delay, jitter, rate, seed or off"
#define CONDITION_WORDS "nth, every, opcode or qp"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define DIGITS "0123456789"
#define BLANKS " \t\r\n"
#define MAX_DELAY MILLISECONDS(60000)

static const char *const action_names[FAULT_ACTIONS] = {"drop", "reorder", "dup",    "corrupt",
                                                        "ecn",  "rnr",     "access", "delay"};

struct parser {
    const char *text, *at;
    struct fault_spec *spec;
    struct fault_error *error;
    locale_t locale; /* the program's may have a decimal comma, or a dotless i */
    const char *jitter_at;
};

struct word {
    const char *start;
    size_t length;
};

const char *fault_action_name(enum fault_action action)
{
    return action_names[action];
}

__attribute__((format(printf, 3, 4))) static bool refuse(struct parser *parser, const char *at, const char *format, ...)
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

static const char *skip_blanks(struct parser *parser)
{
    return parser->at += strspn(parser->at, BLANKS);
}

static bool take(struct parser *parser, const char *any_of)
{
    const char *next = parser->at + strspn(parser->at, BLANKS);
    if (!*next || !strchr(any_of, *next))
        return false;
    parser->at = next + 1;
    return true;
}

static struct word take_word(struct parser *parser, const char *alphabet)
{
    struct word word = {skip_blanks(parser), 0};
    word.length = strspn(word.start, alphabet);
    parser->at += word.length;
    return word;
}

/* `choices` are separated by spaces. */
static bool is(const struct parser *parser, struct word word, const char *choices)
{
    for (size_t length; (length = strcspn(choices, " ")); choices += length + (choices[length] == ' '))
        if (length == word.length && strncasecmp_l(word.start, choices, length, parser->locale) == 0)
            return true;
    return false;
}

static bool refuse_word(struct parser *parser, struct word word, const char *kind, const char *accepted)
{
    if (word.length == 0)
        return refuse(parser, word.start, "expected %s", accepted);
    return refuse(parser, word.start, "unknown %s '%.*s'; expected %s", kind, (int)MIN(word.length, 40), word.start,
                  accepted);
}

static bool take_equals(struct parser *parser, struct word name)
{
    return take(parser, "=") ||
           refuse(parser, parser->at, "expected '=' and a value after '%.*s'", (int)name.length, name.start);
}

static bool take_real(struct parser *parser, double *value)
{
    const char *start = skip_blanks(parser);
    if (!strspn(start + (*start == '.'), DIGITS))
        return false;
    *value = strtod_l(start, (char **)&parser->at, parser->locale);
    return true;
}

/* A leading zero does not mean octal: tools print QP numbers with them. */
static bool take_integer(struct parser *parser, uint64_t *value, uint64_t least, uint64_t most)
{
    const char *start = skip_blanks(parser);
    bool is_number = strspn(start, DIGITS);

    errno = 0;
    if (is_number)
        *value = strtoull(start, (char **)&parser->at, (start[1] | 0x20) == 'x' ? 16 : 10);
    return (is_number && !errno && *value >= least && *value <= most && !strspn(parser->at, LETTERS ".")) ||
           refuse(parser, start, "expected a whole number from %llu to %llu", (unsigned long long)least,
                  (unsigned long long)most);
}

static bool take_chance(struct parser *parser, uint64_t *chance)
{
    const char *start = skip_blanks(parser);
    double value, whole = 0;

    if (!take_real(parser, &value) || (take(parser, "/") && !(take_real(parser, &whole) && whole > 0)))
        return refuse(parser, start, "expected a share, such as 0.5%% or 1/200");
    const char *end = parser->at;
    if (whole == 0 && (take(parser, "%") || is(parser, take_word(parser, LETTERS), "percent pct"))) {
        whole = 100;
    } else if (whole == 0 && value == 0 && !(*end == ',' && strspn(end + 1, DIGITS))) {
        parser->at = end;
        whole = 1;
    } else if (whole == 0) {
        return refuse(parser, start, "a bare number is ambiguous; write a share such as 0.5%% or 1/200");
    }
    if (!(value / whole <= 1))
        return refuse(parser, start, "a share cannot be more than 100%%");
    *chance = (uint64_t)(value / whole * (double)FAULT_ALWAYS);
    return true;
}

static bool take_time(struct parser *parser, uint64_t *time)
{
    static const char *const units[] = {"ns nsec nanosecond nanoseconds",
                                        "us µs μs usec usecs microsecond microseconds",
                                        "ms msec msecs millisecond milliseconds", "s sec secs second seconds"};
    const char *start = skip_blanks(parser);
    double value;

    if (!take_real(parser, &value))
        return refuse(parser, start, "expected a time, such as 2ms");
    const char *end = parser->at;
    struct word unit = take_word(parser, LETTERS "µμ");
    size_t scale = 0;
    for (; scale < ARRAY_SIZE(units) && !is(parser, unit, units[scale]); scale++)
        value *= 1000;
    if (scale == ARRAY_SIZE(units) && value != 0)
        return refuse(parser, unit.start, "expected a unit of time: ns, us, ms or s");
    if (scale == ARRAY_SIZE(units))
        parser->at = end;
    if (value > (double)MAX_DELAY)
        return refuse(parser, start, "the longest time is 60s");
    *time = (uint64_t)(value + 0.5);
    return true;
}

/* 1 for bits, 8 for bytes, or 0 if the unit does not say. The case of a lone B counts only where it was chosen. */
static unsigned bits_in_unit(const struct parser *parser, struct word unit, bool upper_case_prefix)
{
    if (is(parser, unit, "bit bits bit/s bits/s bit/sec bits/sec"))
        return 1;
    if (is(parser, unit, "byte bytes byte/s bytes/s byte/sec bytes/sec"))
        return 8;
    if (!is(parser, unit, "bps b/s b/sec"))
        return 0;
    if (unit.start[0] == 'B')
        return unit.start[unit.length - 1] >= 'a' ? 8 : 0;
    return upper_case_prefix || unit.start[1] == 'p';
}

static bool take_rate(struct parser *parser, uint64_t *bits_per_second)
{
    static const char prefixes[] = "kKmMgGtT";
    const char *start = skip_blanks(parser);
    double value;

    if (!take_real(parser, &value))
        return refuse(parser, start, "expected a rate, such as 100Mbit");
    struct word whole = take_word(parser, LETTERS "/"), unit = whole;
    const char *prefix = unit.length ? strchr(prefixes, *unit.start) : NULL;
    if (prefix) {
        bool binary = (unit.start[1] | 0x20) == 'i';
        for (const char *step = prefixes; step <= prefix; step += 2)
            value *= binary ? 1024 : 1000;
        unit = (struct word){unit.start + 1 + binary, unit.length - 1 - binary};
    }
    unsigned bits = bits_in_unit(parser, unit, prefix && *prefix < 'a');
    if (!bits)
        return refuse(parser, whole.start,
                      "expected a unit that says bits or bytes: kbit, Mbit, Gbit, kB/s, MB/s or GB/s");
    if (value * bits < 1e3 || value * bits > 1e13)
        return refuse(parser, start, "a rate must be from 1kbit to 10Tbit");
    *bits_per_second = (uint64_t)(value * bits);
    return true;
}

/* A request keeps its family when it travels as TID RDMA, which the program does not know of. */
static const char *families_of(uint8_t opcode)
{
    static const char *const of_operation[OPERATION_TID] = {
        [OPERATION_SEND] = "send",        [OPERATION_WRITE] = "write",
        [OPERATION_READ] = "read",        [OPERATION_COMPARE_SWAP] = "atomic",
        [OPERATION_FETCH_ADD] = "atomic", [OPERATION_READ_RESPONSE] = "read_response",
        [OPERATION_ACKNOWLEDGE] = "ack",
    };
    static const char *const of_tid[] = {"tid write",         "tid", "tid write", "tid write", "tid read",
                                         "tid read_response", "tid", "tid ack"};
    enum operation operation = opcode_table[opcode].operation;

    if (operation == OPERATION_TID)
        return of_tid[opcode - OPCODE_TID_WRITE_REQUEST];
    return of_operation[operation] ?: "";
}

/* A whole name, or one without its service, or a family. */
static bool opcode_is_called(const struct parser *parser, uint8_t opcode, struct word name)
{
    const char *whole = opcode_table[opcode].name, *service_end = whole ? strchr(whole, '_') : NULL;

    return whole && (is(parser, name, whole) || is(parser, name, families_of(opcode)) ||
                     (service_end && is(parser, name, service_end + 1)));
}

static bool take_opcode(struct parser *parser, struct fault_rule *rule)
{
    uint64_t number;
    char spelling[48];

    rule->fit = FIT_OPCODES;
    if (strspn(skip_blanks(parser), DIGITS)) {
        if (!take_integer(parser, &number, 0, 255))
            return false;
        rule->opcodes[number / 64] = 1ULL << number % 64;
        return true;
    }
    struct word word = take_word(parser, LETTERS "_-"), name = {spelling, 0};
    for (const char *at = word.start; at < parser->at && name.length < sizeof spelling; at++) {
        spelling[name.length++] = *at == '-' ? '_' : *at;
        /* The specification and Wireshark say RDMA WRITE and RDMA READ. */
        if (name.length >= 5 && is(parser, (struct word){spelling + name.length - 5, 5}, "rdma_"))
            name.length -= 5;
    }
    if (is(parser, name, "cm nak")) {
        rule->fit = is(parser, name, "cm") ? FIT_CM : FIT_NAKS;
        return true;
    }
    bool found = false;
    for (unsigned opcode = 0; opcode < ARRAY_SIZE(opcode_table); opcode++) {
        if (opcode_is_called(parser, (uint8_t)opcode, name)) {
            rule->opcodes[opcode / 64] |= 1ULL << opcode % 64;
            found = true;
        }
    }
    return found || refuse_word(parser, word, "opcode",
                                "send, write, read, read_response, atomic, ack, nak, cnp, cm, tid, a name such as "
                                "RC_SEND_LAST, or a number");
}

static bool take_qp(struct parser *parser, struct fault_rule *rule)
{
    bool is_ordinal = take(parser, "#");
    uint64_t number;

    if (!take_integer(parser, &number, 1, QPN_MASK))
        return false;
    *(is_ordinal ? &rule->qp_ordinal : &rule->qp_number) = (uint32_t)number;
    return true;
}

static bool take_range(struct parser *parser, struct fault_rule *rule)
{
    if (!take_integer(parser, &rule->first, 1, UINT64_MAX))
        return false;
    rule->last = rule->first;
    if (!take(parser, "-"))
        return true;
    rule->last = UINT64_MAX;
    return !strspn(parser->at + strspn(parser->at, BLANKS), DIGITS) ||
           take_integer(parser, &rule->last, rule->first, UINT64_MAX);
}

static bool take_condition(struct parser *parser, struct fault_rule *rule)
{
    struct word name = take_word(parser, LETTERS);

    if (is(parser, name, "nth")) {
        if (!rule->first)
            return take_equals(parser, name) && take_range(parser, rule);
    } else if (is(parser, name, "every")) {
        if (!rule->every)
            return take_equals(parser, name) && take_integer(parser, &rule->every, 1, UINT64_MAX);
    } else if (is(parser, name, "opcode op")) {
        if (rule->fit == FIT_ANY)
            return take_equals(parser, name) && take_opcode(parser, rule);
    } else if (is(parser, name, "qp qpn")) {
        if (!rule->qp_number && !rule->qp_ordinal)
            return take_equals(parser, name) && take_qp(parser, rule);
    } else {
        return refuse_word(parser, name, "condition", CONDITION_WORDS);
    }
    return refuse(parser, name.start, "this rule has that condition already; write a second rule");
}

static bool has_conditions(const struct fault_rule *rule)
{
    return rule->first || rule->every || rule->fit != FIT_ANY || rule->qp_number || rule->qp_ordinal;
}

static bool take_rule(struct parser *parser, struct word name, enum fault_action action)
{
    struct fault_spec *spec = parser->spec;
    struct fault_rule rule = {.action = action, .chance = FAULT_ALWAYS};

    bool has_value = take(parser, "=");
    if (has_value && !(action == FAULT_DELAY ? take_time(parser, &rule.delay) : take_chance(parser, &rule.chance)))
        return false;
    if (!has_value && action == FAULT_DELAY)
        return take_equals(parser, name);
    while (take(parser, ":@"))
        if (!take_condition(parser, &rule))
            return false;
    if (!has_value && !has_conditions(&rule))
        return refuse(parser, parser->at, "expected a share or a condition, as in %s=1%% or %s:nth=5",
                      action_names[action], action_names[action]);
    for (unsigned i = 0; i < spec->rule_count; i++)
        if (spec->rules[i].action == action && !has_conditions(&spec->rules[i]) && !has_conditions(&rule))
            return refuse(parser, name.start, "%s is given twice", action_names[action]);
    if (spec->rule_count == MAX_FAULT_RULES)
        return refuse(parser, name.start, "there may be at most %d rules", MAX_FAULT_RULES);
    spec->rules[spec->rule_count++] = rule;
    return true;
}

static bool take_setting(struct parser *parser, struct word name, bool repeated)
{
    return repeated ? refuse(parser, name.start, "%.*s is given twice", (int)name.length, name.start)
                    : take_equals(parser, name);
}

static bool take_item(struct parser *parser)
{
    struct fault_spec *spec = parser->spec;
    struct word name = take_word(parser, LETTERS);

    for (enum fault_action action = 0; action < FAULT_ACTIONS; action++)
        if (is(parser, name, action_names[action]))
            return take_rule(parser, name, action);
    if (is(parser, name, "loss duplicate"))
        return take_rule(parser, name, is(parser, name, "loss") ? FAULT_DROP : FAULT_DUP);
    if (is(parser, name, "rate"))
        return take_setting(parser, name, spec->bits_per_second) && take_rate(parser, &spec->bits_per_second);
    if (is(parser, name, "seed"))
        return take_setting(parser, name, spec->has_seed) &&
               (spec->has_seed = take_integer(parser, &spec->seed, 0, UINT64_MAX));
    if (is(parser, name, "jitter")) {
        bool repeated = parser->jitter_at;
        parser->jitter_at = name.start;
        return take_setting(parser, name, repeated) && take_time(parser, &spec->jitter);
    }
    if (is(parser, name, "nth every opcode qp"))
        return refuse(parser, name.start, "a condition follows its fault after a colon, as in drop=1%%:opcode=ack");
    if (is(parser, name, "off none"))
        return (name.start == parser->text + strspn(parser->text, BLANKS) && !*skip_blanks(parser)) ||
               refuse(parser, name.start, "'off' must stand alone");
    return refuse_word(parser, name, "fault", FAULT_WORDS);
}

static bool take_items(struct parser *parser)
{
    if (strnlen(parser->text, MAX_FAULT_TEXT) == MAX_FAULT_TEXT)
        return refuse(parser, parser->text + MAX_FAULT_TEXT - 1, "a spec must be shorter than %d bytes",
                      MAX_FAULT_TEXT);
    while (*(parser->at += strspn(parser->at, ",;" BLANKS))) {
        if (!take_item(parser))
            return false;
        if (*parser->at && !strchr(",;" BLANKS, *parser->at))
            return refuse(parser, parser->at, "expected a comma before the next fault");
    }
    for (unsigned i = 0; i < parser->spec->rule_count; i++)
        if (parser->spec->rules[i].action == FAULT_DELAY)
            return true;
    return !parser->spec->jitter ||
           refuse(parser, parser->jitter_at, "jitter needs a delay to vary, as in delay=2ms,jitter=1ms");
}

bool fault_spec_parse(struct fault_spec *spec, const char *text, struct fault_error *error)
{
    struct parser parser = {text, text, spec, error, newlocale(LC_ALL_MASK, "C", NULL), NULL};

    *spec = (struct fault_spec){0};
    if (!parser.locale)
        return refuse(&parser, text, "out of memory");
    bool valid = take_items(&parser);
    freelocale(parser.locale);
    return valid;
}
