#include "link/fault/condition.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>

#include "wire/packet.h"

#define CONDITION_WORDS "nth, every, opcode, qp, device, peer, verb, errno or status"
#define NAME_CHARACTERS LETTERS DIGITS "_-."

/* Linux's largest. */
enum { MAX_ERRNO = 4095 };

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

    /* Faults strike only the transport's packets. */
    if (opcode_table[opcode].operation == OPERATION_UNKNOWN)
        return false;
    return word_is(parser, name, whole) || word_is(parser, name, families_of(opcode)) ||
           (service_end && word_is(parser, name, service_end + 1));
}

static bool take_opcode(struct parser *parser, struct fault_rule *rule)
{
    uint64_t number;
    char spelling[48];

    rule->fit = FIT_OPCODES;
    if (strspn(parser_skip_blanks(parser), DIGITS)) {
        if (!parser_take_integer(parser, &number, 0, 255))
            return false;
        rule->opcodes[number / 64] = 1ULL << number % 64;
        return true;
    }
    struct word word = parser_take_word(parser, LETTERS "_-"), name = {spelling, 0};
    for (const char *at = word.start; at < parser->at && name.length < sizeof spelling; at++) {
        spelling[name.length++] = *at == '-' ? '_' : *at;
        /* The specification and Wireshark say RDMA WRITE and RDMA READ. */
        if (name.length >= 5 && word_is(parser, (struct word){spelling + name.length - 5, 5}, "rdma_"))
            name.length -= 5;
    }
    if (word_is(parser, name, "cm nak")) {
        rule->fit = word_is(parser, name, "cm") ? FIT_CM : FIT_NAKS;
        return true;
    }
    if (word_is(parser, name, "recv receive")) {
        rule->fit = FIT_RECEIVES;
        return true;
    }
    bool found = false;
    for (unsigned opcode = 0; opcode < ARRAY_SIZE(opcode_table); opcode++) {
        if (opcode_is_called(parser, (uint8_t)opcode, name)) {
            rule->opcodes[opcode / 64] |= 1ULL << opcode % 64;
            found = true;
        }
    }
    return found ||
           parser_refuse_word(parser, word, "opcode",
                              "send, write, read, read_response, atomic, ack, nak, cnp, cm, tid, recv, a name such as "
                              "RC_SEND_LAST, or a number");
}

static bool take_qp(struct parser *parser, struct fault_rule *rule)
{
    bool is_ordinal = parser_take(parser, "#");
    uint64_t number;

    if (!parser_take_integer(parser, &number, 1, QPN_MASK))
        return false;
    *(is_ordinal ? &rule->target.qp_ordinal : &rule->target.qp_number) = (uint32_t)number;
    return true;
}

static bool take_range(struct parser *parser, struct fault_rule *rule)
{
    if (!parser_take_integer(parser, &rule->first, 1, UINT64_MAX))
        return false;
    rule->last = rule->first;
    if (!parser_take(parser, "-"))
        return true;
    rule->last = UINT64_MAX;
    return !strspn(parser->at + strspn(parser->at, BLANKS), DIGITS) ||
           parser_take_integer(parser, &rule->last, rule->first, UINT64_MAX);
}

static bool take_every(struct parser *parser, struct fault_rule *rule)
{
    return parser_take_integer(parser, &rule->every, 1, UINT64_MAX);
}

static bool take_name(struct parser *parser, char *out, size_t size, const char *expected)
{
    struct word name = parser_take_word(parser, NAME_CHARACTERS);

    if (name.length == 0 || name.length >= size)
        return parser_refuse(parser, name.start, "expected %s", expected);
    snprintf(out, size, "%.*s", (int)name.length, name.start);
    return true;
}

static bool take_device(struct parser *parser, struct fault_rule *rule)
{
    return take_name(parser, rule->target.device, sizeof rule->target.device,
                     "the name of a device or its interface, such as uroce1");
}

