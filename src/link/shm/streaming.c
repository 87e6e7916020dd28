#include "link/shm/streaming.h"

#include "base/util.h"
#include "os/clock.h"

/* In records. A trial starts after the first laps, whose page faults would distort it. */
enum { TRIAL = 8, FIRST_TRIAL = 48, PERIOD = 1024 };

bool streaming_read(struct streaming *streaming, const struct span *span, uint32_t offset, void *to, uint32_t length)
{
    uint32_t place = (streaming->records++ - FIRST_TRIAL) % PERIOD;
    bool on_trial = place < 2 * TRIAL;
    /* Streaming leaves the reader to fetch from memory, so it has to win clearly. */
    bool streams = on_trial ? place >= TRIAL : streaming->cached_cost > streaming->streamed_cost * 3 / 2;

    uint64_t start = on_trial ? clock_now() : 0;
    bool readable = streams ? span_stream(span, offset, to, length) : span_read(span, offset, to, length, NULL);
    if (on_trial) {
        uint32_t cost = (uint32_t)((clock_now() - start) * 1024 / length);
        uint32_t *best = streams ? &streaming->streamed_cost : &streaming->cached_cost;
        if (place % TRIAL == 0 || cost < *best)
            *best = cost;
    }
    return readable;
}
