/* The language of --fault, which docs/faults.md describes. The command checks a spec and the library obeys it. */
#pragma once

#include "base/util.h"

enum { MAX_FAULT_RULES = 16, MAX_FAULT_TEXT = 4096 };

/* The seed for a spec that has none, which `uroce run` chooses for all its processes. */
#define FAULT_SEED_VARIABLE "UROCE_FAULT_SEED"

enum fault_action {
    FAULT_DROP,
    FAULT_REORDER,
    FAULT_DUP,
    FAULT_CORRUPT,
    FAULT_ECN,
    FAULT_RNR,
    FAULT_ACCESS,
    FAULT_DELAY,
    FAULT_ACTIONS,
};

#define FAULT_ALWAYS (1ULL << 53)

/* A rule counts the packets that fit its opcode and QP, and strikes those that also fit the rest. */
struct fault_rule {
    enum fault_action action;
    uint64_t chance; /* out of FAULT_ALWAYS */
    uint64_t delay;

    enum { FIT_ANY, FIT_OPCODES, FIT_NAKS, FIT_CM } fit;
    uint64_t opcodes[256 / 64];
    uint32_t qp_number, qp_ordinal; /* each 0 for any */
    uint64_t first, last, every;    /* counting from 1 */
};

struct fault_spec {
    struct fault_rule rules[MAX_FAULT_RULES];
    unsigned rule_count;
    uint64_t jitter;
    uint64_t bits_per_second; /* 0 for no cap */
    uint64_t seed;
    bool has_seed;
};

struct fault_error {
    size_t offset;  /* in bytes, from 0 */
    char text[400]; /* names the position, counting from 1, and what is accepted there */
};

/* Blank text and "off" give a spec with no faults. */
bool fault_spec_parse(struct fault_spec *spec, const char *text, struct fault_error *error);

static inline bool fault_spec_is_empty(const struct fault_spec *spec)
{
    return !spec->rule_count && !spec->bits_per_second;
}

const char *fault_action_name(enum fault_action action);
