/*
 * --pcap: records what this process sends, and what it receives unless the sender has put that in the same file.
 * A sender can tell which file its peer writes, and then marks its packets. Thread-safe, except where it says.
 */
#pragma once

#include "link/capture/pcapng.h"
#include "link/ops.h"

/* The mark on UDP: the reserved bit beside OPFN's, which the ICRC does not cover. It is left out of the file. */
enum { BTH_VARIANT_BYTE = 4, BTH_RECORDED = 2 };

/* Zero to begin with. */
struct recorder {
    struct pcapng file;
    _Atomic bool recording;
    bool tried;
};

/* These three need the control lock. A failure gives one warning, and the process goes on without a capture. */
void recorder_start(struct links *links);
void recorder_add_address(struct links *links, const struct gid *address);
void recorder_forget(struct links *links);

bool recorder_is_on(const struct links *links);

/* Whether the process that owns a QP writes to the same file. */
bool recorder_is_shared_with(const struct links *links, const struct gid *address, uint32_t qp_number);

/* The PSN for a CM message, which QP 1 ignores. Its receiver is not known beforehand, so this names the file instead.
 */
uint32_t recorder_tag(const struct links *links);

/* `comment` may be NULL. */
void recorder_sent(struct links *links, const struct datagram *datagram, const char *comment);
void recorder_received(struct links *links, const struct datagram *datagram);

/* Either link's arrival. A run from shared memory is written as the packets that UDP would have carried. */
void recorder_arrived(struct links *links, const struct arrival *arrival);
