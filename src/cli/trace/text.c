#include "cli/trace/text.h"

#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

#include "base/util.h"
#include "wire/describe.h"

static bool is_harmless(wchar_t character)
{
    bool changes_direction =
        (character >= 0x202a && character <= 0x202e) || (character >= 0x2066 && character <= 0x2069);
    return iswprint((wint_t)character) && !changes_direction;
}

const char *text_escape(char *out, size_t size, const void *bytes, size_t count)
{
    enum { LONGEST = 4 };
    const char *at = bytes;
    size_t used = 0;

    while (count && used + LONGEST < size) {
        wchar_t character;
        size_t length = mbrtowc(&character, at, count, &(mbstate_t){0});
        if (length >= 1 && length <= LONGEST && is_harmless(character)) {
            memcpy(out + used, at, length);
            used += length;
        } else {
            length = 1;
            used += (size_t)snprintf(out + used, size - used, "\\x%02x", (unsigned char)*at);
        }
        at += length;
        count -= length;
    }
    out[used] = '\0';
    return out;
}

void text_format_list(char out[TEXT_SIZE], const char *format, va_list arguments)
{
    char whole[2 * TEXT_SIZE];

    vsnprintf(whole, sizeof whole, format, arguments);
    text_escape(out, TEXT_SIZE, whole, strlen(whole));
}

/* Each of the four units is a thousand times the last. */
static struct phrase scaled(double value, const char *const units[4])
{
    struct phrase phrase;
    size_t unit = 0;

    for (; value >= 1000 && unit < 3; unit++)
        value /= 1000;
    snprintf(phrase.text, sizeof phrase.text, value < 10000 ? "%.5g %s" : "%.0f %s", value, units[unit]);
    return phrase;
}

struct phrase text_duration(int64_t nanoseconds)
{
    return scaled((double)nanoseconds, (const char *const[]){"ns", "us", "ms", "s"});
}

struct phrase text_bytes(double bytes)
{
    return scaled(bytes, (const char *const[]){"B", "kB", "MB", "GB"});
}

struct phrase text_count(uint64_t count, const char *noun)
{
    struct phrase phrase;

    snprintf(phrase.text, sizeof phrase.text, "%" PRIu64 " %s%s", count, noun, count == 1 ? "" : "s");
    return phrase;
}

struct phrase text_address(const struct gid *gid, uint16_t lid)
{
    struct phrase phrase;

    if (lid && gid_equal(gid, &(struct gid){0}))
        snprintf(phrase.text, sizeof phrase.text, "LID %u", lid);
    else
        describe_gid(phrase.text, gid);
    return phrase;
}

struct phrase text_frame(struct frame_number frame)
{
    struct phrase phrase;

    if (frame.file)
        snprintf(phrase.text, sizeof phrase.text, "%u:%llu", (unsigned)frame.file, (unsigned long long)frame.number);
    else
        snprintf(phrase.text, sizeof phrase.text, "%llu", (unsigned long long)frame.number);
    return phrase;
}
