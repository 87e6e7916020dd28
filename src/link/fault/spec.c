#include "link/fault/spec.h"

#include <stdio.h>

#include "link/fault/condition.h"
#include "wire/packet.h"

#define FAULT_WORDS "drop, reorder, dup, corrupt, ecn, rnr, access, delay, jitter, rate, fail, status, seed or off"
#define BIT(condition) (1U << CONDITION_##condition)
#define TARGET_CONDITIONS (BIT(QP) | BIT(DEVICE) | BIT(PEER))
#define COUNT_CONDITIONS (BIT(NTH) | BIT(EVERY))

enum { MAX_DELAY_SECONDS = 60 };

static const char *const action_names[] = {"drop",   "reorder", "dup",  "corrupt", "ecn",   "rnr",
                                           "access", "delay",   "fail", "status",  "status"};

const char *fault_action_name(enum fault_action action)
{
    return action_names[action];
}

static bool take_conditions(struct parser *parser, struct fault_rule *rule, struct condition_places *places)
{
    while (parser_take(parser, ":@"))
        if (!condition_take(parser, parser_take_word(parser, LETTERS), rule, places))
            return false;
    return true;
}

/* A condition that can never hold would let a test pass with no fault in it. */
static bool allow_only(struct parser *parser, const struct condition_places *places, unsigned allowed, const char *what)
{
    for (enum condition condition = 0; condition < CONDITIONS; condition++)
        if (places->of[condition] && !(allowed >> condition & 1))
            return parser_refuse(parser, places->of[condition], "%s= does not apply to %s", condition_name(condition),
                                 what);
    return true;
}

static bool target_is_any(const struct fault_target *target)
{
    return !target->qp_number && !target->qp_ordinal && !target->device[0] && !fault_peer_is_set(&target->peer);
}

static bool has_conditions(const struct fault_rule *rule)
{
    return rule->first || rule->every || rule->fit != FIT_ANY || !target_is_any(&rule->target);
}

static bool add_rule(struct parser *parser, struct fault_spec *spec, struct word name, const struct fault_rule *rule)
{
    if (spec->rule_count == MAX_FAULT_RULES)
        return parser_refuse(parser, name.start, "there may be at most %d rules", MAX_FAULT_RULES);
    spec->rules[spec->rule_count++] = *rule;
    return true;
}

static bool take_packet_rule(struct parser *parser, struct fault_spec *spec, struct word name, enum fault_action action)
{
    struct fault_rule rule = {.action = action, .chance = FAULT_ALWAYS};
    struct condition_places places = {0};

    bool has_value = parser_take(parser, "=");
    if (action == FAULT_DELAY && !has_value)
        return parser_take_equals(parser, name);
    if (action == FAULT_DELAY && !parser_take_time(parser, &rule.delay, MAX_DELAY_SECONDS))
        return false;
    if (action != FAULT_DELAY && has_value && !parser_take_chance(parser, &rule.chance))
        return false;
    if (!take_conditions(parser, &rule, &places) ||
        !allow_only(parser, &places, TARGET_CONDITIONS | COUNT_CONDITIONS | BIT(OPCODE), action_names[action]))
        return false;
    if (rule.fit == FIT_RECEIVES)
        return parser_refuse(parser, places.of[CONDITION_OPCODE], "opcode=recv applies only to a status");
    if (!has_value && !has_conditions(&rule))
        return parser_refuse(parser, parser->at, "expected a share or a condition, as in %s=1%% or %s:nth=5",
                             action_names[action], action_names[action]);
    for (unsigned i = 0; i < spec->rule_count; i++)
        if (spec->rules[i].action == action && !has_conditions(&spec->rules[i]) && !has_conditions(&rule))
            return parser_refuse(parser, name.start, "%s is given twice", action_names[action]);
    return add_rule(parser, spec, name, &rule);
}

/* A work request is matched as the packet that it would be if it were only one. */
static bool opcode_fits_a_request(const struct fault_rule *rule)
{
    for (unsigned opcode = 0; opcode < ARRAY_SIZE(opcode_table); opcode++) {
        unsigned traits = opcode_table[opcode].traits & (STARTS_MESSAGE | ENDS_MESSAGE | IS_RESPONSE | HAS_KDETH);
        bool is_cnp = opcode_table[opcode].operation == OPERATION_CNP;
        if (fault_rule_has_opcode(rule, (uint8_t)opcode) && traits == (STARTS_MESSAGE | ENDS_MESSAGE) && !is_cnp)
            return true;
    }
    return rule->fit == FIT_ANY;
}

