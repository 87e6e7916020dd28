/*
 * This process's membership of a fabric: its connection to the broker, its slot and its UDP sockets. If the broker
 * dies, the module registers all of them with a new one by itself. Every call needs the control lock. A forked child
 * starts as a non-member. Failures are logged here, with their cause and cure.
 */
#pragma once

#include "wire/icrc.h"

/* A UDP datagram that reached the wrong socket, or that is for QP 1. Its ICRC has not been checked. */
struct datagram {
    struct path path; /* only what the IP header says */
    struct udp_fields udp;
    const uint8_t *frame;
    size_t size;
};

/*
 * Joins the fabric, starting the broker if there is none, and returns the slot (1 to 254) or a negative errno.
 * `deliver` is called, with the control lock held, for datagrams to this slot's QPs that others pass on.
 */
int fabric_join(void (*deliver)(const struct datagram *datagram));

/*
 * The socket that gets this slot's packets to `address`, or a negative errno. It is adopted, bound, unconnected and
 * empty, and stays open as long as the process lives. `scope` is the interface's index. The caller sets its options.
 */
int fabric_socket(const struct gid *address, unsigned scope);

/* False for the broker's own socket, which is given out where the kernel cannot steer. It is only for sending. */
bool fabric_socket_is_steered(int fd);

/* Who holds the UDP port when it cannot be bound, and the cure. Needs no lock. */
const char *fabric_port_conflict(void);

/* Hands a datagram for another slot or for QP 1 to the broker. It is dropped if the broker is busy. */
void fabric_pass_on(const struct datagram *datagram);

/*
 * Delivers the datagrams that have been passed on to this process so far. Where the broker reads the sockets, it first
 * has the broker empty them.
 */
void fabric_take_datagrams(void);

/* Gives the broker a copy of the capture file, which this process may be killed in the middle of writing. */
void fabric_share_capture(int fd);

/* The rest is for the connection manager. */

struct broker_message;

struct fabric_manager {
    /* Gets the datagrams for QP 1. `listener` is the handle of the binding that a request matches, or 0. */
    void (*receive)(const struct datagram *datagram, uint32_t listener);
    /* Tells a new broker every binding and record. */
    void (*restore)(void);
};

void fabric_set_manager(const struct fabric_manager *manager);

/* 0 for a non-member. */
uint8_t fabric_slot(void);

/* Sends a request and replaces it with the reply. Returns 0 or an errno, which is not logged. */
int fabric_call(struct broker_message *message);

/* Sends a request that has no answer. If the broker is dead, `restore` will make up for it. */
void fabric_send(struct broker_message *message);
