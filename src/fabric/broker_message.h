/*
 * What a client and the broker say to each other. Requests and replies travel on the client's connection, where
 * nothing is lost. Datagrams have a channel of their own, so that a flood of them delays no reply.
 */
#pragma once

#include <errno.h>

#include "base/util.h"
#include "cm/ports.h"
#include "cm/record.h"
#include "wire/icrc.h"

/* Raise it with any change to what processes of one fabric share, unless the others can ignore that change. */
enum { BROKER_VERSION = 2 };

enum { FIRST_SLOT = 1, LAST_SLOT = 254 };

#define BROKER_NAME "broker"

/* Names the port and the network namespace, in the processes that `uroce run` has reserved their broker for. */
#define RESERVATION_VARIABLE "UROCE_RESERVED_BROKER"

/*
 * Socket names that a client holds, for a new broker to see even if the client is stopped: one for its slot, and one
 * for each slot, port space and port that it listens on.
 */
#define SLOT_NAME_FORMAT "slot.%u"
#define LISTENER_NAME_FORMAT "slot.%u/listener.%u.%u"
enum { CLAIM_NAME_SIZE = 64 };

enum broker_request {
    /* These are answered with the same message, changed as noted. EAGAIN means that the broker is recovering. */
    BROKER_JOIN,         /* gives `slot`, and a descriptor that keeps the slot taken for as long as it is open */
    BROKER_REJOIN,       /* claims `slot`, which an earlier broker gave out */
    BROKER_OPEN_CHANNEL, /* gives the descriptor for datagrams */
    BROKER_GET_STORE,    /* gives the descriptor that keeps the sockets of `address` open */
    BROKER_GET_SOCKET,   /* gives the slot's socket for `address` */
    BROKER_BIND,         /* makes or replaces `binding`; a port of 0 is filled in */
    BROKER_SYNC,         /* its answer shows that earlier requests are done, and earlier datagrams passed on */

    /* These are not answered. */
    BROKER_RESTORE_STORE, /* carries the store of `address` */
    BROKER_RESTORED,      /* ends what a client gives back after BROKER_REJOIN */
    BROKER_UNBIND,        /* drops the binding with the handle of `binding` */
    BROKER_SET_RECORD,    /* makes or replaces `record`, or drops it if it has no messages to send */
    BROKER_KEEP_CAPTURE,  /* carries the capture file, to be mended when the client has gone */
    BROKER_RESERVE,       /* carries the pidfd of a process to stay for (broker/reservation.h) */
    BROKER_KEEP_ACKS,     /* carries the file of owed ACKs (fabric/ack_record.h) */
};

/* The answer to a client whose first request names another `group` than the broker's. */
enum { BROKER_OTHER_GROUP = EKEYREJECTED };

struct scoped_address {
    struct gid gid;
    uint32_t scope; /* 0 unless the address is link-local */
};

struct broker_message {
    uint32_t version; /* first in every version; a reply has the broker's */
    uint32_t request;
    uint32_t sequence;
    int32_t error;
    union {
        struct {
            uint32_t slot;
            uint32_t group;       /* one more than the id of --group, so 0 without it */
            uint32_t checks_icrc; /* the client checks CM messages itself, which the first release did not */
        };
        struct scoped_address address;
        struct cm_binding binding;
        struct cm_record record;
    };
};

/* Sent only as far as the end of the frame. */
struct broker_datagram {
    struct gid source, destination;
    struct udp_fields udp;
    uint8_t traffic_class, hop_limit;
    uint32_t flow_label;
    uint32_t listener; /* for a connection request: the handle of the binding that it matches, or 0 */
    uint8_t frame[MAX_FRAME_SIZE];
};

enum { BROKER_DATAGRAM_HEAD = offsetof(struct broker_datagram, frame) };

static inline bool scoped_address_equal(const struct scoped_address *a, const struct scoped_address *b)
{
    return gid_equal(&a->gid, &b->gid) && a->scope == b->scope;
}

static inline struct path broker_datagram_path(const struct broker_datagram *datagram)
{
    return (struct path){.source = datagram->source,
                         .destination = datagram->destination,
                         .flow_label = datagram->flow_label,
                         .traffic_class = datagram->traffic_class,
                         .hop_limit = datagram->hop_limit};
}
