#include "cli/trace/copies.h"

#include "base/util.h"
#include "wire/crc32.h"

static uint64_t fingerprint_of(const struct sighting *sighting)
{
    const struct packet *packet = &sighting->packet;
    const struct path *path = &sighting->path;
    uint64_t state = crc32_update(0, path, offsetof(struct path, flow_label)) | (uint64_t)path->source_lid << 32 |
                     (uint64_t)path->destination_lid << 48;

    state = random_next(&state) ^ ((uint64_t)packet_qpn(packet) << 40 | (uint64_t)packet->psn << 8 | packet->opcode);
    state =
        random_next(&state) ^ ((uint64_t)packet->source_qp << 40 | (uint64_t)packet->syndrome << 32 | sighting->size);
    return random_next(&state);
}

bool copies_check(struct copies *copies, const struct sighting *sighting)
{
    uint64_t fingerprint = fingerprint_of(sighting), vantage = sighting->envelope->vantage;
    struct original *set = copies->sets[fingerprint % COPY_SETS], *choice = set;

    for (size_t way = 1; way < COPY_WAYS && choice->fingerprint != fingerprint; way++)
        if (set[way].fingerprint == fingerprint || set[way].record < choice->record)
            choice = &set[way];
    /* A resend may have a new IP ID and a copy never does, but a socket cannot see the ID and so records 0. */
    uint16_t ip_id = (uint16_t)(sighting->envelope->udp.ip_id + sighting->part);
    bool is_new_datagram = ip_id && choice->ip_id && ip_id != choice->ip_id;
    if (choice->fingerprint == fingerprint && choice->vantage != vantage && !is_new_datagram)
        return true;
    *choice = (struct original){fingerprint, vantage, sighting->record, ip_id};
    return false;
}
