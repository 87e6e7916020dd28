#include "cli/trace/window.h"

#include "base/util.h"
#include "wire/packet.h"

static void mark(struct window *window, uint32_t psn, uint32_t count, bool seen)
{
    for (uint32_t i = 0; i < MIN(count, WINDOW_SIZE); i++) {
        uint64_t *word = &window->seen[(psn + i) % WINDOW_SIZE / 64], bit = 1ULL << (psn + i) % 64;
        *word = seen ? *word | bit : *word & ~bit;
    }
}

enum arrival window_add(struct window *window, uint32_t psn, uint32_t count)
{
    if (!window->started)
        *window = (struct window){.started = true, .next = psn};

    int32_t ahead = psn_distance(psn, window->next);
    enum arrival arrival = ARRIVAL_AGAIN;
    if (ahead >= 0) {
        arrival = (uint32_t)ahead > window->slack ? ARRIVAL_AFTER_GAP : ARRIVAL_NEXT;
        mark(window, window->next, (uint32_t)ahead, arrival == ARRIVAL_NEXT);
    } else if (ahead >= -WINDOW_SIZE && !(window->seen[psn % WINDOW_SIZE / 64] >> psn % 64 & 1)) {
        arrival = ARRIVAL_LATE;
    }
    if (ahead >= -WINDOW_SIZE || (int64_t)ahead + count > 0)
        mark(window, psn, count, true);
    if ((int64_t)ahead + count > 0) {
        window->next = (psn + count) & PSN_MASK;
        window->slack = 0;
    }
    return arrival;
}
