#include "cli/trace/clocks.h"

#include <stdlib.h>

#include "base/util.h"
#include "cli/trace/clock_fit.h"
#include "wire/crc32.h"

/* Packets are sampled by their fingerprints, so that every file keeps the same ones. */
enum { MAX_CLOCK_SAMPLES = 1 << 18 };

/* A packet that is in many files, as a multicast one is, links each to only this many of the next. */
enum { MAX_PARTNERS = 4 };

struct clock_sample {
    struct identity identity;
    int64_t time;
    uint32_t ends; /* its two addresses, in either order */
    uint16_t file;
    bool is_reversed;
    uint32_t count; /* once sorted: of the samples of this packet in this file, of which only the last is kept */
};

/* The packets between two addresses that two files share. */
struct file_link {
    const struct anchor *anchors;
    size_t count;
};

struct file_clock {
    int64_t first, last; /* of its records; `first` is the larger if there are none */
    struct clock_map map;
    bool is_set, is_linked;
};

struct clocks {
    struct ports ports;
    unsigned file_count, current;
    struct file_clock files[MAX_FILES];
    bool overlap[MAX_FILES][MAX_FILES];
    uint64_t skipped_bits;
    size_t count;
    struct clock_sample samples[MAX_CLOCK_SAMPLES];
};

/* Wild times are limited, so that sums and differences cannot overflow. The limit is in the year 2116. */
static int64_t limited(uint64_t time)
{
    return (int64_t)MIN(time, (uint64_t)INT64_MAX / 2);
}

struct clocks *clocks_new(unsigned file_count, const struct ports *ports)
{
    struct clocks *clocks = calloc(1, sizeof *clocks);
    if (!clocks)
        return NULL;

    clocks->ports = *ports;
    clocks->file_count = file_count;
    for (unsigned file = 0; file < file_count; file++)
        clocks->files[file].first = INT64_MAX;
    return clocks;
}

void clocks_free(struct clocks *clocks)
{
    for (unsigned file = 0; clocks && file < clocks->file_count; file++)
        free(clocks->files[file].map.knots);
    free(clocks);
}

static void thin_samples(struct clocks *clocks)
{
    size_t kept = 0;

    clocks->skipped_bits = clocks->skipped_bits << 1 | 1;
    for (size_t i = 0; i < clocks->count; i++)
        if (!(clocks->samples[i].identity.fingerprint & clocks->skipped_bits))
            clocks->samples[kept++] = clocks->samples[i];
    clocks->count = kept;
}

static uint32_t hash_end(const struct gid *gid, uint16_t lid)
{
    return crc32_update(lid, gid, sizeof *gid);
}

static void sample_packet(void *context, struct sighting *sighting)
{
    struct clocks *clocks = context;
    const struct path *path = &sighting->path;
    struct identity identity = identity_of(sighting);

    while (clocks->count == MAX_CLOCK_SAMPLES && clocks->skipped_bits != UINT64_MAX)
        thin_samples(clocks);
    if (sighting->decoded < DECODED_BTH || identity.fingerprint & clocks->skipped_bits ||
        clocks->count == MAX_CLOCK_SAMPLES)
        return;
    uint32_t source = hash_end(&path->source, path->source_lid);
    uint32_t destination = hash_end(&path->destination, path->destination_lid);
    clocks->samples[clocks->count++] = (struct clock_sample){identity,
                                                             limited(sighting->envelope->time),
                                                             source + destination,
                                                             (uint16_t)clocks->current,
                                                             source > destination,
                                                             1};
}

void clocks_add(struct clocks *clocks, unsigned file, const struct record *record)
{
    struct file_clock *clock = &clocks->files[file];
    struct envelope envelope;
    enum carrier carrier = unwrap(&envelope, record);

    clock->first = MIN(clock->first, limited(envelope.time));
    clock->last = MAX(clock->last, limited(envelope.time));
    clocks->current = file;
    if (carries_rdma(&envelope, carrier, &clocks->ports))
        decode(&envelope, carrier, sample_packet, clocks);
}

