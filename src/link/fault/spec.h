/* The language of --fault, which docs/faults.md describes. The command checks a spec and the library obeys it. */
#pragma once

#include "link/fault/verb.h"
#include "wire/path.h"

enum { MAX_FAULT_RULES = 16, MAX_FAULT_SETTINGS = 8, MAX_FAULT_TEXT = 4096 };
enum { MAX_PEER_ADDRESSES = 16, FAULT_NAME_SIZE = 64 };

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
    FAULT_FAIL, /* of a call */
    FAULT_SEND_STATUS,
    FAULT_RECEIVE_STATUS,
};
#define FAULT_PACKET_ACTIONS (FAULT_DELAY + 1)

#define FAULT_BIT(action) (1U << (action))

#define FAULT_ALWAYS (1ULL << 53)

struct fault_peer {
    char host[FAULT_NAME_SIZE]; /* a name, which has no addresses until link/fault/host.h has looked it up */
    struct gid addresses[MAX_PEER_ADDRESSES];
    uint8_t count, prefix_length;
};

/* Whose packets or calls a fault is aimed at. A part that is all zero stands for any. */
struct fault_target {
    uint32_t qp_number, qp_ordinal;
    char device[FAULT_NAME_SIZE]; /* or its interface */
    struct fault_peer peer;
};

/* A rule counts the packets or calls that fit its opcode, verb and target, and strikes those that also fit the rest. */
struct fault_rule {
    enum fault_action action;
    uint64_t chance; /* out of FAULT_ALWAYS */
    uint64_t delay;
    int error; /* 0 for the verb's usual one */
    uint8_t status;

    enum { FIT_ANY, FIT_OPCODES, FIT_NAKS, FIT_CM, FIT_RECEIVES /* only while parsing */ } fit;
    uint64_t opcodes[256 / 64];
    enum verb verb;
    uint64_t first, last, every; /* counting from 1 */
    struct fault_target target;
};

struct fault_settings {
    struct fault_setting {
        uint64_t value;
        struct fault_target target;
    } list[MAX_FAULT_SETTINGS];
    unsigned count;
};

struct fault_spec {
    struct fault_rule rules[MAX_FAULT_RULES];
    unsigned rule_count;
    struct fault_settings jitters, rates; /* in nanoseconds, and in bits a second */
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
    return !spec->rule_count && !spec->rates.count;
}

/* The FAULT_BITs of its rules. */
unsigned fault_spec_actions(const struct fault_spec *spec);

/* The targets of its rules, rates and jitters, counting from 0; then NULL. */
struct fault_target *fault_spec_target(struct fault_spec *spec, unsigned index);

static inline bool fault_peer_is_set(const struct fault_peer *peer)
{
    return peer->count || peer->host[0];
}

static inline bool fault_rule_has_opcode(const struct fault_rule *rule, uint8_t opcode)
{
    return rule->opcodes[opcode / 64] >> opcode % 64 & 1;
}

const char *fault_action_name(enum fault_action action);
