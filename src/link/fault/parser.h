/* Words and quantities, as people write them in a spec. A function that returns false has filled in the error. */
#pragma once

#include <locale.h>
#include <string.h>

#include "link/fault/spec.h"

#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define DIGITS "0123456789"
#define BLANKS " \t\r\n"

struct parser {
    const char *text, *at;
    struct fault_error *error;
    locale_t locale; /* the program's may have a decimal comma, or a dotless i */
};

struct word {
    const char *start;
    size_t length;
};

bool parser_open(struct parser *parser, const char *text, struct fault_error *error);
void parser_close(struct parser *parser);

__attribute__((format(printf, 3, 4))) bool parser_refuse(struct parser *parser, const char *at, const char *format,
                                                         ...);
bool parser_refuse_word(struct parser *parser, struct word word, const char *kind, const char *accepted);

const char *parser_skip_blanks(struct parser *parser);

/* Takes one of these characters if it comes next. Its absence is no error. */
bool parser_take(struct parser *parser, const char *any_of);
struct word parser_take_word(struct parser *parser, const char *alphabet);

/* Ignores case. `choices` are separated by spaces. */
bool word_is(const struct parser *parser, struct word word, const char *choices);

bool parser_take_equals(struct parser *parser, struct word name);
bool parser_take_integer(struct parser *parser, uint64_t *value, uint64_t least, uint64_t most);
/* Out of FAULT_ALWAYS. */
bool parser_take_chance(struct parser *parser, uint64_t *chance);
bool parser_take_time(struct parser *parser, uint64_t *time, unsigned most_seconds);
bool parser_take_rate(struct parser *parser, uint64_t *bits_per_second);
