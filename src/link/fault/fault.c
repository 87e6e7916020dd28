#include "link/fault/fault.h"

#include <stdio.h>
#include <strings.h>

#include "wire/aeth.h"

/* A request further behind than this is no resend: the PSNs have come round. */
enum { RESEND_REACH = 1 << 20 };

static bool action_applies(enum fault_action action, const struct packet *packet)
{
    enum operation operation = opcode_table[packet->opcode].operation;

    switch (action) {
    case FAULT_ECN:
        return !opcode_is_unreliable(packet->opcode) && operation != OPERATION_CNP;
    case FAULT_RNR:
        if (opcode_is_unreliable(packet->opcode))
            return false;
        if (operation == OPERATION_SEND)
            return opcode_has(packet->opcode, STARTS_MESSAGE);
        return operation == OPERATION_WRITE && opcode_has(packet->opcode, HAS_IMMEDIATE);
    case FAULT_ACCESS:
        /* The keys of OPFN and of empty requests are ignored. */
        return (opcode_has(packet->opcode, HAS_ATOMIC_ETH) && packet->address != UINT64_MAX) ||
               (opcode_has(packet->opcode, HAS_RETH) && packet->dma_length);
    default:
        return true;
    }
}

static bool opcode_fits(const struct fault_rule *rule, const struct packet *packet)
{
    switch (rule->fit) {
    case FIT_OPCODES:
        return packet->dest_qp != QPN_GSI && fault_rule_has_opcode(rule, packet->opcode);
    case FIT_NAKS:
        return opcode_has(packet->opcode, HAS_AETH) && packet->syndrome & SYNDROME_KIND_MASK;
    case FIT_CM:
        return packet->dest_qp == QPN_GSI;
    default:
        return true;
    }
}

static bool qp_fits(const struct fault_target *target, const struct fault_subject *subject)
{
    if (target->qp_ordinal)
        return target->qp_ordinal == subject->qp_ordinal;
    return !target->qp_number || target->qp_number == subject->qp_number || target->qp_number == subject->peer_number;
}

static bool has_prefix(const struct gid *address, const struct gid *prefix, unsigned bits)
{
    unsigned whole = bits / 8;

    return memcmp(address, prefix, whole) == 0 &&
           (bits % 8 == 0 || (address->raw[whole] ^ prefix->raw[whole]) >> (8 - bits % 8) == 0);
}

static bool peer_fits(const struct fault_peer *peer, const struct gid *address)
{
    for (unsigned i = 0; address && i < peer->count; i++)
        if (has_prefix(address, &peer->addresses[i], peer->prefix_length))
            return true;
    return !fault_peer_is_set(peer);
}

bool fault_device_fits(const struct fault_target *target, const struct fault_subject *subject)
{
    const char *name = target->device;

    if (!name[0] || !subject->device)
        return !name[0];
    return strcasecmp(name, subject->device) == 0 || strcasecmp(name, subject->interface) == 0;
}

bool fault_target_fits(const struct fault_target *target, const struct fault_subject *subject)
{
    return qp_fits(target, subject) && fault_device_fits(target, subject) && peer_fits(&target->peer, subject->peer);
}

/* Of several the widest counts. */
static uint64_t jitter_of(const struct fault_spec *spec, const struct fault_subject *subject)
{
    uint64_t jitter = 0;

    for (unsigned i = 0; i < spec->jitters.count; i++)
        if (fault_target_fits(&spec->jitters.list[i].target, subject))
            jitter = MAX(jitter, spec->jitters.list[i].value);
    return jitter;
}

static bool count_fits(const struct fault_rule *rule, uint64_t count)
{
    return (!rule->first || (count >= rule->first && count <= rule->last)) &&
           (!rule->every || count % rule->every == 0);
}

static bool take_as_new(struct fault_history *stream, const struct packet *request)
{
    if (stream->keyed_psn && psn_distance(request->psn + 1, stream->keyed_psn) <= 0 &&
        psn_distance(request->psn + 1, stream->keyed_psn) > -RESEND_REACH)
        return false;
    stream->keyed_psn = request->psn + 1;
    return true;
}

