/* A capture's bytes from a file or a pipe, gzipped or not, with a progress bar and a way to stop early. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/stat.h>
#include <zlib.h>

struct input {
    gzFile file;
    struct stat status;
    FILE *spool; /* keeps what is read from a pipe, or NULL */
    bool shows_progress;
    uint64_t done, next_look, last_drawn;
    const char *problem; /* why it ended early, or NULL */
};

/* "-" is standard input. Returns false with errno set. From here on, the first SIGINT ends the input. */
bool input_open(struct input *input, const char *path);

/* Call the first before reading, so that the second can go back to the start. Each returns false with errno set. */
bool input_allow_rewind(struct input *input);
bool input_rewind(struct input *input);

/* A capture_read_fn. */
size_t input_read(void *context, void *buffer, size_t size);

/* Also takes the progress bar away. Does nothing to an input that is not open. */
void input_close(struct input *input);
