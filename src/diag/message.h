/*
 * Explanations are queued under the data path's locks, and completed and printed outside them: by a thread that is
 * about to hand the program an error, by the background thread, or at exit, whichever comes first.
 */
#pragma once

#include "base/list.h"
#include "diag/text.h"
#include "os/settings.h"

struct message {
    struct list_node node;
    enum log_level level;
    enum cause cause; /* each has its own rate limit, so that a flood of one cannot hide another */
    /* Adds what is slow to find out, and returns whether to print. The QP may be gone by then. May be NULL. */
    bool (*finish)(struct message *message);
    struct text text;
};

/* Has the background thread print messages. Needs the control lock. */
void messages_start(void);

/* Queues a copy of the structure of this size, which begins with `message`. Any lock may be held. */
void message_post(struct message *message, size_t size);

/* Returns once all that was posted has been printed. Neither the worker's lock nor a QP's may be held. */
void messages_flush(void);

/* The same for a thread that may have been interrupted by a signal, and so gives up after a while. */
void messages_flush_at_exit(void);
