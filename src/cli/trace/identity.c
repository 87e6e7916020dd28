#include "cli/trace/identity.h"

#include "base/util.h"
#include "wire/crc32.h"

static uint64_t fingerprint_of(const struct sighting *sighting)
{
    const struct packet *packet = &sighting->packet;
    const struct path *path = &sighting->path;
    uint64_t state = crc32_update(0, path, offsetof(struct path, flow_label)) | (uint64_t)path->source_lid << 32 |
                     (uint64_t)path->destination_lid << 48;

    state = random_next(&state) ^ ((uint64_t)packet_qpn(packet) << 40 | (uint64_t)packet->psn << 8 | packet->opcode);
    state = random_next(&state) ^ ((uint64_t)packet->source_qp << 40 | (uint64_t)packet->syndrome << 32);
    return random_next(&state);
}

struct identity identity_of(const struct sighting *sighting)
{
    /* What was cut short may be a whole GSO batch. A socket cannot see the IP ID, and so records 0. */
    return (struct identity){fingerprint_of(sighting), sighting->icrc_value, sighting->cut ? 0 : sighting->size,
                             (uint16_t)(sighting->envelope->udp.ip_id + sighting->part)};
}

static bool may_be_equal(uint32_t one, uint32_t other)
{
    return !one || !other || one == other;
}

bool identities_agree(const struct identity *one, const struct identity *other)
{
    return one->fingerprint == other->fingerprint && may_be_equal(one->icrc, other->icrc) &&
           may_be_equal(one->size, other->size) && may_be_equal(one->ip_id, other->ip_id);
}
