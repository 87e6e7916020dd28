/* Any text is refused at a position inside it, or gives a spec that is within its limits and can match packets. */
#include <stdlib.h>
#include <string.h>

#include "link/fault/fault.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void require(bool condition)
{
    if (!condition)
        abort();
}

static void match_every_opcode(const struct fault_spec *spec)
{
    struct fault_counts counts = {0};
    char text[MATCH_TEXT_SIZE];

    for (unsigned opcode = 0; opcode < ARRAY_SIZE(opcode_table); opcode++) {
        struct packet packet = {.opcode = (uint8_t)opcode, .dest_qp = 2, .dma_length = 1};
        struct fault_match match = fault_match_packet(spec, &counts, FAULT_BIT(FAULT_PACKET_ACTIONS) - 1,
                                                      &(struct fault_subject){3, 2, .qp_ordinal = 1}, &packet);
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
        match_every_opcode(&spec);
    } else {
        require(error.offset <= strlen(text) && strstr(error.text, "at position "));
    }
    free(text);
    return 0;
}
