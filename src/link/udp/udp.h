/* The UDP link. link.h states the locking, and ops.h the operations. */
#pragma once

#include <netinet/in.h>

#include "fabric/ack_record.h"
#include "link/link.h"
#include "link/udp/credit.h"
#include "link/udp/liveness.h"
#include "link/udp/socket_buffer.h"
#include "os/datagram.h"

enum {
    MAX_DATAGRAM = 65507,
    TX_DATAGRAMS = 16,
    /* A TX queue is sent as soon as it is worth a system call, so that the receiver works in parallel. */
    TX_FLUSH_BYTES = 32 << 10,
    TX_ACKS = 64,
    RX_DATAGRAMS = 4,
    RX_DATAGRAM_SIZE = 1 << 16,
};

struct udp_socket {
    struct link_channel channel;
    /* These three change when the interface is made anew. A sender that sees only some changes loses a packet. */
    _Atomic int fd;           /* -1 in a free entry */
    _Atomic int interface_fd; /* sends through an IPv6 address's own interface; -1 if `fd` does */
    _Atomic unsigned scope;
    struct gid address;
    struct port *port;
    struct send_buffer send_buffer;
    uint32_t buffer_size;  /* as the kernel accounts it */
    _Atomic bool has_gso;  /* UDP_SEGMENT works */
    bool has_gro;          /* so does UDP_GRO */
    bool receives;         /* otherwise the broker reads it, and passes packets on */
    _Atomic bool has_sent; /* so an answer is to be expected */
    _Atomic uint64_t paced_until;
    uint64_t polled_until; /* the receiver's */
};

/* Frames of one size, which the kernel takes as one datagram and segments. */
struct gso_batch {
    struct path path;
    uint32_t start, size, frame_size;
    uint8_t frames, slot;
    bool closed;
};

/* A response in a TX queue, whose QP owes no ACK once it has left. */
struct queued_ack {
    struct ack_record *record;
    uint32_t dest_qp, psn;
};

/* What one system call will send. */
struct tx_queue {
    _Alignas(64) struct lock lock;
    struct udp_socket *socket;
    int fd;                       /* of the socket's two */
    _Atomic unsigned batch_count; /* written under the lock; read without it to skip an empty queue */
    uint32_t used;
    uint32_t reserved, spent; /* of the socket's send buffer, until the batches are sent */
    unsigned ack_count;
    struct queued_ack acks[TX_ACKS];
    struct gso_batch batches[TX_DATAGRAMS];
    uint8_t bytes[TX_FLUSH_BYTES + MAX_DATAGRAM];
};

/* What the last system call brought. */
struct rx_batch {
    struct udp_socket *socket;
    unsigned count;
    struct mmsghdr messages[RX_DATAGRAMS];
    struct {
        struct sockaddr_in6 source;
        struct iovec bytes;
        _Alignas(struct cmsghdr) char control[3 * CMSG_SPACE(sizeof(int)) + DATAGRAM_INTERFACE_SPACE];
    } storage[RX_DATAGRAMS];
    _Alignas(64) uint8_t bytes[RX_DATAGRAMS][RX_DATAGRAM_SIZE];
    uint8_t run_payload[RX_DATAGRAM_SIZE];
};

/* Zero to begin with, but for the slot. */
struct udp_link {
    struct link link;
    uint8_t slot;
    /* Stored with release once an entry is complete. A local address keeps its entry for ever; a group does not. */
    _Atomic unsigned socket_count;
    struct udp_socket sockets[LINK_MAX_ADDRESSES];
    struct tx_queue tx_queues[LINK_TX_QUEUES];
    struct credit_accounts accounts;

    /* The receiver's. */
    uint64_t unread_since; /* 0 if the last round left the sockets empty */
    struct {
        uint32_t count; /* of all the sockets, as the kernel last gave it */
        uint64_t read_at, rose_at;
    } drops;
    struct liveness liveness;
    struct credit_grants grants;
    struct rx_batch rx;
};

static inline struct udp_link *udp_of(struct link *link)
{
    return CONTAINER_OF(link, struct udp_link, link);
}