#define ORDER_BY(a, b)                                                                                                 \
    if ((a) != (b))                                                                                                    \
    return (a) < (b) ? -1 : 1

static int compare_samples(const void *one, const void *other)
{
    const struct clock_sample *a = one, *b = other;

    ORDER_BY(a->identity.fingerprint, b->identity.fingerprint);
    ORDER_BY(a->file, b->file);
    ORDER_BY(a->time, b->time);
    return 0;
}

static int compare_links(const struct anchor *a, const struct anchor *b)
{
    ORDER_BY(a->files[0], b->files[0]);
    ORDER_BY(a->files[1], b->files[1]);
    ORDER_BY(a->ends, b->ends);
    return 0;
}

static int compare_anchors(const void *one, const void *other)
{
    const struct anchor *a = one, *b = other;

    ORDER_BY(compare_links(a, b), 0);
    ORDER_BY(a->times[0], b->times[0]);
    return 0;
}

/* Of a packet that was resent, the last is the one that both files are likeliest to have. */
static void keep_last_of_each(struct clocks *clocks)
{
    struct clock_sample *samples = clocks->samples;
    size_t kept = 0;

    qsort(samples, clocks->count, sizeof *samples, compare_samples);
    for (size_t i = 0; i < clocks->count; i++) {
        if (kept && samples[kept - 1].identity.fingerprint == samples[i].identity.fingerprint &&
            samples[kept - 1].file == samples[i].file)
            samples[i].count += samples[--kept].count;
        samples[kept++] = samples[i];
    }
    clocks->count = kept;
}

static size_t find_anchors(const struct clocks *clocks, struct anchor *anchors)
{
    const struct clock_sample *end = clocks->samples + clocks->count;
    size_t count = 0;

    for (const struct clock_sample *a = clocks->samples; a < end; a++)
        for (const struct clock_sample *b = a + 1; b < end && b - a <= MAX_PARTNERS; b++)
            if (identities_agree(&a->identity, &b->identity))
                anchors[count++] = (struct anchor){.times = {a->time, b->time},
                                                   .ends = a->ends,
                                                   .files = {a->file, b->file},
                                                   .is_reversed = a->is_reversed,
                                                   .was_resent = a->count > 1 || b->count > 1};
    qsort(anchors, count, sizeof *anchors, compare_anchors);
    return count;
}

struct traffic {
    size_t distinct, all;
};

static struct traffic traffic_between(const struct clocks *clocks, unsigned file, uint32_t ends)
{
    struct traffic traffic = {0};

    for (const struct clock_sample *sample = clocks->samples; sample < clocks->samples + clocks->count; sample++) {
        if (sample->file == file && sample->ends == ends) {
            traffic.distinct++;
            traffic.all += sample->count;
        }
    }
    return traffic;
}

static bool times_overlap(const struct clocks *clocks, unsigned one, unsigned other)
{
    const struct file_clock *a = &clocks->files[one], *b = &clocks->files[other];

    if (a->first > a->last || b->first > b->last)
        return false;
    return a->first - clock_map_offset(&a->map, a->first) < b->last - clock_map_offset(&b->map, b->last) &&
           b->first - clock_map_offset(&b->map, b->first) < a->last - clock_map_offset(&a->map, a->last);
}

/*
 * Files whose times do not meet are either from hosts whose clocks are far apart, or one after the other. In the second
 * case they share only what was resent as the file changed, which is a small part of them and has few answers.
 */
static bool is_believable(const struct clocks *clocks, const struct file_link *link)
{
    enum { FEW_ANSWERS = 8 };
    const struct anchor *first = link->anchors;
    size_t reversed = 0;

    for (size_t i = 0; i < link->count; i++)
        reversed += link->anchors[i].is_reversed;
    if (times_overlap(clocks, first->files[0], first->files[1]) || MIN(reversed, link->count - reversed) > FEW_ANSWERS)
        return true;
    return 2 * link->count > MIN(traffic_between(clocks, first->files[0], first->ends).distinct,
                                 traffic_between(clocks, first->files[1], first->ends).distinct);
}

