/*
 * --pcap: records what this process sends, and what it receives unless the sender has put that in the same file.
 * A sender can tell which file its peer writes, and then marks its packets. Thread-safe, except where it says.
 */
#pragma once

#include "link/link.h"

/* The mark on UDP: the reserved bit beside OPFN's, which the ICRC does not cover. It is left out of the file. */
enum { BTH_VARIANT_BYTE = 4, BTH_RECORDED = 2 };

/* These three need the control lock. A failure gives one warning, and the process goes on without a capture. */
void recorder_start(void);
void recorder_add_address(const struct gid *address);
void recorder_forget(void);

bool recorder_is_on(void);

/* Whether the process that owns a QP writes to the same file. */
bool recorder_is_shared_with(const struct gid *address, uint32_t qp_number);

/* The PSN for a CM message, which QP 1 ignores. Its receiver is not known beforehand, so this names the file instead.
 */
uint32_t recorder_tag(void);

/* `comment` may be NULL. */
void recorder_sent(const struct datagram *datagram, const char *comment);
void recorder_received(const struct datagram *datagram);

/* Either link's arrival. A run from shared memory is written as the packets that UDP would have carried. */
void recorder_arrived(const struct arrival *arrival);
