/*
 * The UDP sockets of one local address: an SO_REUSEPORT group in which member N belongs to slot N, and member 0 to
 * the broker. Closing a member would renumber the others, so all are stored and the group only grows.
 *
 * Where the kernel cannot steer, the broker's socket is the only one, and stands in for the store. Clients only send on
 * it, and the broker passes on what it receives.
 */
#pragma once

#include "fabric/broker_message.h"
#include "os/control.h"

struct group {
    struct scoped_address address;
    int store;
    bool steered;
    struct watch own_socket;
    bool used_by[256];
    unsigned user_count;
    uint64_t unused_since;
    struct list_node node;
};

/* The group of this address, or NULL. */
struct group *group_find(const struct gid *address);

/*
 * Finds or opens a group, and counts the slot as its user. `store` is -1, or what an earlier broker made for the
 * address; it is taken over. Returns NULL with errno on failure.
 */
struct group *group_join(const struct scoped_address *address, uint8_t slot, int store);

/* A new descriptor for the slot's socket, or -1 with errno. */
int group_socket(struct group *group, uint8_t slot);

/* Sends a frame from the broker's socket, in a packet with an IPv4 Identification of 0. */
void group_send(const struct group *group, const struct gid *destination, uint8_t *frame, size_t size);

/* Passes on what waits in the sockets of the groups that the kernel does not steer. */
void groups_pass_on(void);

void groups_forget(uint8_t slot);

/* Closes the groups that have had no user for `linger`, and returns the next deadline. */
uint64_t groups_close_unused(uint64_t now, uint64_t linger);
