/*
 * The control plane: one lock for everything off the data path (making and destroying objects, the connection
 * manager, the broker's messages), and descriptors that the background thread watches for it.
 */
#pragma once

#include <stdint.h>

#include "base/list.h"
#include "os/event_loop.h"

/*
 * Recursive; docs/architecture.md gives the order of locks. While a thread holds it, the thread cannot be cancelled,
 * and the program's signal handlers are deferred.
 */
void control_lock(void);
bool control_try_lock(void);
/* The holder may be waiting for the broker, or for a lock that a thread held when a signal made it call exit. */
bool control_lock_within(uint64_t timeout);
void control_unlock(void);

void control_scope_end(const int *unused);

/* Holds the control lock until the enclosing block ends. errno survives the unlock. */
#define CONTROL_SCOPE() __attribute__((cleanup(control_scope_end), unused)) const int control_held = (control_lock(), 0)

/*
 * Has fork take the control lock, as the first control_lock also does. Call it before the program registers fork
 * handlers of its own: those must take their locks first, because verbs may be called under them.
 */
void control_follow_forks(void);

/* Everything below needs the control lock. */

/*
 * `ready` is called while `fd` is readable or hung up, with the control lock held. It may remove and free any watch.
 * Returns 0 or an errno.
 */
int watch_add(struct watch *watch);

/*
 * The same, but `ready` is called once each time something arrives, and not for as long as `fd` is readable.
 * watch_again asks for another call if it still is.
 */
int watch_add_arrivals(struct watch *watch);
void watch_again(struct watch *watch);
/* Call before closing the descriptor. `ready` is not called afterwards. */
void watch_remove(struct watch *watch);
/* Removes the watch, closes its descriptor and leaves -1 in its place. Does nothing to one that has -1. */
void watch_close(struct watch *watch);

/* An epoll descriptor that is readable when watch_dispatch has work; -1 with errno if it cannot be made. */
int watch_descriptor(void);

/* Calls the watches that are ready, a bounded number of them, without waiting. */
void watch_dispatch(void);

/*
 * How a module takes part in fork. The control lock is held across the fork. `child` runs in the new process after
 * all our descriptors have been closed and all watches forgotten. As with pthread_atfork, `prepare` runs in
 * reverse order of registration and the others in that order.
 */
struct fork_handler {
    void (*prepare)(void), (*parent)(void), (*child)(void); /* each may be NULL */
    struct list_node node;
};

/* Registering a handler again does nothing. */
void control_on_fork(struct fork_handler *handler);