static bool check_request_opcode(struct parser *parser, const struct fault_rule *rule,
                                 const struct condition_places *places)
{
    return opcode_fits_a_request(rule) ||
           parser_refuse(parser, places->of[CONDITION_OPCODE],
                         "no work request has that opcode; expected send, write, read or atomic, or recv for a status");
}

static bool settle_status(struct parser *parser, struct fault_rule *rule, const struct condition_places *places)
{
    bool names_receives = rule->verb == VERB_POST_RECV || rule->verb == VERB_POST_SRQ_RECV;

    if (!allow_only(parser, places, ~BIT(ERRNO), "a status, which fails the request and not the call"))
        return false;
    if (places->of[CONDITION_VERB] && !names_receives && rule->verb != VERB_POST_SEND && rule->verb != VERB_BIND_MW)
        return parser_refuse(parser, places->of[CONDITION_VERB],
                             "only what post_send, bind_mw, post_recv and post_srq_recv post has a status");
    if (rule->fit == FIT_RECEIVES && (names_receives || !places->of[CONDITION_VERB])) {
        rule->fit = FIT_ANY;
        names_receives = true;
    }
    rule->action = names_receives ? FAULT_RECEIVE_STATUS : FAULT_SEND_STATUS;
    if (names_receives || rule->verb == VERB_BIND_MW)
        return rule->fit == FIT_ANY || allow_only(parser, places, ~BIT(OPCODE), verb_table[rule->verb].name);
    return check_request_opcode(parser, rule, places);
}

static bool check_call(struct parser *parser, const struct fault_rule *rule, const struct condition_places *places)
{
    unsigned allowed = COUNT_CONDITIONS | BIT(VERB) | BIT(ERRNO);

    if (!places->of[CONDITION_VERB])
        return parser_refuse(parser, parser->at, "expected a verb or a status, as in fail:verb=reg_mr:nth=3");
    if (rule->verb == VERB_ANY)
        return allow_only(parser, places, allowed | TARGET_CONDITIONS, "verb=any");

    const struct verb_info *verb = &verb_table[rule->verb];
    if (!(verb->traits & VERB_HAS_NO_DEVICE))
        allowed |= BIT(DEVICE);
    if (verb->traits & VERB_HAS_QP)
        allowed |= BIT(QP) | BIT(PEER);
    if (verb->traits & VERB_HAS_PEER)
        allowed |= BIT(PEER);
    if (rule->verb == VERB_POST_SEND)
        allowed |= BIT(OPCODE);
    return allow_only(parser, places, allowed, verb->name) && check_request_opcode(parser, rule, places);
}

/* `status=NAME` is short for `fail:status=NAME`, which has room for a share. */
static bool take_call_rule(struct parser *parser, struct fault_spec *spec, struct word name)
{
    struct fault_rule rule = {.action = FAULT_FAIL, .chance = FAULT_ALWAYS, .verb = VERB_ANY};
    struct condition_places places = {0};

    if (word_is(parser, name, "status")) {
        if (!condition_take(parser, name, &rule, &places))
            return false;
    } else if (parser_take(parser, "=") && !parser_take_chance(parser, &rule.chance)) {
        return false;
    }
    if (!take_conditions(parser, &rule, &places))
        return false;
    bool valid = rule.status ? settle_status(parser, &rule, &places) : check_call(parser, &rule, &places);
    return valid && add_rule(parser, spec, name, &rule);
}

/* Takes the conditions of a rate or a jitter. */
static bool add_setting(struct parser *parser, struct fault_settings *settings, struct word name, uint64_t value)
{
    struct fault_rule rule = {0};
    struct condition_places places = {0};
    char what[16];

    snprintf(what, sizeof what, "%.*s", (int)name.length, name.start);
    if (!take_conditions(parser, &rule, &places) || !allow_only(parser, &places, TARGET_CONDITIONS, what))
        return false;
    for (unsigned i = 0; i < settings->count; i++)
        if (target_is_any(&settings->list[i].target) && target_is_any(&rule.target))
            return parser_refuse(parser, name.start, "%s is given twice", what);
    if (settings->count == MAX_FAULT_SETTINGS)
        return parser_refuse(parser, name.start, "%s may be given at most %d times", what, MAX_FAULT_SETTINGS);
    settings->list[settings->count++] = (struct fault_setting){value, rule.target};
    return true;
}

