/* Which faults strike which packet. It depends only on the spec and on what has been counted, so a seed repeats. */
#pragma once

#include "link/fault/spec.h"
#include "wire/packet.h"

/* The process's QP that a packet comes from or goes to. */
struct fault_subject {
    uint32_t qp_number, peer_number;
    uint32_t qp_ordinal; /* 0 for the connection manager */
};

/*
 * Chances are drawn from a count of the QP's own, and apart for requests and responses, so that other threads and
 * the timing of ACKs do not shift them.
 */
struct fault_history {
    uint64_t draws;
    /* The PSNs, plus 1, of the newest request with an R_Key and of the last that was given a bad one. */
    uint32_t keyed_psn, bad_key_psn;
};

/* What has been counted: for the process, and for the stream of packets in hand. */
struct fault_counts {
    uint64_t fits[MAX_FAULT_RULES];
    struct fault_history stream;
};

struct fault_match {
    unsigned actions; /* a bit for each enum fault_action */
    unsigned delay_rule;
    uint64_t delay;
    uint64_t noise; /* for what an action leaves to chance */
};

#define FAULT_BIT(action) (1U << (action))

static inline bool match_has(const struct fault_match *match, enum fault_action action)
{
    return match->actions & FAULT_BIT(action);
}

/* Counts a lone packet, and matches it against the rules whose actions are in the mask and can apply to it. */
struct fault_match fault_match_packet(const struct fault_spec *spec, struct fault_counts *counts, unsigned actions,
                                      const struct fault_subject *subject, const struct packet *packet);

enum { MATCH_TEXT_SIZE = 96 };

/* "fault: dup, delay 2000 us", or NULL if nothing strikes. */
const char *match_describe(char out[MATCH_TEXT_SIZE], const struct fault_match *match);

/* What FAULT_ACCESS puts in place of an R_Key. Keys are random, so it is next to certain that no region has it. */
#define FAULT_BAD_RKEY 0xffffffffU
