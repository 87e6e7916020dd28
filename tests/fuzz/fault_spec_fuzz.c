/* Any text is refused at a position inside it, or gives a spec that is within its limits and can match anything. */
#include <stdlib.h>
#include <string.h>

#include "link/fault/fault.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void require(bool condition)
{
    if (!condition)
        abort();
}

static const struct gid peer = {{[10] = 0xff, 0xff, 10, 0, 0, 2}};
static const struct fault_subject subject = {3, 2, 1, "uroce0", "lo", &peer};

static void match_every_call(const struct fault_spec *spec)
{
    struct fault_counts counts = {0};

    for (enum fault_action action = FAULT_FAIL; action <= FAULT_RECEIVE_STATUS; action++) {
        for (enum verb verb = 0; verb < VERB_COUNT; verb++) {
            struct fault_call call = {action, verb, verb == VERB_POST_SEND ? OPCODE_SEND_ONLY : NO_OPCODE, subject};
            const struct fault_rule *rule = fault_match_call(spec, &counts, &call, NULL);
            require(!rule || (rule->status < WC_STATUS_COUNT && !rule->status == (action == FAULT_FAIL)));
        }
    }
}

static void match_every_opcode(const struct fault_spec *spec)
{
    struct fault_counts counts = {0};
    char text[MATCH_TEXT_SIZE];

    for (unsigned opcode = 0; opcode < ARRAY_SIZE(opcode_table); opcode++) {
        struct packet packet = {.opcode = (uint8_t)opcode, .dest_qp = 2, .dma_length = 1};
        struct fault_match match =
            fault_match_packet(spec, &counts, FAULT_BIT(FAULT_PACKET_ACTIONS) - 1, &subject, &packet);
        require(match.delay <= MILLISECONDS(120000) && match.delay_rule < MAX_FAULT_RULES);
        require(!match_describe(text, &match) == !match.actions);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = strndup(size ? (const char *)data : "", size);
    struct fault_spec spec;
    struct fault_error error;

    if (fault_spec_parse(&spec, text, &error)) {
        require(spec.rule_count <= MAX_FAULT_RULES);
        for (unsigned i = 0; i < spec.rule_count; i++)
            require(spec.rules[i].chance <= FAULT_ALWAYS && spec.rules[i].first <= spec.rules[i].last);
        require(spec.rates.count <= MAX_FAULT_SETTINGS && spec.jitters.count <= MAX_FAULT_SETTINGS);
        match_every_opcode(&spec);
        match_every_call(&spec);
    } else {
        require(error.offset <= strlen(text) && strstr(error.text, "at position "));
    }
    free(text);
    return 0;
}
