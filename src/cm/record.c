#include "cm/record.h"

#include "base/bytes.h"
#include "base/table.h"
#include "cm/answers.h"

struct cm_message cm_will_message(const struct cm_will *will, enum will_duty duty)
{
    /* A REJ that cannot name the peer's ID is matched by its GUID, and only with REJECT_TIMEOUT. */
    return (struct cm_message){.type = duty == WILL_DISCONNECT ? CM_DREQ : CM_REJ,
                               .transaction_id = (uint64_t)will->local_id << 32 | duty,
                               .local_id = will->local_id,
                               .remote_id = will->remote_id,
                               .qpn = will->remote_qpn,
                               .guid = will->guid,
                               .subject = will->duties & WILL_PASSIVE ? SUBJECT_REQ : SUBJECT_OTHER,
                               .status =
                                   will->remote_id || will->duties & WILL_PASSIVE ? REJECT_CONSUMER : REJECT_TIMEOUT};
}

struct cm_will cm_will_of_peer(const struct cm_will *will)
{
    return (struct cm_will){.path = cm_reverse_path(&will->path),
                            .local_id = will->remote_id,
                            .remote_id = will->local_id,
                            .local_qpn = will->remote_qpn,
                            .remote_qpn = will->local_qpn,
                            .duties = will->duties ^ WILL_PASSIVE};
}

uint64_t cm_peer_key(const struct gid *peer, uint32_t number)
{
    return table_key_add(table_key_add(get_le64(peer->raw), get_le64(peer->raw + 8)), number);
}