static bool parse_address(struct gid *gid, const char *start, size_t length)
{
    char text[INET6_ADDRSTRLEN];
    struct in_addr ipv4;

    snprintf(text, sizeof text, "%.*s", (int)length, start);
    if (inet_pton(AF_INET, text, &ipv4) != 1)
        return inet_pton(AF_INET6, text, gid->raw) == 1;
    *gid = gid_from_ipv4(&ipv4);
    return true;
}

/* An IPv6 address has colons of its own. It is the longest that cuts no word short, since no condition is in hex. */
static bool take_address(struct parser *parser, struct gid *gid)
{
    const char *start = parser->at;

    for (size_t length = MIN(strspn(start, DIGITS "abcdefABCDEF.:"), INET6_ADDRSTRLEN - 1); length; length--) {
        const char *end = start + length;
        bool is_inside = strspn(end, NAME_CHARACTERS) || (*end == ':' && !strspn(end + 1, LETTERS));
        if (!is_inside && parse_address(gid, start, length)) {
            parser->at = end;
            return true;
        }
    }
    return false;
}

static bool take_prefix_length(struct parser *parser, struct fault_peer *peer, bool is_ipv4)
{
    uint64_t bits = is_ipv4 ? 32 : 128;

    if (parser_take(parser, "/") && !parser_take_integer(parser, &bits, 0, bits))
        return false;
    peer->prefix_length = (uint8_t)(is_ipv4 ? 96 + bits : bits);
    return true;
}

static bool take_peer(struct parser *parser, struct fault_rule *rule)
{
    static const char expected[] = "an address such as 10.0.0.2, 10.0.0.0/24 or fd00::2, or a host's name";
    struct fault_peer *peer = &rule->target.peer;
    bool bracketed = parser_take(parser, "[");
    const char *start = parser_skip_blanks(parser);

    if (take_address(parser, &peer->addresses[0])) {
        bool is_ipv4 = !memchr(start, ':', (size_t)(parser->at - start));
        peer->count = 1;
        if (bracketed && !parser_take(parser, "]"))
            return parser_refuse(parser, parser->at, "expected ']'");
        return take_prefix_length(parser, peer, is_ipv4);
    }
    /* What has no letter is a mistyped address, which a resolver might take for some other one. */
    if (bracketed || strspn(start, DIGITS ".") == strspn(start, NAME_CHARACTERS))
        return parser_refuse(parser, start, "expected %s", expected);
    peer->prefix_length = 128;
    return take_name(parser, peer->host, sizeof peer->host, expected);
}

enum { SPELLING_SIZE = 48 };

/* A C name as people write it: with dashes for underscores, and with or without its prefix. */
static struct word spell(const struct parser *parser, char out[SPELLING_SIZE], struct word word, const char *prefixes)
{
    struct word name = {out, MIN(word.length, SPELLING_SIZE)};

    for (size_t i = 0; i < name.length; i++)
        out[i] = word.start[i] == '-' ? '_' : word.start[i];
    for (size_t length = name.length; length; length--)
        if (word_is(parser, (struct word){out, length}, prefixes))
            return (struct word){out + length, name.length - length};
    return name;
}

static bool take_verb(struct parser *parser, struct fault_rule *rule)
{
    char spelling[SPELLING_SIZE];
    struct word word = parser_take_word(parser, NAME_CHARACTERS), name = spell(parser, spelling, word, "ibv_ rdma_");

    for (rule->verb = 0; rule->verb < VERB_COUNT; rule->verb++) {
        const struct verb_info *verb = &verb_table[rule->verb];
        if (word_is(parser, name, strchr(verb->name, '_') + 1) || word_is(parser, name, verb->variants ?: ""))
            return true;
    }
    rule->verb = VERB_ANY;
    return word_is(parser, name, "any all") ||
           parser_refuse_word(parser, word, "verb",
                              "a call such as reg_mr, create_qp, post_send or rdma_connect, or any; 'uroce fault "
                              "verbs' lists them");
}

