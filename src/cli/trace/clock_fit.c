/*
 * A packet arrives after it leaves. So one that our side receives puts an upper bound on our clock's lead, and one that
 * it sends a lower bound. Any offset between the bounds keeps each packet's departure before its arrival.
 */
#include "cli/trace/clock_fit.h"

#include <stdlib.h>

#include "base/util.h"

/* Enough for one that met no queue, and few enough that a clock drifts little among them. */
enum { ANCHORS_PER_KNOT = 16 };

struct fit {
    const struct anchor *anchors;
    size_t count;
    unsigned side;
    const struct clock_map *other;
    bool skips_resent;
    bool sends_reversed; /* which direction our side sends */
};

struct bounds {
    int64_t least, most;
    int64_t first_time, last_time;
    size_t count;
};

static const struct bounds unbounded = {.least = INT64_MIN, .most = INT64_MAX};

int64_t clock_map_offset(const struct clock_map *map, int64_t time)
{
    size_t low = 0, high = map->count;

    while (low < high) {
        size_t middle = (low + high) / 2;
        if (map->knots[middle].time <= time)
            low = middle + 1;
        else
            high = middle;
    }
    if (low == 0 || low == map->count)
        return map->count ? map->knots[low ? low - 1 : 0].offset : 0;
    const struct knot *before = &map->knots[low - 1], *after = &map->knots[low];
    return before->offset +
           (int64_t)((__int128)(after->offset - before->offset) * (time - before->time) / (after->time - before->time));
}

static bool is_used(const struct fit *fit, const struct anchor *anchor)
{
    return !anchor->was_resent || !fit->skips_resent;
}

/* Our clock's lead, plus the time that the packet took towards us or less the time that it took away from us. */
static int64_t lead_at(const struct fit *fit, const struct anchor *anchor)
{
    int64_t theirs = anchor->times[!fit->side];
    __int128 lead = (__int128)anchor->times[fit->side] - theirs + clock_map_offset(fit->other, theirs);

    return (int64_t)MAX(MIN(lead, INT64_MAX / 2), -(INT64_MAX / 2));
}

/* The lead looks smaller in the direction that we send. Only neighbours are compared, so drift does not matter. */
static void find_direction(struct fit *fit, bool sends)
{
    const struct anchor *previous = NULL;
    int64_t votes = 0;
    bool has_both = false;

    for (const struct anchor *anchor = fit->anchors; anchor < fit->anchors + fit->count; anchor++) {
        if (!is_used(fit, anchor))
            continue;
        if (previous && previous->is_reversed != anchor->is_reversed) {
            const struct anchor *smaller = lead_at(fit, anchor) < lead_at(fit, previous) ? anchor : previous;
            votes += smaller->is_reversed ? 1 : -1;
            has_both = true;
        }
        previous = anchor;
        fit->sends_reversed = anchor->is_reversed == sends;
    }
    if (has_both)
        fit->sends_reversed = votes > 0;
}

static void narrow(struct bounds *bounds, const struct fit *fit, const struct anchor *anchor)
{
    if (!is_used(fit, anchor))
        return;
    if (anchor->is_reversed == fit->sends_reversed)
        bounds->least = MAX(bounds->least, lead_at(fit, anchor));
    else
        bounds->most = MIN(bounds->most, lead_at(fit, anchor));
    if (bounds->count++ == 0)
        bounds->first_time = anchor->times[fit->side];
    bounds->last_time = anchor->times[fit->side];
}

static bool has_both_directions(const struct bounds *bounds)
{
    return bounds->least != INT64_MIN && bounds->most != INT64_MAX;
}

static void add_knot(struct clock_map *map, const struct bounds *bounds)
{
    struct knot knot = {bounds->first_time / 2 + bounds->last_time / 2, (bounds->least >> 1) + (bounds->most >> 1)};

    /* With one direction, the quickest packet is taken to have needed a nanosecond. */
    if (bounds->least == INT64_MIN)
        knot.offset = bounds->most - 1;
    else if (bounds->most == INT64_MAX)
        knot.offset = bounds->least + 1;
    if (!map->count || knot.time > map->knots[map->count - 1].time)
        map->knots[map->count++] = knot;
}

static void follow_drift(struct clock_map *map, const struct fit *fit)
{
    size_t per_knot = MIN(ANCHORS_PER_KNOT, fit->count / 4);
    struct bounds part = unbounded;

    for (const struct anchor *anchor = fit->anchors; anchor < fit->anchors + fit->count; anchor++) {
        narrow(&part, fit, anchor);
        if (part.count >= per_knot && has_both_directions(&part)) {
            add_knot(map, &part);
            part = unbounded;
        }
    }
}

bool clock_fit(struct clock_map *map, const struct anchor *anchors, size_t count, unsigned side,
               const struct clock_map *other, bool sends)
{
    struct fit fit = {.anchors = anchors, .count = count, .side = side, .other = other};
    struct bounds all = unbounded;

    *map = (struct clock_map){calloc(count, sizeof *map->knots), 0};
    if (!map->knots)
        return false;
    for (size_t i = 0; i < count; i++)
        fit.skips_resent |= !anchors[i].was_resent;
    find_direction(&fit, sends);
    for (size_t i = 0; i < count; i++)
        narrow(&all, &fit, &anchors[i]);

    bool is_right_already = has_both_directions(&all) && all.least <= 0 && all.most >= 0;
    /* No one offset will do. */
    if (all.least > all.most)
        follow_drift(map, &fit);
    if (!map->count && !is_right_already)
        add_knot(map, &all);
    return true;
}
