/*
 * Whether large payloads should enter a ring past the cache. Between cores that share a cache, ordinary stores are
 * twice as fast. Between cores that do not, each line must first be fetched back from the reader, and they are twice as
 * slow. Threads move, and so do a virtual machine's cores, so both ways are timed again and again.
 */
#pragma once

#include "transport/memory.h"

enum { STREAMING_MIN_LENGTH = 16 << 10 };

/* Zero to begin with. */
struct streaming {
    uint32_t records;
    uint32_t cached_cost, streamed_cost; /* the fewest nanoseconds a KiB in the latest trial */
};

/* As span_read, in whichever way is faster now. */
bool streaming_read(struct streaming *streaming, const struct span *span, uint32_t offset, void *to, uint32_t length);
