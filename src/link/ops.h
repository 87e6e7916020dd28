/* What a link gives to link.c, and what it may call in return. link.h states the locking. */
#pragma once

#include <poll.h>

#include "fabric/control_socket.h"
#include "fabric/fabric.h"
#include "link/event_slots.h"
#include "link/fault/fault.h"
#include "link/port.h"
#include "transport/qp.h"
#include "wire/short_packet.h"

struct ack_record;
struct links;

enum { LINK_MAX_LINKS = 2 };

/* Threads that send on different TX queues fill different batches. A QP keeps to one queue, which keeps its order. */
enum { LINK_TX_QUEUES = 8 };

/* A link embeds this in its own state. links_add fills it in. */
struct link {
    const struct link_ops *ops;
    struct links *links;
    int descriptors; /* how many it listed for the latest sleep */
};

/* A link's way to one destination, such as a socket or a ring. The link embeds it, and never frees it. */
struct link_channel {
    struct link *link;
};

enum fault_stream { STREAM_REQUESTS, STREAM_RESPONSES, STREAM_ARRIVALS, FAULT_STREAMS };

/* What the faults in force have done with a QP's packets. */
struct fault_draws {
    struct fault_history streams[FAULT_STREAMS];
    uint32_t generation;
};

/* The way to one process. Its owner's lock covers it. All zero, it leads nowhere. */
struct link_route {
    struct links *links;
    /* In order of preference, and then NULL. Packets take the first that is connected. */
    struct link_channel *channels[LINK_MAX_LINKS];
    uint64_t position;    /* for a shared link: the end of what was last sent on this route */
    uint8_t shard;        /* of the destination QP */
    uint8_t ack_interest; /* for a shared link: that of all the requests since the last ACK */
    uint8_t tx_queue;
    enum { ACK_NOT_HELD, ACK_TO_BE_HELD, ACK_HELD } ack_state;
    uint8_t ack[ACK_SIZE];

    /* For header prediction: what the link has worked out for the connection. */
    struct {
        void *writer;
        uint32_t prefix;
    } predicted;

    /* For link_record_ack. These also need the lock of the QP's shard to change. */
    bool ack_is_urgent; /* nobody is sure to send it if the process dies, so it must not wait for a reply */
    struct ack_record *broker_record;
    struct {
        _Atomic uint32_t *word; /* in a ring that may have gone */
        uint32_t value;
    } ring_record;

    /* For the fault stage. */
    uint8_t forced;                 /* the faults that the QP's next NAK is due to */
    uint32_t qp_number, qp_ordinal; /* the process's first QP is 1; the connection manager's is 0 */
    struct fault_draws draws;
};

struct arrival {
    struct path path;
    struct packet packet; /* a packet or a run; its payload lasts until the receiver returns */
    struct port *port;
    bool known_opcode;

    /* For a capture. */
    const struct datagram *datagram; /* NULL from a shared link, which has the other two instead */
    bool recorded, damaged;
};

/* A short packet that a shared link has yet to consume. */
struct short_arrival {
    struct short_packet packet;
    uint8_t mtu_and_format; /* as link_mtu_and_format */
    const struct short_source *source;
};

/* Where short packets come from. */
struct short_source {
    uint64_t id;      /* never 0, and never used again */
    struct path path; /* only its addresses count */
    struct port *port;
};

static inline uint8_t link_mtu_and_format(uint32_t mtu, enum link_format format)
{
    return (uint8_t)(format << 4 | (mtu ? (unsigned)__builtin_ctz(mtu) : 0));
}

/* How far a walk through one shard's packets has come. All but `shard` is zero to begin with. */
struct link_cursor {
    unsigned shard, taken;
    void *at;
    /* The packet that has been peeked at. Its bytes may be changing, so the opcode is only what to expect. */
    const uint8_t *bytes;
    uint32_t size;
    uint8_t opcode;
};

/* One packet that has been through the fault stage. */
struct staged_packet {
    const struct path *path;
    const struct packet *packet;
    struct span payload;
    const struct datagram *datagram; /* its frame, with both marks applied; NULL for a shared link */
    bool recorded, damaged;
};

enum { LINK_NOT_CONNECTED = -2 };

/* Only `find_channel`, `capacity` and `send` are required. An operation without a comment is as link_NAME in link.h. */
struct link_ops {
    /* It carries whole runs, loses nothing and pushes back by itself, as shared memory does. */
    bool shared;

    /* Also called for an address that it has already, whose interface may have changed. */
    int (*add_address)(struct link *link, struct port *port, const struct gid *address, unsigned scope);
    int (*join_group)(struct link *link, struct port *port, const struct gid *group, unsigned scope);
    void (*leave_group)(struct link *link, struct port *port, const struct gid *group);
    void (*move_groups)(struct link *link, struct port *port, unsigned scope);
    bool (*prepare)(struct link *link, const struct path *path, unsigned scope);

