#include "cm/record.h"

#include "base/bytes.h"
#include "base/table.h"
#include "cm/answers.h"

struct cm_message cm_record_message(const struct cm_record *record, enum record_flag flag)
{
    /* A REJ that cannot name the peer's ID is matched by its GUID, and only with REJECT_TIMEOUT. */
    return (struct cm_message){.type = flag == RECORD_DISCONNECT ? CM_DREQ : CM_REJ,
                               .transaction_id = (uint64_t)record->local_id << 32 | flag,
                               .local_id = record->local_id,
                               .remote_id = record->remote_id,
                               .qpn = record->remote_qpn,
                               .guid = record->guid,
                               .subject = record->flags & RECORD_PASSIVE ? SUBJECT_REQ : SUBJECT_OTHER,
                               .status = record->remote_id || record->flags & RECORD_PASSIVE ? REJECT_CONSUMER
                                                                                             : REJECT_TIMEOUT};
}

struct cm_record cm_record_of_peer(const struct cm_record *record)
{
    return (struct cm_record){.path = cm_reverse_path(&record->path),
                              .local_id = record->remote_id,
                              .remote_id = record->local_id,
                              .local_qpn = record->remote_qpn,
                              .remote_qpn = record->local_qpn,
                              .flags = record->flags ^ RECORD_PASSIVE};
}

uint64_t cm_peer_key(const struct gid *peer, uint32_t number)
{
    return table_key_add(table_key_add(get_le64(peer->raw), get_le64(peer->raw + 8)), number);
}
