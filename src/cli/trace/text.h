/* Text for people: harmless strings, and quantities with units. */
#pragma once

#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include "cli/trace/capture.h"
#include "wire/path.h"

enum { TEXT_SIZE = 320 };

/* Returned by value, so that a call can be an argument: printf("%s", text_bytes(n).text). */
struct phrase {
    char text[64];
};

/*
 * Copies as much as fits, with control characters, changes of writing direction and bytes that are no character
 * written as \xNN. Under a UTF-8 or the C locale the result is valid UTF-8. Returns `out`.
 */
const char *text_escape(char *out, size_t size, const void *bytes, size_t count);

/* Formats, then escapes, so that a cut never falls inside a character. */
__attribute__((format(printf, 2, 0))) void text_format_list(char out[TEXT_SIZE], const char *format, va_list arguments);

struct phrase text_duration(int64_t nanoseconds);
struct phrase text_bytes(double bytes);

/* "1 packet", "2 packets". */
struct phrase text_count(uint64_t count, const char *noun);

/* "17", or "2:17" in the second of several files. */
struct phrase text_frame(struct frame_number frame);

/* The IP address or GID if there is one, and otherwise the LID. */
struct phrase text_address(const struct gid *gid, uint16_t lid);