struct fault_match fault_match_packet(const struct fault_spec *spec, struct fault_counts *counts, unsigned actions,
                                      const struct fault_subject *subject, const struct packet *packet)
{
    struct fault_match match = {0};
    uint64_t state = spec->seed;

    state = random_next(&state) ^
            ((uint64_t)subject->qp_ordinal << 32 | actions << 1 | opcode_has(packet->opcode, IS_RESPONSE));
    state = random_next(&state) ^ counts->stream.draws++;
    state = match.noise = random_next(&state);
    /* A responder ignores the key of a request that it has seen, so only new ones count. */
    if (action_applies(FAULT_ACCESS, packet) && !take_as_new(&counts->stream, packet))
        actions &= ~FAULT_BIT(FAULT_ACCESS);
    for (unsigned i = 0; i < spec->rule_count; i++) {
        const struct fault_rule *rule = &spec->rules[i];
        uint64_t draw = random_next(&state);
        if (!(actions & FAULT_BIT(rule->action)) || !action_applies(rule->action, packet))
            continue;
        if (!opcode_fits(rule, packet) || !fault_target_fits(&rule->target, subject))
            continue;
        counts->fits[i]++;
        if (!count_fits(rule, counts->fits[i]) || draw % FAULT_ALWAYS >= rule->chance)
            continue;
        if (rule->action == FAULT_DELAY) {
            /* Of several delays the longest counts. */
            uint64_t jitter = jitter_of(spec, subject);
            uint64_t delay = MAX(rule->delay + draw % (2 * jitter + 1), jitter) - jitter;
            if (match_has(&match, FAULT_DELAY) && rule->delay <= spec->rules[match.delay_rule].delay)
                continue;
            match.delay = delay;
            match.delay_rule = i;
        }
        match.actions |= FAULT_BIT(rule->action);
    }
    /* A bad key stays bad when the request is sent again, so that a loss cannot undo the fault. */
    if (match_has(&match, FAULT_ACCESS))
        counts->stream.bad_key_psn = packet->psn + 1;
    else if (counts->stream.bad_key_psn == packet->psn + 1 && action_applies(FAULT_ACCESS, packet))
        match.actions |= FAULT_BIT(FAULT_ACCESS);
    if (match_has(&match, FAULT_DROP))
        match.actions = FAULT_BIT(FAULT_DROP);
    return match;
}

static bool call_fits(const struct fault_rule *rule, const struct fault_call *call)
{
    if (rule->action != call->action)
        return false;
    if (rule->verb == VERB_ANY ? verb_table[call->verb].traits & (VERB_RELEASES | VERB_ONLY_READS)
                               : rule->verb != call->verb)
        return false;
    if (rule->fit == FIT_OPCODES && (call->opcode == NO_OPCODE || !fault_rule_has_opcode(rule, (uint8_t)call->opcode)))
        return false;
    return fault_target_fits(&rule->target, &call->subject);
}

const struct fault_rule *fault_match_call(const struct fault_spec *spec, struct fault_counts *counts,
                                          const struct fault_call *call, uint32_t *draws)
{
    const struct fault_rule *struck = NULL;
    uint64_t seed = spec->seed, stream = random_next(&seed) ^ (uint64_t)(draws ? call->subject.qp_ordinal : 0) << 32;

    if (draws)
        ++*draws;
    for (unsigned i = 0; i < spec->rule_count; i++) {
        const struct fault_rule *rule = &spec->rules[i];
        if (!call_fits(rule, call))
            continue;
        counts->fits[i]++;
        uint64_t state = stream ^ (call->verb << 8 | i);
        state = random_next(&state) ^ (draws ? *draws : counts->fits[i]);
        if (!struck && count_fits(rule, counts->fits[i]) && random_next(&state) % FAULT_ALWAYS < rule->chance)
            struck = rule;
    }
    return struck;
}

const char *match_describe(char out[MATCH_TEXT_SIZE], const struct fault_match *match)
{
    size_t used = 0;

    for (enum fault_action action = 0; action <= FAULT_RECEIVE_STATUS; action++)
        if (match_has(match, action))
            used += (size_t)snprintf(out + used, MATCH_TEXT_SIZE - used, "%s %s",
                                     used ? "," : "fault:", fault_action_name(action));
    if (match_has(match, FAULT_DELAY))
        snprintf(out + used, MATCH_TEXT_SIZE - used, " %u us", (unsigned)(match->delay / 1000));
    return used ? out : NULL;
}
