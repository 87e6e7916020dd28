/*
 * The shared-memory link. A sender makes one ring for each pair of addresses and process that it sends to, and passes
 * it to that process's control socket. The connection then carries wake-ups, and its hang-up tells either end that the
 * other has gone. link.h states the locking, and ops.h the operations.
 */
#pragma once

#include "link/link.h"
#include "link/shm/ring.h"

enum { SHM_MAX_LOCAL_ADDRESSES = 64 };

/* What a record holds before the packet's headers and payload. */
struct shm_prefix {
    uint8_t mtu_and_format; /* the run's MTU as a power of two (0 if none), and above it the enum link_format */
    uint8_t traffic_class, hop_limit;
    uint8_t service_level; /* and SHM_GLOBAL; with SHM_WITH_ACK the record ends in an ACK, which counts as earlier */
};
/* shm_send_staged adds these to a path's format and service level. */
enum { SHM_DAMAGED = 8, SHM_RECORDED = 0x40 };
enum { SHM_MTU_MASK = 0xf, SHM_FORMAT_SHIFT = 4, SHM_WITH_ACK = 0x20, SHM_GLOBAL = 0x80 };

/* In an entry of a ring's `delivered`, beside the PSN. */
enum { SHM_DELIVERED = PSN_MASK + 1 };

/* The body of CONTROL_OFFER_RING. A change to it or to a record needs a new version in fabric/control_socket.c. */
struct shm_offer {
    uint64_t salt;
    struct gid source, destination;
    uint16_t source_lid, destination_lid;
};

struct shm_link {
    struct link link;
    uint8_t slot;

    /* Covers connecting and closing. The lists only grow, and are published with release, so readers take no lock. */
    struct lock lock;
    struct shm_sender *_Atomic senders[256];             /* by slot */
    struct gid local_addresses[SHM_MAX_LOCAL_ADDRESSES]; /* destinations that are on this host */
    _Atomic unsigned local_count;
    _Atomic uint64_t epoch; /* steps whenever a new peer may have appeared */

    /* The receiver's. */
    control_handler *serve_offer;
    bool refuses_offers;
    struct list inbound;
    struct ring *reading; /* the ring whose record is being delivered, or NULL */
};

static inline struct shm_link *shm_of(struct link *link)
{
    return CONTAINER_OF(link, struct shm_link, link);
}

static inline struct event_loop *shm_loop(const struct shm_link *shm)
{
    return &shm->link.links->loop;
}

/* shm.c */

extern const struct link_ops shm_ops;

/* NULL if there is no memory. */
struct shm_link *shm_new(uint8_t slot, control_handler *serve_offer);
struct ring *shm_map(int fd);
void shm_unmap(struct ring *ring);

/* send.c */

bool shm_prepare(struct link *link, const struct path *path, unsigned scope);
struct link_channel *shm_find_channel(struct link *link, const struct path *path, uint8_t slot);
bool shm_is_connected(const struct link_channel *channel);
int shm_send(struct link_channel *channel, struct link_route *route, const struct path *path, const struct packet *run,
             const struct span *payload);
bool shm_admit_staged(struct link_channel *channel, const struct packet *packet);
bool shm_send_staged(struct link_channel *channel, struct link_route *route, const struct staged_packet *staged);
void shm_settle(struct link_channel *channel, const struct link_route *route);
bool shm_take_recorded_ack(struct link_channel *channel, uint32_t qp_number, uint32_t *psn);
enum silence_cause shm_explain_silence(struct link_channel *channel, const struct link_route *route,
                                       const struct path *path, uint8_t slot, uint64_t heard_at, uint64_t now);

/* receive.c */

void shm_serve(struct link *link, int connection, const void *body, size_t size, int passed);
/* Takes rings again, if a shortage has stopped that. Needs the control lock. */
void shm_resume_offers(struct shm_link *shm);
unsigned shm_receive(struct link *link, uint64_t now);
unsigned shm_drain(struct link *link, uint64_t now);
void shm_pause(struct link *link, uint32_t qp_number, bool paused);
bool shm_prepare_ack(struct link *link, struct link_route *route, const struct qp *qp);
bool shm_record_ack(struct link *link, struct link_route *route, const struct qp *qp, uint32_t psn,
                    const struct packet *extension_ack);
void shm_forget_ack(struct link *link, struct link_route *route);
/* Decodes a record whose bytes may be changing. `arrival->path` already has the ring's addresses. */
bool shm_decode(struct arrival *arrival, const uint8_t *record, uint32_t size);
int shm_prepare_sleep(struct link *link, struct pollfd *fds, bool listening, uint64_t until);
void shm_wake(struct link *link, const struct pollfd *fds, int count, uint64_t now);
