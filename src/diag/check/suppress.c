#include "diag/check/suppress.h"

#include <dlfcn.h>
#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#define BLANKS " \t\f\v"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

enum { MAX_FILE_SIZE = 1 << 20 };

/* Every process reads the file for itself, so a pipe will not do. Returns NULL, or text to be freed. */
static char *read_text(const char *path, struct text *problem)
{
    struct stat status;

    if (stat(path, &status) == 0 && (S_ISFIFO(status.st_mode) || status.st_size > MAX_FILE_SIZE)) {
        text_add(problem, "%s must be a file of at most 1 MiB, and no pipe", path);
        return NULL;
    }
    FILE *file = fopen(path, "re");
    char *text = file ? malloc(status.st_size + 1) : NULL;
    size_t size = text ? fread(text, 1, status.st_size, file) : 0;
    if (!text || ferror(file))
        text_add(problem, "cannot read %s: %m", path);
    else if (memchr(text, '\0', size))
        text_add(problem, "%s is not UTF-8 text; if it is UTF-16, save it again as UTF-8", path);
    if (file)
        fclose(file);
    if (!text || problem->bytes[0]) {
        free(text);
        return NULL;
    }
    text[size] = '\0';
    return text;
}

static char *trim(char *text)
{
    text += strspn(text, BLANKS);
    for (char *end = strchr(text, '\0'); end > text && strchr(BLANKS, end[-1]);)
        *--end = '\0';
    return text;
}

static bool add_entry(struct suppressions *suppressions, struct suppression entry)
{
    size_t count = suppressions->count;

    /* The array is full whenever the count is a power of two. */
    if (entry.pattern && !(count & (count - 1))) {
        struct suppression *entries = reallocarray(suppressions->entries, 2 * count + 1, sizeof entry);
        if (!entries) {
            free(entry.pattern);
            return false;
        }
        suppressions->entries = entries;
    }
    if (entry.pattern)
        suppressions->entries[suppressions->count++] = entry;
    return entry.pattern;
}

static bool parse_line(struct suppressions *suppressions, char *line, struct text *problem)
{
    uint32_t kinds = 0;

    /* Files that have been joined have a mark in the middle. */
    if (strncmp(line, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        line += strlen(BYTE_ORDER_MARK);
    *strchrnul(line, '#') = '\0';
    char *pattern = trim(line);
    if (!*pattern)
        return true;
    char *list = strsep(&pattern, ":");
    if (pattern && !finding_kinds_parse(list, &kinds, problem))
        return false;
    if (!kinds || !*(pattern = trim(pattern))) {
        text_add(problem, "expected a kind, a colon and a function or library, such as leak:libfabric");
        return false;
    }
    if (add_entry(suppressions, (struct suppression){kinds, strdup(pattern)}))
        return true;
    text_add(problem, "%s", strerror(ENOMEM));
    return false;
}

bool suppressions_read(struct suppressions *suppressions, const char *path, struct text *problem)
{
    char *text = read_text(path, problem);
    struct text fault = {0};
    unsigned number = 0;
    bool valid = text;

    for (char *line = text, *next; valid && *line; line = next) {
        char *end = line + strcspn(line, "\r\n");
        next = end + (strncmp(end, "\r\n", 2) == 0 ? 2 : strnlen(end, 1));
        *end = '\0';
        number++;
        valid = parse_line(suppressions, line, &fault);
    }
    if (text && !valid) {
        text_add(problem, "%s, line %u: %s", path, number, fault.bytes);
        suppressions_free(suppressions);
    }
    free(text);
    return valid;
}

void suppressions_free(struct suppressions *suppressions)
{
    for (size_t i = 0; i < suppressions->count; i++)
        free(suppressions->entries[i].pattern);
    free(suppressions->entries);
    *suppressions = (struct suppressions){0};
}

/* The pattern may stop before a suffix: "libucp" matches "libucp.so.0", and "post" matches "post.isra.0". */
static bool matches_name(const char *pattern, const char *name)
{
    char start[PATH_MAX];

    snprintf(start, sizeof start, "%s", name);
    for (size_t length = strlen(start); length; length--) {
        if (!strchr(".(", start[length]))
            continue;
        start[length] = '\0';
        if (fnmatch(pattern, start, FNM_CASEFOLD) == 0)
            return true;
    }
    return false;
}

static bool matches_path(const char *pattern, const char *path)
{
    return path && (matches_name(pattern, basename(path)) || (strchr(pattern, '/') && matches_name(pattern, path)));
}

/* NULL, or a name to be freed. A program that has C++ functions also has the library that can read their names. */
static char *demangle(const char *function)
{
    if (!function || strncmp(function, "_Z", 2) != 0)
        return NULL;
    char *(*cxa_demangle)(const char *, char *, size_t *, int *) = dlsym(RTLD_DEFAULT, "__cxa_demangle");
    return cxa_demangle ? cxa_demangle(function, NULL, NULL, &(int){0}) : NULL;
}

bool suppressions_match(const struct suppressions *suppressions, enum finding_kind kind, const struct frame *frame)
{
    char *demangled = suppressions->count ? demangle(frame->function) : NULL;
    bool found = false;

    for (size_t i = 0; i < suppressions->count && !found; i++) {
        const char *pattern = suppressions->entries[i].pattern;
        if (!(suppressions->entries[i].kinds >> kind & 1))
            continue;
        found = (frame->function && matches_name(pattern, frame->function)) ||
                (demangled && matches_name(pattern, demangled)) || matches_path(pattern, frame->module);
    }
    free(demangled);
    return found;
}
