/*
 * How a worker's packets travel: by shared memory to a process on this host, or else by UDP. Sending is thread-safe.
 * Functions marked "receiver" need the worker's lock, or for a packet that link_receive_shard delivers that shard's.
 *
 * While faults and capture are off, only the links themselves make system calls or read a clock. So a simulator can
 * call links_init, links_add with a link of its own (ops.h), and link_add_address.
 */
#pragma once

#include "link/capture/recorder.h"
#include "link/fault/stage.h"
#include "link/known_cause.h"
#include "link/ops.h"
#include "link/udp/nat.h"
#include "os/event_loop.h"

enum { LINK_MAX_DESCRIPTORS = 260, LINK_MAX_ADDRESSES = LINK_MAX_DESCRIPTORS - 1 };

typedef void link_receiver(struct links *links, struct arrival *arrival, uint64_t now);

/* The same under one shard's lock, for a packet to that shard. False if it needs the worker's, and was not taken. */
typedef bool link_shard_receiver(struct links *links, struct arrival *arrival, uint64_t now);

struct local_address {
    struct gid gid;
    struct port *port;
};

struct links {
    link_receiver *receiver;
    link_shard_receiver *shard_receiver;
    /* The last chance for link_take_recorded_ack on a channel whose peer has gone. A QP may be locked. May be NULL. */
    void (*before_disconnect)(struct links *links, const struct link_channel *channel);
    /* Both tables only grow. A count is stored with release once its entry is complete, so readers take no lock. */
    struct link *list[LINK_MAX_LINKS];
    _Atomic unsigned count, address_count;
    /* TX queues with packets from a thread whose own note was in use for other links. */
    _Atomic unsigned unflushed;
    struct event_loop loop; /* the links' connections to other processes; the receiver runs it */
    struct local_address addresses[LINK_MAX_ADDRESSES];
    struct known_causes known_causes;
    struct nat_detector nat;
    struct event_slots event_slots;
    /* Receiver. Header prediction has just given every open ring its turn, so link_receive need not. */
    bool rings_had_turn;

    /* A forked child keeps part of these two. */
    struct recorder recorder;
    struct stage stage;
};

/* Leaves no link. Every call is then harmless; link_flush_all and stage_drain are so on an all-zero struct too. */
void links_init(struct links *links, link_receiver *receiver);

/* The following need the control lock and the worker's. An int is 0 or an errno. */

/*
 * Adds UDP, and shared memory unless the settings forbid it. After a failure nothing has changed. The two handlers are
 * set on the control socket as needed; each must take the worker's lock and call link_serve.
 */
int links_open(struct links *links, uint8_t slot, control_handler *serve_ring_offer, control_handler *serve_probe);
/* As a control_handler for CONTROL_OFFER_RING or CONTROL_PROBE. */
void link_serve(struct links *links, enum control_request request, int connection, const void *body, size_t size,
                int passed);
/* Adds a link, which is used where those before it do not reach. The last one decides whether a route exists. */
void links_add(struct links *links, struct link *link, const struct link_ops *ops);

int link_add_address(struct links *links, struct port *port, const struct gid *address, unsigned scope);
int link_join_group(struct links *links, struct port *port, const struct gid *group, unsigned scope);
void link_leave_group(struct links *links, struct port *port, const struct gid *group);
/* An interface that is made anew has another index and no members. Its addresses must also be added again. */
void link_move_groups(struct links *links, struct port *port, unsigned scope);

/*
 * Looks afresh at who is at the end of a path that is about to be used. True if it took a wake-up that a sleeping
 * receiver was to see, so that the caller must wake it.
 */
bool link_prepare(struct links *links, const struct path *path, unsigned scope);

/* The child is as after links_init, but keeps the faults for its next stage_start. It frees nothing. */
void links_before_fork(struct links *links);
void links_after_fork(struct links *links, bool in_child);

/* The following need no lock but that of the route's owner, except where they say. */

/* The port that has a local address, or NULL. */
struct port *link_find_port(const struct links *links, const struct gid *address);

/* Points a route along a prepared path. False if the path's source is not a local address. */
bool link_find_route(struct links *links, struct link_route *route, const struct path *path, uint32_t dest_qp);

/* Points `to` where `from` leads. It keeps its QP, TX queue and ACK records, and restarts its position and fault draws.
 */
void link_copy_route(struct link_route *to, const struct link_route *from);

/* The channel that the route's next packet would take, or NULL. */
struct link_channel *link_current_channel(const struct link_route *route);

