/* Which faults strike a packet or call. It depends only on the spec and on what has been counted, so a seed repeats. */
#pragma once

#include "link/fault/spec.h"
#include "wire/packet.h"

/* What of this process a packet comes from or goes to, or a call acts on. Each part may be 0 or NULL. */
struct fault_subject {
    uint32_t qp_number, peer_number;
    uint32_t qp_ordinal; /* 0 for the connection manager */
    const char *device, *interface;
    const struct gid *peer;
};

/*
 * Chances are drawn from a count of the QP's own, and apart for requests and responses, so that other threads and
 * the timing of ACKs do not shift them.
 */
struct fault_history {
    uint64_t draws;
    uint32_t call_draws, status_draws;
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

static inline bool match_has(const struct fault_match *match, enum fault_action action)
{
    return match->actions & FAULT_BIT(action);
}

/* Counts a lone packet, and matches it against the rules whose actions are in the mask and can apply to it. */
struct fault_match fault_match_packet(const struct fault_spec *spec, struct fault_counts *counts, unsigned actions,
                                      const struct fault_subject *subject, const struct packet *packet);

bool fault_target_fits(const struct fault_target *target, const struct fault_subject *subject);
/* The same, for its device alone. */
bool fault_device_fits(const struct fault_target *target, const struct fault_subject *subject);

enum { NO_OPCODE = -1 };

/* A call, or a work request that was posted by one. */
struct fault_call {
    enum fault_action action; /* that could strike it */
    enum verb verb;
    int opcode; /* of a send request, as it would be on the wire if it were one packet; or NO_OPCODE */
    struct fault_subject subject;
};

/*
 * Counts a call, and returns the first rule that strikes it, or NULL. Chances are drawn from `*draws`, a count of the
 * QP's own, or if that is NULL from each rule's count.
 */
const struct fault_rule *fault_match_call(const struct fault_spec *spec, struct fault_counts *counts,
                                          const struct fault_call *call, uint32_t *draws);

enum { MATCH_TEXT_SIZE = 96 };

/* "fault: dup, delay 2000 us", or NULL if nothing strikes. */
const char *match_describe(char out[MATCH_TEXT_SIZE], const struct fault_match *match);

/* What FAULT_ACCESS puts in place of an R_Key. Keys are random, so it is next to certain that no region has it. */
#define FAULT_BAD_RKEY 0xffffffffU
