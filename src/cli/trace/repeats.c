#include "cli/trace/repeats.h"

#include "base/util.h"

/* A process records a packet when it reads it, which may be long after it was sent. */
#define MAX_TRANSIT ((int64_t)MILLISECONDS(10000))

/* Keeps a flood of equal packets, such as CNPs, from taking quadratic time. */
enum { MAX_CANDIDATES = 256 };

static bool claim(struct transmission *transmission, unsigned file)
{
    uint64_t *word = &transmission->files[file / 64], bit = 1ULL << file % 64;
    bool was_free = !(*word & bit);

    *word |= bit;
    return was_free;
}

bool repeats_check(struct repeats *repeats, const struct clocks *clocks, const struct sighting *sighting,
                   const struct identity *identity, uint8_t **reported)
{
    uint64_t *newest = &repeats->newest[identity->fingerprint % MAX_TRANSMISSIONS], number = *newest;
    uint16_t file = sighting->frame.file - 1;

    for (unsigned left = MAX_CANDIDATES; left && number && number + MAX_TRANSMISSIONS > repeats->count; left--) {
        struct transmission *earlier = &repeats->transmissions[number % MAX_TRANSMISSIONS];
        if (sighting->time - earlier->time > MAX_TRANSIT)
            break;
        if (identities_agree(&earlier->identity, identity) && clocks_overlap(clocks, earlier->first_file, file) &&
            claim(earlier, file)) {
            *reported = &earlier->reported;
            return true;
        }
        number = earlier->older;
    }

    struct transmission *added = &repeats->transmissions[++repeats->count % MAX_TRANSMISSIONS];
    *added = (struct transmission){.identity = *identity, .older = *newest, .time = sighting->time, .first_file = file};
    claim(added, file);
    *newest = repeats->count;
    *reported = &added->reported;
    return false;
}
