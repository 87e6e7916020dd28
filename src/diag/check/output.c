#include "diag/check/output.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/utsname.h>

#include "os/block_signals.h"
#include "os/log.h"
#include "os/sys.h"

enum { FRAMES_SHOWN = 3, REPLACEMENT_CHARACTER = 0xfffd };

struct output {
    FILE *stream;
    char *bytes;
    size_t size;
    unsigned frames; /* of the current site */
};

static bool output_open(struct output *out)
{
    out->stream = open_memstream(&out->bytes, &out->size);
    return out->stream;
}

/* Also ends the output. Returns 0 or an errno. */
static int output_write(struct output *out, int fd)
{
    int error = fclose(out->stream) || !out->bytes ? ENOMEM : 0;
    BLOCK_SIGNALS_SCOPE();

    for (size_t done = 0; !error && done < out->size;) {
        ssize_t written = sys_write(fd, out->bytes + done, out->size - done);
        if (written >= 0)
            done += (size_t)written;
        else if (errno != EINTR)
            error = errno;
    }
    free(out->bytes);
    return error;
}

/* A file's name must not start a new line, or command the terminal. */
static void print_name(FILE *stream, const char *name)
{
    for (; *name; name++)
        fputc((unsigned char)*name < ' ' || *name == '\x7f' ? '?' : *name, stream);
}

/* "post (app.c:10)", or "post (/usr/bin/app+0x1234)" where there is no debugging information. */
static bool print_frame(const struct frame *frame, void *data)
{
    struct output *out = data;

    if (out->frames)
        fputs(" < ", out->stream);
    if (frame->function) {
        print_name(out->stream, frame->function);
        fputs(" (", out->stream);
    }
    print_name(out->stream, frame->file ? basename(frame->file) : frame->module);
    if (frame->file)
        fprintf(out->stream, ":%d", frame->line);
    else
        fprintf(out->stream, "+0x%" PRIxPTR, frame->offset);
    if (frame->function)
        fputc(')', out->stream);
    return ++out->frames == FRAMES_SHOWN;
}

void finding_print(const struct finding *finding, const struct text *text)
{
    struct output out;

    if (!output_open(&out)) {
        log_print(LOG_ERROR, "check: %s [%s]", text->bytes, finding_kind_name(finding->kind));
        return;
    }
    fprintf(out.stream, "uroce: check: %s [%s]\n", text->bytes, finding_kind_name(finding->kind));
    for (const struct place *place = finding->places; place < finding->places + MAX_PLACES && place->site; place++) {
        fprintf(out.stream, "uroce:   %s at ", place->label);
        out.frames = 0;
        site_each_frame(place->site, print_frame, &out);
        fputc('\n', out.stream);
    }
    output_write(&out, STDERR_FILENO);
}

/* Takes one character. A byte that starts no valid UTF-8 is taken alone. libc's decoder depends on the locale. */
static uint32_t next_character(const unsigned char **text)
{
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (*text)++;

    if (bytes[0] < 0x80)
        return bytes[0];
    if (bytes[0] < 0xc0 || bytes[0] >= 0xf8)
        return REPLACEMENT_CHARACTER;
    unsigned more = (unsigned)__builtin_clz(~((unsigned)bytes[0] << 24)) - 1;
    uint32_t character = bytes[0] & 0x3fU >> more;
    for (unsigned i = 1; i <= more; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return REPLACEMENT_CHARACTER;
        character = character << 6 | (bytes[i] & 0x3f);
    }
    if (character < least[more] || character > 0x10ffff || (character >= 0xd800 && character < 0xe000))
        return REPLACEMENT_CHARACTER;
    *text += more;
    return character;
}

/* `before` ends with the member's name. The value is all ASCII, so that no reader finds a line break in it. */
static void add_string(FILE *stream, const char *before, const char *value)
{
    fprintf(stream, "%s\"", before);
    for (const unsigned char *rest = (const unsigned char *)value; *rest;) {
        uint32_t character = next_character(&rest);
        if (character == '"' || character == '\\')
            fprintf(stream, "\\%c", character);
        else if (character >= ' ' && character <= '~')
            fputc((int)character, stream);
        else if (character < 0x10000)
            fprintf(stream, "\\u%04x", character);
        else
            fprintf(stream, "\\u%04x\\u%04x", 0xd800 + ((character - 0x10000) >> 10), 0xdc00 + (character & 0x3ff));
    }
    fputc('"', stream);
}

static bool add_frame(const struct frame *frame, void *data)
{
    struct output *out = data;

    add_string(out->stream, out->frames++ ? ", {\"module\": " : "{\"module\": ", frame->module);
    fprintf(out->stream, ", \"offset\": \"0x%" PRIxPTR "\"", frame->offset);
    if (frame->function)
        add_string(out->stream, ", \"function\": ", frame->function);
    if (frame->file) {
        add_string(out->stream, ", \"file\": ", frame->file);
        fprintf(out->stream, ", \"line\": %d", frame->line);
    }
    fputc('}', out->stream);
    return false;
}

static void add_finding(struct output *out, const struct finding *finding, const struct text *text)
{
    struct utsname system = {0};

    uname(&system);
    add_string(out->stream, "{\"kind\": ", finding_kind_name(finding->kind));
    add_string(out->stream, ", \"message\": ", text->bytes);
    add_string(out->stream, ", \"program\": ", program_invocation_name);
    add_string(out->stream, ", \"host\": ", system.nodename);
    fprintf(out->stream, ", \"pid\": %d, \"sites\": [", getpid());
    for (unsigned i = 0; i < MAX_PLACES && finding->places[i].site; i++) {
        add_string(out->stream, i ? ", {\"label\": " : "{\"label\": ", finding->places[i].label);
        fputs(", \"frames\": [", out->stream);
        out->frames = 0;
        site_each_frame(finding->places[i].site, add_frame, out);
        fputs("]}", out->stream);
    }
    fputs("]}\n", out->stream);
}

void finding_append_json(const struct finding *finding, const struct text *text, const char *path)
{
    /* Without O_NONBLOCK, a pipe that has no reader would stop the program. */
    int fd = (int)syscall(SYS_openat, AT_FDCWD, path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666);
    struct output out;

    if (fd >= 0 && output_open(&out)) {
        add_finding(&out, finding, text);
        syscall(SYS_fcntl, fd, F_SETFL, O_APPEND);
        errno = output_write(&out, fd);
    }
    if (errno)
        log_print(LOG_ERROR, "cannot add a finding to %s: %m", path);
    if (fd >= 0)
        sys_close(fd);
}