/* Whether a shared link serves the route, and whether it is also connected. */
bool link_is_local(const struct link_route *route);
bool link_is_shared(const struct link_route *route);

/* How many bytes may be on their way along this route without overflowing the receiver. */
uint32_t link_capacity(const struct link_route *route);

/* As transport_ops.emit. Packets may wait in their TX queue's batch for link_flush. */
int link_send(struct link_route *route, const struct path *path, const struct packet *run, const struct span *payload);

/* The same, past faults and capture. */
int link_send_unstaged(struct link_route *route, const struct path *path, const struct packet *run,
                       const struct span *payload);

/* Between these two calls, an ACK waits to share a record or a datagram with the next packet. It still comes first. */
void link_hold_ack(struct link_route *route);
/* False if the link has no room for the ACK, which link_send had counted as taken. */
bool link_release_ack(struct link_route *route, const struct path *path);

/* Sends the batches that this thread has added to. */
void link_flush(struct links *links);
bool link_has_unflushed(const struct links *links);

/* Sends every thread's batches, and returns whether there were any. Gives up at `limit`, a real time or NULL. */
bool link_flush_all(struct links *links, const struct timespec *limit);

/* Returns once all that any thread has sent on the route has left this process. It does not wait for the peer. */
void link_settle(struct link_route *route);

/* Receiver. As transport_ops.explain_silence, for a QP that has had no answer since `heard_at`. */
enum silence_cause link_explain_silence(const struct link_route *route, const struct path *path, uint32_t dest_qp,
                                        uint64_t heard_at, uint64_t now);

/* Receiver. Takes a bounded number of packets from the rings and the sockets in recent use, and returns how many. */
unsigned link_receive(struct links *links, uint64_t now);

/* The same for one shard's rings, with its lock alone. It sets `needs_worker` if it has left a packet for that reason.
 */
unsigned link_receive_shard(struct links *links, unsigned shard, bool *needs_worker, uint64_t now);

/* Receiver. Takes all that was in any ring or socket before the call. It ends even if more keeps coming. */
unsigned link_drain(struct links *links, uint64_t now);

/* Receiver. Asks those who send to a UC or UD QP to wait, or lets them go on. Over UDP it needs credit. */
void link_pause(struct links *links, uint32_t qp_number, bool paused);

/*
 * Receiver. As transport_ops.record_ack, for the packet that is being delivered. One from a ring is recorded in that
 * ring, where its sender can take it. Any other is recorded for the broker, until a response has left.
 */
void link_record_ack(struct link_route *route, const struct qp *qp, uint32_t psn, const struct packet *extension_ack);
/* For a connection's first request. It makes the system calls and page faults, during which a WRITE could be seen. */
void link_prepare_ack(struct link_route *route, const struct qp *qp);
void link_forget_ack(struct link_route *route);

/* Receiver. Gives what the peer has recorded for the route's QP since the last call. Needs no other lock. */
bool link_take_recorded_ack(const struct link_route *route, uint32_t *psn);

/*
 * Receiver. Lets the sender of the packet that is being delivered wake the program for this QP. `slots` are those of
 * its receive and its send CQ, and either may be NULL.
 */
void link_offer_events(struct links *links, uint32_t qp_number, struct event_slot *const slots[2]);
void link_withdraw_events(struct links *links, uint32_t qp_number);

/* Receiver. Whether a poll needs link_receive, because there are packets to look for that no `peek` would show. */
bool link_is_polled(struct links *links, uint64_t now);

/* Receiver. Does what no packet brings about, and returns when there is more, or NEVER. */
uint64_t link_tidy(struct links *links, uint64_t now);

/* Receiver. Takes a datagram that another process has passed on. */
void link_receive_datagram(struct links *links, const struct datagram *datagram, uint64_t now);

/*
 * Receiver. Lists the descriptors for the one thread that sleeps, until `until`. With `listening` it is woken by every
 * packet; otherwise only by those that link_receive would not look for. Returns how many, or -1 if packets are waiting
 * already.
 */
int link_prepare_sleep(struct links *links, struct pollfd fds[LINK_MAX_DESCRIPTORS], bool listening, uint64_t until);

/* Receiver. Acts on what poll said of those descriptors. */
void link_wake(struct links *links, const struct pollfd *fds, int count, uint64_t now);

/* Whether packets go through the fault stage and the capture. */
static inline bool stage_is_on(const struct links *links)
{
    return __builtin_expect(atomic_load_explicit(&links->stage.in_use, memory_order_relaxed), false);
}