    /* NULL if this link does not serve the path. Any thread may call it, for every UD packet. */
    struct link_channel *(*find_channel)(struct link *link, const struct path *path, uint8_t slot);
    /* Without it, a channel is always connected. The last link's must be. */
    bool (*is_connected)(const struct link_channel *channel);
    uint32_t (*capacity)(const struct link_channel *channel);

    /*
     * As link_send, or LINK_NOT_CONNECTED to leave the run to the next link. The peer should get the route's held ACK
     * first (link_take_held_ack). A link that leaves packets in a batch calls link_note_unflushed.
     */
    int (*send)(struct link_channel *channel, struct link_route *route, const struct path *path,
                const struct packet *run, const struct span *payload);
    /* Sends the batches of the TX queues in the mask, and returns whether there were any. `limit` may be NULL. */
    bool (*flush)(struct link *link, unsigned tx_queues, const struct timespec *limit);

    /* For header prediction, on a shared link. The first is optional, and the second is false if it has sent nothing.
     */
    void (*prepare_predicted)(struct link_channel *channel, struct link_route *route, const struct qp *qp);
    bool (*send_predicted)(struct link_channel *channel, struct link_route *route, const struct qp *qp,
                           const struct short_packet *packet);
    /* These need only the shard's lock. A walk is bounded, and a packet that is not consumed is left to `receive`. */
    bool (*peek)(struct link *link, struct link_cursor *cursor);
    bool (*parse)(const struct link_cursor *cursor, uint8_t opcode, struct short_arrival *arrival);
    void (*consume)(struct link_cursor *cursor);
    unsigned (*receive_shard)(struct link *link, unsigned shard, bool *needs_worker, uint64_t now);

    /*
     * For the fault stage, which records a packet between these two calls. The first says whether the packet is sure to
     * be taken; without it, that is assumed. The second is false if the link is full; without it, `send` is used and a
     * damaged packet is lost.
     */
    bool (*admit_staged)(struct link_channel *channel, const struct packet *packet);
    bool (*send_staged)(struct link_channel *channel, struct link_route *route, const struct staged_packet *staged);

    enum silence_cause (*explain_silence)(struct link_channel *channel, const struct link_route *route,
                                          const struct path *path, uint8_t slot, uint64_t heard_at, uint64_t now);
    /* Gives runs to `links->receiver`, or frames to link_receive_frame. */
    unsigned (*receive)(struct link *link, uint64_t now);
    unsigned (*drain)(struct link *link, uint64_t now);
    void (*pause)(struct link *link, uint32_t qp_number, bool paused);
    /* These two return false to leave it to the next link. */
    bool (*prepare_ack)(struct link *link, struct link_route *route, const struct qp *qp);
    bool (*record_ack)(struct link *link, struct link_route *route, const struct qp *qp, uint32_t psn,
                       const struct packet *extension_ack);
    void (*forget_ack)(struct link *link, struct link_route *route);
    bool (*take_recorded_ack)(struct link_channel *channel, uint32_t qp_number, uint32_t *psn);
    void (*offer_events)(struct link *link, uint32_t qp_number, struct event_slot *const slots[2]);
    bool (*is_polled)(struct link *link, uint64_t now);
    uint64_t (*tidy)(struct link *link, uint64_t now);
    int (*prepare_sleep)(struct link *link, struct pollfd *fds, bool listening, uint64_t until);
    void (*wake)(struct link *link, const struct pollfd *fds, int count, uint64_t now);

    /* The one request on the control socket that `serve` takes. */
    enum control_request request;
    void (*serve)(struct link *link, int connection, const void *body, size_t size, int passed);

    /* The child never uses the link again. */
    void (*before_fork)(struct link *link);
    void (*after_fork_in_parent)(struct link *link);
};

/* Receiver. Checks a frame and gives it to the receiver. Corrects the IP ID. */
void link_receive_frame(struct links *links, struct port *port, struct datagram *datagram, uint64_t now);

/* Parses the route's held ACK into `ack` and returns that, or NULL if none is held. The caller must send it. */
const struct packet *link_take_held_ack(struct link_route *route, struct packet *ack);

/* Call it after leaving packets in a TX queue's batch, so that this thread's link_flush sends them. */
void link_note_unflushed(struct links *links, unsigned tx_queue);

/* The path as a packet's IP header shows it. */
struct path link_wire_path(const struct path *path, const struct packet *packet);

/* The rest of the headers of the frame at `index` in a GSO batch. A frame that travels alone has index 0. */
struct udp_fields link_udp_fields(unsigned index);