static bool take_seed(struct parser *parser, struct fault_spec *spec, struct word name)
{
    if (spec->has_seed)
        return parser_refuse(parser, name.start, "seed is given twice");
    spec->has_seed = true;
    return parser_take_equals(parser, name) && parser_take_integer(parser, &spec->seed, 0, UINT64_MAX);
}

static bool take_item(struct parser *parser, struct fault_spec *spec, struct word name)
{
    uint64_t value;

    for (enum fault_action action = 0; action < FAULT_PACKET_ACTIONS; action++)
        if (word_is(parser, name, action_names[action]))
            return take_packet_rule(parser, spec, name, action);
    if (word_is(parser, name, "loss duplicate"))
        return take_packet_rule(parser, spec, name, word_is(parser, name, "loss") ? FAULT_DROP : FAULT_DUP);
    if (word_is(parser, name, "fail status"))
        return take_call_rule(parser, spec, name);
    if (word_is(parser, name, "rate"))
        return parser_take_equals(parser, name) && parser_take_rate(parser, &value) &&
               add_setting(parser, &spec->rates, name, value);
    if (word_is(parser, name, "jitter"))
        return parser_take_equals(parser, name) && parser_take_time(parser, &value, MAX_DELAY_SECONDS) &&
               add_setting(parser, &spec->jitters, name, value);
    if (word_is(parser, name, "seed"))
        return take_seed(parser, spec, name);
    if (condition_called(parser, name) != CONDITIONS)
        return parser_refuse(parser, name.start,
                             "a condition follows its fault after a colon, as in drop=1%%:opcode=ack or "
                             "fail:verb=reg_mr");
    if (word_is(parser, name, "off none"))
        return (name.start == parser->text + strspn(parser->text, BLANKS) && !*parser_skip_blanks(parser)) ||
               parser_refuse(parser, name.start, "'off' must stand alone");
    return parser_refuse_word(parser, name, "fault", FAULT_WORDS);
}

static bool take_items(struct parser *parser, struct fault_spec *spec)
{
    const char *jitter_at = NULL;

    if (strnlen(parser->text, MAX_FAULT_TEXT) == MAX_FAULT_TEXT)
        return parser_refuse(parser, parser->text + MAX_FAULT_TEXT - 1, "a spec must be shorter than %d bytes",
                             MAX_FAULT_TEXT);
    while (*(parser->at += strspn(parser->at, ",;" BLANKS))) {
        struct word name = parser_take_word(parser, LETTERS);
        if (!take_item(parser, spec, name))
            return false;
        if (word_is(parser, name, "jitter") && spec->jitters.list[spec->jitters.count - 1].value)
            jitter_at = name.start;
        if (*parser->at && !strchr(",;" BLANKS, *parser->at))
            return parser_refuse(parser, parser->at, "expected a comma before the next fault");
    }
    return !jitter_at || fault_spec_actions(spec) & FAULT_BIT(FAULT_DELAY) ||
           parser_refuse(parser, jitter_at, "jitter needs a delay to vary, as in delay=2ms,jitter=1ms");
}

bool fault_spec_parse(struct fault_spec *spec, const char *text, struct fault_error *error)
{
    struct parser parser;

    memset(spec, 0, sizeof *spec);
    if (!parser_open(&parser, text, error))
        return false;
    bool valid = take_items(&parser, spec);
    parser_close(&parser);
    return valid;
}

unsigned fault_spec_actions(const struct fault_spec *spec)
{
    unsigned actions = 0;

    for (unsigned i = 0; i < spec->rule_count; i++)
        actions |= FAULT_BIT(spec->rules[i].action);
    return actions;
}

struct fault_target *fault_spec_target(struct fault_spec *spec, unsigned index)
{
    if (index < spec->rule_count)
        return &spec->rules[index].target;
    index -= spec->rule_count;
    if (index < spec->rates.count)
        return &spec->rates.list[index].target;
    index -= spec->rates.count;
    return index < spec->jitters.count ? &spec->jitters.list[index].target : NULL;
}
