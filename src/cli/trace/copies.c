#include "cli/trace/copies.h"

static bool is_of(const struct original *original, const struct identity *identity, uint16_t file)
{
    return original->identity.fingerprint == identity->fingerprint && original->file == file;
}

bool copies_check(struct copies *copies, const struct sighting *sighting, const struct identity *identity,
                  uint8_t **reported)
{
    uint64_t vantage = sighting->envelope->vantage;
    uint16_t file = sighting->frame.file;
    struct original *set = copies->sets[(identity->fingerprint + file) % COPY_SETS], *choice = set;

    for (size_t way = 1; way < COPY_WAYS && !is_of(choice, identity, file); way++)
        if (is_of(&set[way], identity, file) || set[way].record < choice->record)
            choice = &set[way];
    *reported = &choice->reported;
    if (choice->file == file && choice->vantage != vantage && identities_agree(&choice->identity, identity))
        return true;
    *choice = (struct original){*identity, vantage, sighting->record, file, 0};
    return false;
}
