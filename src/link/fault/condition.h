/* What follows a fault after colons. */
#pragma once

#include "link/fault/parser.h"

enum condition {
    CONDITION_NTH,
    CONDITION_EVERY,
    CONDITION_OPCODE,
    CONDITION_QP,
    CONDITION_DEVICE,
    CONDITION_PEER,
    CONDITION_VERB,
    CONDITION_ERRNO,
    CONDITION_STATUS,
    CONDITIONS,
};

/* Where in the text each of a rule's conditions stands, or NULL. */
struct condition_places {
    const char *of[CONDITIONS];
};

/* The condition that a word names, or CONDITIONS. */
enum condition condition_called(const struct parser *parser, struct word name);
const char *condition_name(enum condition condition);

/* Takes the rest of a condition whose name has been read, and stores it in the rule. */
bool condition_take(struct parser *parser, struct word name, struct fault_rule *rule, struct condition_places *places);
