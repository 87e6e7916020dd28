/* The UDP link. link.h states the locking. */
#pragma once

#include "link/link.h"
#include "link/udp/socket_buffer.h"

struct udp_socket {
    /* These three change when the interface is made anew. A sender that sees only some changes loses a packet. */
    _Atomic int fd;           /* -1 in a free entry */
    _Atomic int interface_fd; /* sends through an IPv6 address's own interface; -1 if `fd` does */
    _Atomic unsigned scope;
    struct gid address;
    unsigned device;
    struct send_buffer send_buffer;
    uint32_t buffer_size;  /* as the kernel accounts it */
    _Atomic bool segments; /* UDP_SEGMENT works */
    bool merges;           /* so does UDP_GRO */
    bool receives;         /* otherwise the broker reads it, and passes packets on */
    _Atomic bool has_sent; /* so an answer is to be expected */
    _Atomic uint64_t paced_until;
    uint64_t polled_until; /* the receiver's */
};

/* udp_socket.c */

/* The socket of a local address, or NULL. Lock-free. */
struct udp_socket *udp_find(const struct gid *address);
/* Entries below the count are initialised, though some may be free. */
struct udp_socket *udp_sockets(unsigned *count);
uint32_t udp_capacity(const struct udp_socket *socket);
void udp_forget_sockets(void);

/* udp_send.c */

/* `ack` may be NULL. The peer takes it before the run. */
int udp_send(struct udp_socket *socket, unsigned lane, const struct path *path, const struct packet *run,
             const struct span *payload, const struct packet *ack);
void udp_forget_batches(void);

/* The path as a packet's IP header will show it, and the rest of that header for a frame that travels alone. */
struct path udp_path(const struct path *path, const struct packet *packet);
struct udp_fields udp_lone_fields(void);

/* Sends a frame that the caller has built from those. Ask first, since the socket may be full and UC and UD are paced.
 */
bool udp_may_send(struct udp_socket *socket, const struct packet *packet);
void udp_send_frame(struct udp_socket *socket, unsigned lane, const struct datagram *datagram);

/* udp_receive.c */

void udp_start(uint8_t slot, link_receiver *receiver);
unsigned udp_receive(uint64_t now);
/* Whether we have been behind with reading for a while, as on a machine with far more busy threads than cores. */
bool udp_has_backlog(uint64_t now);
/* The sockets that udp_receive will have stopped looking at by `until`. */
int udp_list_descriptors(struct pollfd *fds, uint64_t until);
void udp_wake(const struct pollfd *fds, int count, uint64_t now);