/* Keeps the longest run of anchors for each pair of files. */
static size_t find_links(struct clocks *clocks, const struct anchor *anchors, size_t count, struct file_link *links)
{
    size_t found = 0, kept = 0;

    for (size_t start = 0, end = 0; start < count; start = end) {
        while (end < count && compare_links(&anchors[start], &anchors[end]) == 0)
            end++;
        if (!found || memcmp(links[found - 1].anchors->files, anchors[start].files, sizeof anchors->files) != 0)
            links[found++].count = 0;
        if (end - start > links[found - 1].count)
            links[found - 1] = (struct file_link){&anchors[start], end - start};
    }
    for (size_t i = 0; i < found; i++) {
        if (!is_believable(clocks, &links[i]))
            continue;
        const uint16_t *files = links[i].anchors->files;
        clocks->overlap[files[0]][files[1]] = clocks->overlap[files[1]][files[0]] = true;
        clocks->files[files[0]].is_linked = clocks->files[files[1]].is_linked = true;
        links[kept++] = links[i];
    }
    return kept;
}

/* The link with the most anchors between a clock that is set and one that is not, or NULL. */
static const struct file_link *best_link(const struct clocks *clocks, const struct file_link *links, size_t count)
{
    const struct file_link *best = NULL;

    for (const struct file_link *link = links; link < links + count; link++) {
        const uint16_t *files = link->anchors->files;
        if (clocks->files[files[0]].is_set != clocks->files[files[1]].is_set && (!best || link->count > best->count))
            best = link;
    }
    return best;
}

static bool set_by_link(struct clocks *clocks, const struct file_link *link)
{
    const struct anchor *first = link->anchors;
    unsigned side = clocks->files[first->files[0]].is_set;
    struct file_clock *clock = &clocks->files[first->files[side]];
    /* Packets are lost on the way and never gained, so the file that has more of them is nearer their sender. */
    bool sends = traffic_between(clocks, first->files[side], first->ends).all >
                 traffic_between(clocks, first->files[!side], first->ends).all;

    clock->is_set = true;
    return clock_fit(&clock->map, link->anchors, link->count, side, &clocks->files[first->files[!side]].map, sends);
}

static bool set_by_links(struct clocks *clocks, const struct file_link *links, size_t count)
{
    for (unsigned file = 0; file < clocks->file_count; file++) {
        clocks->files[file].is_set = true;
        for (const struct file_link *link; (link = best_link(clocks, links, count));)
            if (!set_by_link(clocks, link))
                return false;
    }
    for (unsigned one = 0; one < clocks->file_count; one++)
        for (unsigned other = 0; other < clocks->file_count; other++)
            clocks->overlap[one][other] |= times_overlap(clocks, one, other);
    return true;
}

bool clocks_set(struct clocks *clocks)
{
    keep_last_of_each(clocks);
    struct anchor *anchors = calloc(clocks->count * MAX_PARTNERS + 1, sizeof *anchors);
    struct file_link *links = calloc((size_t)clocks->file_count * clocks->file_count, sizeof *links);
    bool done = anchors && links &&
                set_by_links(clocks, links, find_links(clocks, anchors, find_anchors(clocks, anchors), links));

    free(anchors);
    free(links);
    return done;
}

int64_t clocks_offset(const struct clocks *clocks, unsigned file, uint64_t time)
{
    return clock_map_offset(&clocks->files[file].map, limited(time));
}

bool clocks_typical_offset(const struct clocks *clocks, unsigned file, int64_t *offset)
{
    const struct file_clock *clock = &clocks->files[file];

    *offset = clock->is_linked ? clock_map_offset(&clock->map, clock->first / 2 + clock->last / 2) : 0;
    return clock->is_linked;
}

bool clocks_overlap(const struct clocks *clocks, unsigned one, unsigned other)
{
    return clocks->overlap[one][other];
}
