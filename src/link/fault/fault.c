#include "link/fault/fault.h"

#include <stdio.h>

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
        return packet->dest_qp != QPN_GSI && rule->opcodes[packet->opcode / 64] >> packet->opcode % 64 & 1;
    case FIT_NAKS:
        return opcode_has(packet->opcode, HAS_AETH) && packet->syndrome & SYNDROME_KIND_MASK;
    case FIT_CM:
        return packet->dest_qp == QPN_GSI;
    default:
        return true;
    }
}

static bool qp_fits(const struct fault_rule *rule, const struct fault_subject *subject)
{
    if (rule->qp_ordinal)
        return rule->qp_ordinal == subject->qp_ordinal;
    return !rule->qp_number || rule->qp_number == subject->qp_number || rule->qp_number == subject->peer_number;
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
        if (!opcode_fits(rule, packet) || !qp_fits(rule, subject))
            continue;
        counts->fits[i]++;
        if (!count_fits(rule, counts->fits[i]) || draw % FAULT_ALWAYS >= rule->chance)
            continue;
        if (rule->action == FAULT_DELAY) {
            /* Of several delays the longest counts. */
            uint64_t delay = MAX(rule->delay + draw % (2 * spec->jitter + 1), spec->jitter) - spec->jitter;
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

const char *match_describe(char out[MATCH_TEXT_SIZE], const struct fault_match *match)
{
    size_t used = 0;

    for (enum fault_action action = 0; action < FAULT_ACTIONS; action++)
        if (match_has(match, action))
            used += (size_t)snprintf(out + used, MATCH_TEXT_SIZE - used, "%s %s",
                                     used ? "," : "fault:", fault_action_name(action));
    if (match_has(match, FAULT_DELAY))
        snprintf(out + used, MATCH_TEXT_SIZE - used, " %u us", (unsigned)(match->delay / 1000));
    return used ? out : NULL;
}
