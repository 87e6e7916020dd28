/*
 * The shared-memory link. A sender makes one ring for each pair of addresses and process that it sends to, and passes
 * it over a local socket. That socket then carries wake-ups, and its hang-up tells either end that the other has gone.
 * link.h states the locking.
 */
#pragma once

#include "link/link.h"
#include "link/shm/ring.h"

enum { SHM_CAPACITY = 4 << 20, SHM_NOT_CONNECTED = -2 };

/* What a record holds before the packet's headers and payload. */
struct shm_prefix {
    uint8_t mtu_and_format; /* the run's MTU as a power of two (0 if none), and above it the enum link_format */
    uint8_t traffic_class, hop_limit;
    uint8_t service_level; /* and SHM_GLOBAL; with SHM_WITH_ACK the record ends in an ACK, which counts as earlier */
};
/* The stage adds these to a path's format and service level. */
enum { SHM_DAMAGED = 8, SHM_RECORDED = 0x40 };
enum { SHM_MTU_MASK = 0xf, SHM_FORMAT_SHIFT = 4, SHM_WITH_ACK = 0x20, SHM_GLOBAL = 0x80 };

/* The one message on a ring's socket, which carries the ring. */
struct shm_hello {
    uint64_t salt;
    struct gid source, destination;
    uint16_t source_lid, destination_lid;
};

/* A socket in the link's epoll set. `ready` runs with the right to receive. */
struct shm_watch {
    int fd;
    void (*ready)(struct shm_watch *watch);
};

/* shm.c */

void shm_start(uint8_t slot, link_receiver *receiver);
/* The name that a slot listens on. It holds the format's version, so other versions fall back to UDP. */
struct shm_name {
    char text[24];
} shm_name(uint8_t slot);
bool shm_watch_add(struct shm_watch *watch);
void shm_watch_close(struct shm_watch *watch);
/* -1 if there is none. */
int shm_descriptor(void);
/* Whether any socket was ready. */
bool shm_dispatch(void);
struct ring *shm_map(int fd);
void shm_unmap(struct ring *ring);

/* shm_send.c */

/* As link_prepare. */
bool shm_prepare(const struct gid *destination, unsigned scope);
/* NULL if the destination is not on this host. */
struct shm_sender *shm_find(const struct path *path, uint8_t slot);
bool shm_is_connected(const struct shm_sender *sender);
/* As link_send, or SHM_NOT_CONNECTED. */
int shm_send(struct link_route *route, const struct path *path, const struct packet *run, const struct span *payload);
/* Whether a lone packet is sure to fit, unless another thread sends first. */
bool shm_has_room(struct shm_sender *sender);
bool shm_is_unread(struct shm_sender *sender, uint64_t position);
void shm_before_fork(void);
void shm_after_fork(bool in_child);

/* shm_receive.c */

void shm_start_receiving(uint8_t slot, link_receiver *receiver);
/* Takes rings from now on, unless it does already or the settings forbid it. */
void shm_listen(void);
unsigned shm_receive(uint64_t now);
/* Decodes a record whose bytes may be changing. `arrival->path` already has the ring's addresses. */
bool shm_decode(struct arrival *arrival, const uint8_t *record, uint32_t size);
/* False if records are waiting. */
bool shm_prepare_sleep(bool listening);
void shm_wake(bool descriptor_ready);
void shm_forget_inbound(void);

/* shm.c, for a forked child */
void shm_forget(void);
