#include "engine/burst.h"

#include "engine/thread.h"
#include "os/clock.h"

/* Posts this close together are a burst, and its packets wait this long for the rest. */
#define BURST_GAP MICROSECONDS(15)
#define BATCH_PATIENCE MICROSECONDS(30)

enum { LONE_POSTS = 2 };

static _Thread_local struct {
    uint64_t last_post, batch_started;
    unsigned posts;
} burst;

void burst_note_post(uint64_t now, bool had_unflushed, bool unanswered)
{
    burst.posts = now < burst.last_post + BURST_GAP ? burst.posts + 1 : 1;
    burst.last_post = now;
    if (!had_unflushed)
        burst.batch_started = now;
    if (burst.posts <= LONE_POSTS || !unanswered || now >= burst.batch_started + BATCH_PATIENCE ||
        !background_covers_batches(now))
        link_flush();
}

void burst_note_poll(void)
{
    burst.posts = 0;
    if (link_has_unflushed() && clock_recent() >= burst.batch_started + BATCH_PATIENCE)
        link_flush();
}
