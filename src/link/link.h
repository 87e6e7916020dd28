/*
 * How packets travel: by UDP, or by shared memory to a process on this host. Sending is thread-safe. Functions marked
 * "receiver" need the caller's right to receive, which one thread holds at a time.
 */
#pragma once

#include <poll.h>

#include "fabric/fabric.h"
#include "link/fault/fault.h"
#include "transport/qp.h"

struct udp_socket;
struct shm_sender;

/* Threads that send on different lanes fill different batches. A QP keeps to one lane, which keeps its order. */
enum { LINK_LANES = 8 };

enum fault_stream { STREAM_REQUESTS, STREAM_RESPONSES, STREAM_ARRIVALS, FAULT_STREAMS };

/* What the faults in force have done with a QP's packets. */
struct fault_draws {
    struct fault_history streams[FAULT_STREAMS];
    uint32_t generation;
};

/* The way to one process. Both parts last as long as this process does. */
struct link_route {
    struct udp_socket *socket;
    struct shm_sender *shared; /* NULL if the destination is on another host; used only while it is connected */
    uint64_t position;         /* in the shared ring, behind what was last sent this way */
    uint8_t lane;
    enum { ACK_NOT_HELD, ACK_AWAITED, ACK_HELD } ack_state;
    uint8_t ack[ACK_SIZE];

    /* For stage.h. */
    uint8_t forced;                 /* the faults that the QP's next NAK is due to */
    uint32_t qp_number, qp_ordinal; /* the process's first QP is 1; the connection manager's is 0 */
    struct fault_draws draws;
};

struct arrival {
    struct path path;
    struct packet packet; /* its payload lasts until the receiver returns */
    unsigned device;
    bool known_opcode;

    /* For a capture. */
    const struct datagram *datagram; /* NULL from shared memory, which has the other two instead */
    bool recorded, damaged;
};

/* Returns false to be offered the same packet again later, which holds up those behind it. */
typedef bool link_receiver(struct arrival *arrival, uint64_t now);

/* These need the control lock and, once links are being polled, the right to receive. An int is 0 or an errno. */
void link_start(uint8_t slot, link_receiver *receiver);
int link_add_address(unsigned device, const struct gid *address, unsigned scope);
int link_join_group(unsigned device, const struct gid *group, unsigned scope);
void link_leave_group(unsigned device, const struct gid *group);
/* An interface that is made anew has another index and no members. Its addresses must also be added again. */
void link_move_groups(unsigned device, unsigned scope);

/*
 * Looks afresh at who is at the end of a path that is about to be used. Needs the same.
 * True if it took a new ring or a wake-up that a sleeping receiver was to see, so that the caller must wake it.
 */
bool link_prepare(const struct path *path, unsigned scope);

/* Fills in `socket` and `shared` for a prepared path. False if its source address has no socket. */
bool link_find_route(struct link_route *route, const struct path *path, uint32_t dest_qp);

bool link_is_shared(const struct link_route *route);

/* How many bytes may be on their way along this route without overflowing the receiver. */
uint32_t link_capacity(const struct link_route *route);

/* As transport_ops.emit. UDP packets wait in their lane's batch for link_flush. */
int link_send(struct link_route *route, const struct path *path, const struct packet *run, const struct span *payload);

/* The same, past faults and capture. */
int link_send_unstaged(struct link_route *route, const struct path *path, const struct packet *run,
                       const struct span *payload);

/* Between these two calls, an ACK waits to share a record or a datagram with the next packet. It still comes first. */
void link_hold_ack(struct link_route *route);
void link_release_ack(struct link_route *route, const struct path *path);

/* Sends the batches that this thread has added to. */
void link_flush(void);
bool link_has_unflushed(void);

/* Sends every thread's batches, and returns whether there were any. Waits for a lane until `limit` (real time), if
 * given. */
bool link_flush_all(const struct timespec *limit);

/* Receiver. As transport_ops.peer_is_behind, for a QP that has had no answer since `heard_at`. */
bool link_peer_is_behind(const struct link_route *route, const struct path *path, uint32_t dest_qp, uint64_t heard_at);

/* Receiver. Takes a bounded number of packets from the rings and the sockets in recent use, and returns how many. */
unsigned link_receive(uint64_t now);

/* Receiver. Takes a datagram that another process has passed on. */
void link_receive_datagram(const struct datagram *datagram, uint64_t now);

enum { LINK_MAX_DESCRIPTORS = 260 };

/*
 * Receiver. Lists the descriptors for a thread that is about to sleep until `until`. With `listening` it is woken by
 * every packet; otherwise only by those that link_receive would not look for. Returns how many, or -1 if packets are
 * waiting already.
 */
int link_prepare_sleep(struct pollfd fds[LINK_MAX_DESCRIPTORS], bool listening, uint64_t until);

/* Receiver. Acts on what poll said of those descriptors. */
void link_wake(const struct pollfd *fds, int count, uint64_t now);

/* Around fork, with the right to receive. The child starts with no links. */
void link_before_fork(void);
void link_after_fork(bool in_child);
