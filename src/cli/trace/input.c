#include "cli/trace/input.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "base/util.h"
#include "cli/trace/text.h"
#include "os/clock.h"

enum { BUFFER_SIZE = 64 << 10, PROGRESS_STEP = 4 << 20, BAR_WIDTH = 40 };

static volatile sig_atomic_t interrupted;

static void interrupt(int signal)
{
    interrupted = true;
}

bool input_open(struct input *input, const char *path)
{
    int descriptor = strcmp(path, "-") == 0 ? STDIN_FILENO : open(path, O_RDONLY | O_CLOEXEC);

    *input = (struct input){.next_look = PROGRESS_STEP};
    if (descriptor < 0 || fstat(descriptor, &input->status) < 0 || !(input->file = gzdopen(descriptor, "r")))
        return false;
    gzbuffer(input->file, BUFFER_SIZE);
    sigaction(SIGINT, &(struct sigaction){.sa_handler = interrupt, .sa_flags = SA_RESTART | SA_RESETHAND}, NULL);
    return true;
}

bool input_allow_rewind(struct input *input)
{
    return S_ISREG(input->status.st_mode) || (input->spool = tmpfile());
}

bool input_rewind(struct input *input)
{
    if (!input->spool)
        return gzrewind(input->file) == 0;
    if (fflush(input->spool) != 0 || ferror(input->spool) || fseek(input->spool, 0, SEEK_SET) != 0)
        return false;
    gzFile spooled = gzdopen(dup(fileno(input->spool)), "r");
    if (!spooled)
        return false;
    gzbuffer(spooled, BUFFER_SIZE);
    gzclose(input->file);
    fclose(input->spool);
    input->file = spooled;
    input->spool = NULL;
    return true;
}

static void draw_progress(struct input *input)
{
    uint64_t now = clock_now();

    input->next_look = input->done + PROGRESS_STEP;
    if (!input->shows_progress || now - input->last_drawn < MILLISECONDS(100))
        return;
    input->last_drawn = now;
    if (!S_ISREG(input->status.st_mode)) {
        fprintf(stderr, "\r%s read\033[K", text_bytes((double)input->done).text);
        return;
    }

    char bar[BAR_WIDTH + 1] = "";
    double share = MIN((double)gzoffset(input->file) / (double)input->status.st_size, 1);
    memset(bar, '#', (size_t)(share * BAR_WIDTH));
    fprintf(stderr, "\r[%-*s] %3.0f%% of %s\033[K", BAR_WIDTH, bar, share * 100,
            text_bytes((double)input->status.st_size).text);
}

static const char *problem_of(gzFile file)
{
    int error;

    gzerror(file, &error);
    if (error == Z_OK)
        return NULL;
    if (error == Z_ERRNO)
        return strerror(errno);
    return error == Z_BUF_ERROR ? "the file is truncated: its compressed data ends early"
                                : "the file is damaged: its compressed data is invalid";
}

size_t input_read(void *context, void *buffer, size_t size)
{
    struct input *input = context;

    /* A pipe's writer gets the same signal, and what it has captured is still to come. */
    if (interrupted && S_ISREG(input->status.st_mode)) {
        input->problem = "interrupted";
        return 0;
    }
    size_t count = gzfread(buffer, 1, size, input->file);
    if (count < size && !input->problem)
        input->problem = problem_of(input->file);
    if (input->spool)
        fwrite(buffer, 1, count, input->spool);
    input->done += count;
    if (input->done >= input->next_look)
        draw_progress(input);
    return count;
}

void input_close(struct input *input)
{
    if (input->last_drawn)
        fputs("\r\033[K", stderr);
    if (input->spool)
        fclose(input->spool);
    if (input->file)
        gzclose(input->file);
    input->spool = NULL;
    input->file = NULL;
    input->last_drawn = 0;
}
