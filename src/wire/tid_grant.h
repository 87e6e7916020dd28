/* The payload with which the receiver of TID data tells the sender what to send. docs/protocol.md specifies it. */
#pragma once

#include "wire/packet.h"

enum { TID_GRANT_SIZE = 32 };

/*
 * A sink's message to a source, which names the packets of one segment that it may send. A repeated grant requests what
 * was lost, and one that wants nothing is a probe. The source serves grants in order and echoes their serials, so data
 * for a later one proves that the rest of an earlier one is lost. `psn`, `flow_psn` and `flow_qp` travel in the
 * headers.
 */
struct tid_grant {
    uint64_t wanted; /* a bit for each packet of the segment */
    uint32_t psn;    /* of the request */
    uint32_t offset, length;
    uint32_t serial, flow_psn, flow_qp;
    uint32_t finished_psn; /* of the newest transfer that is wholly in place */
    uint16_t token;
    bool repeated;
    bool behind; /* an earlier transfer is unfinished, so an error in this one cannot be reported yet */
    bool stuck;  /* repeated grants have long brought no data, so this one is no sign of progress */
};

void tid_grant_build(uint8_t out[TID_GRANT_SIZE], const struct tid_grant *grant);

/* False if the packet carries no grant, or its payload is not at hand. */
bool tid_grant_parse(struct tid_grant *grant, const struct packet *packet);
