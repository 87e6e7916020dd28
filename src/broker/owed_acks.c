#include "broker/owed_acks.h"

#include <unistd.h>

#include "broker/router.h"
#include "fabric/ack_record.h"
#include "wire/aeth.h"

enum { RECORDS_PER_READ = 128 };

static bool read_ack(struct packet *ack, const struct ack_record *record)
{
    uint64_t owed = record->owed;
    uint8_t opcode = (uint8_t)(owed >> ACK_WORD_OPCODE_SHIFT);

    if (opcode == OPCODE_TID_ACK)
        return packet_parse(ack, record->headers, opcode_table[opcode].header_size) == PARSE_OK && !ack->length;
    *ack = (struct packet){.opcode = opcode,
                           .migrated = true,
                           .syndrome = SYNDROME_ACK | CREDITS_NOT_COUNTED,
                           .pkey = DEFAULT_PKEY,
                           .dest_qp = ack_word_qp(owed),
                           .psn = owed & PSN_MASK,
                           .msn = record->msn};
    return opcode_table[opcode].operation == OPERATION_ACKNOWLEDGE;
}

/* Each is sent once, as the process would have. A later copy could reach the peer's next connection. */
void owed_acks_send(int file)
{
    struct ack_record records[RECORDS_PER_READ];

    for (unsigned first = 0; file >= 0 && first < MAX_ACK_RECORDS; first += RECORDS_PER_READ) {
        if (pread(file, records, sizeof records, (off_t)(first * sizeof *records)) != sizeof records)
            return;
        for (const struct ack_record *record = records; record < records + RECORDS_PER_READ; record++) {
            struct packet ack;
            if (record->owed && router_can_send(&record->path) && read_ack(&ack, record))
                router_send_packet(&record->path, &ack);
        }
    }
}