static bool take_errno(struct parser *parser, struct fault_rule *rule)
{
    uint64_t number = 0;

    if (strspn(parser_skip_blanks(parser), DIGITS)) {
        bool valid = parser_take_integer(parser, &number, 1, MAX_ERRNO);
        rule->error = (int)number;
        return valid;
    }
    struct word name = parser_take_word(parser, LETTERS DIGITS);
    for (rule->error = 1; rule->error <= MAX_ERRNO; rule->error++)
        if (word_is(parser, name, strerrorname_np(rule->error) ?: ""))
            return true;
    /* These share their numbers with other names. */
    rule->error = word_is(parser, name, "ENOTSUP") ? ENOTSUP : EWOULDBLOCK;
    return word_is(parser, name, "ENOTSUP EWOULDBLOCK") ||
           parser_refuse_word(parser, name, "errno", "a name such as ENOMEM, or a number");
}

/* The last _ERR may be left out. */
static bool status_is_called(const struct parser *parser, unsigned status, struct word name)
{
    const char *whole = wc_status_name(status) + strlen("IBV_WC_");
    bool has_stem = name.length <= strlen(whole) && strncasecmp_l(whole, name.start, name.length, parser->locale) == 0;

    return has_stem && (!whole[name.length] || strcmp(whole + name.length, "_ERR") == 0);
}

static bool take_status(struct parser *parser, struct fault_rule *rule)
{
    char spelling[SPELLING_SIZE];
    uint64_t number = 0;

    if (strspn(parser_skip_blanks(parser), DIGITS)) {
        bool valid = parser_take_integer(parser, &number, 1, WC_STATUS_COUNT - 1);
        rule->status = (uint8_t)number;
        return valid;
    }
    struct word word = parser_take_word(parser, NAME_CHARACTERS), name = spell(parser, spelling, word, "ibv_wc_ wc_");
    for (rule->status = 1; rule->status < WC_STATUS_COUNT; rule->status++)
        if (status_is_called(parser, rule->status, name))
            return true;
    return parser_refuse_word(parser, word, "status",
                              "an error of enum ibv_wc_status, such as retry_exc_err, rem_access_err or loc_prot_err");
}

static const struct {
    const char *name, *synonym;
    bool (*take_value)(struct parser *parser, struct fault_rule *rule);
} conditions[CONDITIONS] = {
    [CONDITION_NTH] = {"nth", "", take_range},           [CONDITION_EVERY] = {"every", "", take_every},
    [CONDITION_OPCODE] = {"opcode", "op", take_opcode},  [CONDITION_QP] = {"qp", "qpn", take_qp},
    [CONDITION_DEVICE] = {"device", "dev", take_device}, [CONDITION_PEER] = {"peer", "", take_peer},
    [CONDITION_VERB] = {"verb", "", take_verb},          [CONDITION_ERRNO] = {"errno", "", take_errno},
    [CONDITION_STATUS] = {"status", "", take_status},
};

enum condition condition_called(const struct parser *parser, struct word name)
{
    for (enum condition condition = 0; condition < CONDITIONS; condition++)
        if (word_is(parser, name, conditions[condition].name) || word_is(parser, name, conditions[condition].synonym))
            return condition;
    return CONDITIONS;
}

const char *condition_name(enum condition condition)
{
    return conditions[condition].name;
}

bool condition_take(struct parser *parser, struct word name, struct fault_rule *rule, struct condition_places *places)
{
    enum condition condition = condition_called(parser, name);

    if (condition == CONDITIONS)
        return parser_refuse_word(parser, name, "condition", CONDITION_WORDS);
    if (places->of[condition])
        return parser_refuse(parser, name.start, "this rule has that condition already; write a second rule");
    places->of[condition] = name.start;
    return parser_take_equals(parser, name) && conditions[condition].take_value(parser, rule);
}
