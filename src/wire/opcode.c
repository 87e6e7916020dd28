#include "wire/opcode.h"

#define SIZE_IF(traits, trait, size) ((traits) & (trait) ? (size) : 0)
#define PLAIN_SIZE(t)                                                                                                  \
    (SIZE_IF(t, HAS_DETH, 8) + SIZE_IF(t, HAS_XRCETH, 4) + SIZE_IF(t, HAS_FETH, 4) + SIZE_IF(t, HAS_RETH, 16) +        \
     SIZE_IF(t, HAS_ATOMIC_ETH, 28) + SIZE_IF(t, HAS_AETH, 4) + SIZE_IF(t, HAS_ATOMIC_ACK_ETH, 8) +                    \
     SIZE_IF(t, HAS_IMMEDIATE, 4) + SIZE_IF(t, HAS_IETH, 4) + SIZE_IF(t, HAS_CNP_RESERVED, 16))
#define ENTRY(opcode, name, operation, t)                                                                              \
    [opcode] = {name, t, OPERATION_##operation, 12 + ((t)&HAS_KDETH ? 36 : PLAIN_SIZE(t))}
#define ROW(service, code, operation, t) ENTRY(SERVICE_##service | OPCODE_##code, #service "_" #code, operation, t)
#define TID(code, t) ENTRY(OPCODE_TID_##code, "TID_" #code, TID, HAS_KDETH | (t))

enum {
    FIRST = HAS_PAYLOAD | STARTS_MESSAGE,
    MIDDLE = HAS_PAYLOAD,
    LAST = HAS_PAYLOAD | ENDS_MESSAGE,
    ONLY = FIRST | LAST,
    BARE = STARTS_MESSAGE | ENDS_MESSAGE,
};

/* `extra` is the header that the service puts in every request. */
// clang-format off
#define CONNECTED_ROWS(service, extra) \
    ROW(service, SEND_FIRST,           SEND,  (extra) | FIRST), \
    ROW(service, SEND_MIDDLE,          SEND,  (extra) | MIDDLE), \
    ROW(service, SEND_LAST,            SEND,  (extra) | LAST), \
    ROW(service, SEND_LAST_IMMEDIATE,  SEND,  (extra) | LAST | HAS_IMMEDIATE), \
    ROW(service, SEND_ONLY,            SEND,  (extra) | ONLY), \
    ROW(service, SEND_ONLY_IMMEDIATE,  SEND,  (extra) | ONLY | HAS_IMMEDIATE), \
    ROW(service, WRITE_FIRST,          WRITE, (extra) | FIRST | HAS_RETH), \
    ROW(service, WRITE_MIDDLE,         WRITE, (extra) | MIDDLE), \
    ROW(service, WRITE_LAST,           WRITE, (extra) | LAST), \
    ROW(service, WRITE_LAST_IMMEDIATE, WRITE, (extra) | LAST | HAS_IMMEDIATE), \
    ROW(service, WRITE_ONLY,           WRITE, (extra) | ONLY | HAS_RETH), \
    ROW(service, WRITE_ONLY_IMMEDIATE, WRITE, (extra) | ONLY | HAS_RETH | HAS_IMMEDIATE)

#define RELIABLE_ROWS(service, extra) \
    CONNECTED_ROWS(service, extra), \
    ROW(service, READ_REQUEST,         READ,               (extra) | BARE | HAS_RETH), \
    ROW(service, READ_RESPONSE_FIRST,  READ_RESPONSE,      IS_RESPONSE | FIRST | HAS_AETH), \
    ROW(service, READ_RESPONSE_MIDDLE, READ_RESPONSE,      IS_RESPONSE | MIDDLE), \
    ROW(service, READ_RESPONSE_LAST,   READ_RESPONSE,      IS_RESPONSE | LAST | HAS_AETH), \
    ROW(service, READ_RESPONSE_ONLY,   READ_RESPONSE,      IS_RESPONSE | ONLY | HAS_AETH), \
    ROW(service, ACKNOWLEDGE,          ACKNOWLEDGE,        IS_RESPONSE | BARE | HAS_AETH), \
    ROW(service, ATOMIC_ACKNOWLEDGE,   ATOMIC_ACKNOWLEDGE, IS_RESPONSE | BARE | HAS_AETH | HAS_ATOMIC_ACK_ETH), \
    ROW(service, COMPARE_SWAP,         COMPARE_SWAP,       (extra) | BARE | HAS_ATOMIC_ETH), \
    ROW(service, FETCH_ADD,            FETCH_ADD,          (extra) | BARE | HAS_ATOMIC_ETH), \
    ROW(service, SEND_LAST_INVALIDATE, SEND,               (extra) | LAST | HAS_IETH), \
    ROW(service, SEND_ONLY_INVALIDATE, SEND,               (extra) | ONLY | HAS_IETH)
// clang-format on

const struct opcode_info opcode_table[256] = {
    RELIABLE_ROWS(RC, 0),
    ROW(RC, FLUSH, FLUSH, BARE | HAS_FETH | HAS_RETH),
    ROW(RC, ATOMIC_WRITE, ATOMIC_WRITE, ONLY | HAS_RETH),
    CONNECTED_ROWS(UC, 0),
    ROW(UD, SEND_ONLY, SEND, ONLY | HAS_DETH),
    ROW(UD, SEND_ONLY_IMMEDIATE, SEND, ONLY | HAS_DETH | HAS_IMMEDIATE),
    RELIABLE_ROWS(XRC, HAS_XRCETH),
    ENTRY(OPCODE_CNP_IB, "CNP", CNP, BARE),
    ENTRY(OPCODE_CNP_ROCE, "CNP", CNP, BARE | HAS_CNP_RESERVED),
    ENTRY(OPCODE_CREDIT_REQUEST, "CREDIT_REQUEST", UNKNOWN, ONLY),
    ENTRY(OPCODE_CREDIT, "CREDIT", UNKNOWN, ONLY),
    TID(WRITE_REQUEST, BARE | HAS_RETH),
    TID(WRITE_RESPONSE, IS_RESPONSE | ONLY | HAS_AETH),
    TID(WRITE_DATA, MIDDLE),
    TID(WRITE_DATA_LAST, LAST),
    TID(READ_REQUEST, ONLY | HAS_RETH),
    TID(READ_RESPONSE, IS_RESPONSE | MIDDLE | HAS_AETH),
    TID(RESYNC, BARE),
    TID(ACK, IS_RESPONSE | ONLY | HAS_AETH),
};

uint8_t opcode_of_part(uint8_t whole, bool keeps_start, bool keeps_end)
{
    const struct opcode_info *info = &opcode_table[whole];
    bool starts = keeps_start && info->traits & STARTS_MESSAGE;
    bool ends = keeps_end && info->traits & ENDS_MESSAGE;
    uint8_t service = whole & SERVICE_MASK;

    if (info->operation == OPERATION_TID)
        return whole == OPCODE_TID_WRITE_DATA_LAST && !ends ? OPCODE_TID_WRITE_DATA : whole;
    if (info->operation == OPERATION_READ_RESPONSE) {
        if (ends)
            return service | (starts ? OPCODE_READ_RESPONSE_ONLY : OPCODE_READ_RESPONSE_LAST);
        return service | (starts ? OPCODE_READ_RESPONSE_FIRST : OPCODE_READ_RESPONSE_MIDDLE);
    }

    /* SEND and WRITE number their six forms alike. */
    uint8_t first = service | (info->operation == OPERATION_WRITE ? OPCODE_WRITE_FIRST : OPCODE_SEND_FIRST);
    if (!ends)
        return first + (starts ? OPCODE_SEND_FIRST : OPCODE_SEND_MIDDLE);
    if (info->traits & HAS_IETH)
        return service | (starts ? OPCODE_SEND_ONLY_INVALIDATE : OPCODE_SEND_LAST_INVALIDATE);
    return first + (starts ? OPCODE_SEND_ONLY : OPCODE_SEND_LAST) + (info->traits & HAS_IMMEDIATE ? 1 : 0);
}