static inline struct udp_socket *udp_socket_of(const struct link_channel *channel)
{
    return CONTAINER_OF(channel, struct udp_socket, channel);
}

/* Entries below this are initialised, though some may be free. */
static inline unsigned udp_socket_count(const struct udp_link *udp)
{
    return atomic_load_explicit(&udp->socket_count, memory_order_acquire);
}

/* udp.c */

extern const struct link_ops udp_ops;

/* NULL if there is no memory. */
struct udp_link *udp_new(uint8_t slot);

/* socket.c */

/* The socket of a local address, or NULL. Lock-free. */
struct udp_socket *udp_find(struct udp_link *udp, const struct gid *address);
int udp_add_address(struct link *link, struct port *port, const struct gid *address, unsigned scope);
int udp_join_group(struct link *link, struct port *port, const struct gid *group, unsigned scope);
void udp_leave_group(struct link *link, struct port *port, const struct gid *group);
void udp_move_groups(struct link *link, struct port *port, unsigned scope);

/* send.c */

int udp_send(struct link_channel *channel, struct link_route *route, const struct path *path, const struct packet *run,
             const struct span *payload);
bool udp_flush(struct link *link, unsigned tx_queues, const struct timespec *limit);
bool udp_admit_staged(struct link_channel *channel, const struct packet *packet);
bool udp_send_staged(struct link_channel *channel, struct link_route *route, const struct staged_packet *staged);

/* Puts packets in the route's TX queue, with the held ACK. As link_send, for the first `count` of the run. */
int udp_queue_run(struct udp_socket *socket, struct link_route *route, const struct path *path,
                  const struct packet *run, const struct span *payload, uint32_t count);
/* Sends a packet of the link's own at once, behind what is in a TX queue. It is lost if the send buffer is full. */
void udp_send_own(struct udp_socket *socket, unsigned tx_queue, const struct path *path, const struct packet *packet);

/* unreliable.c */

/* Whether a UC or UD packet from the fault stage may go now. */
bool udp_pace_staged(struct udp_socket *socket, const struct packet *packet);
int udp_send_unreliable(struct udp_socket *socket, struct link_route *route, const struct path *path,
                        const struct packet *run, const struct span *payload);
/* Takes a request for credit, or an answer. */
void udp_receive_credit(struct udp_socket *socket, const struct arrival *arrival, uint64_t now);
void udp_pause(struct link *link, uint32_t qp_number, bool paused);

/* owed_ack.c */

bool udp_prepare_ack(struct link *link, struct link_route *route, const struct qp *qp);
bool udp_record_ack(struct link *link, struct link_route *route, const struct qp *qp, uint32_t psn,
                    const struct packet *extension_ack);
void udp_forget_ack(struct link *link, struct link_route *route);
/* For a packet that has joined a locked queue. True if the queue must now be sent, after which comes the second. */
bool udp_note_response(struct tx_queue *queue, const struct link_route *route, const struct packet *packet);
void udp_note_responses_sent(struct tx_queue *queue);

/* merge.c */

/*
 * Delivers a frame, and as many as continue it within `size` bytes, as one run. Returns how many that was, or 0 if it
 * has left the frame alone. Corrects its IP ID.
 */
uint32_t udp_receive_run(struct udp_link *udp, struct datagram *first, uint32_t size, uint64_t now);

/* receive.c */

unsigned udp_receive(struct link *link, uint64_t now);
unsigned udp_drain(struct link *link, uint64_t now);
bool udp_is_polled(struct link *link, uint64_t now);
/* Whether we have been behind with reading for a while, as on a machine with far more busy threads than cores. */
bool udp_has_backlog(const struct udp_link *udp, uint64_t now);
/* Whether a socket has dropped packets lately for want of room. */
bool udp_has_overflowed(struct udp_link *udp, uint64_t now);
int udp_prepare_sleep(struct link *link, struct pollfd *fds, bool listening, uint64_t until);
void udp_wake(struct link *link, const struct pollfd *fds, int count, uint64_t now);
