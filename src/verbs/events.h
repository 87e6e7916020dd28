/* A queue of events behind a descriptor that the program can read and poll: async events, or a completion channel. */
#pragma once

#include <pthread.h>

#include "base/list.h"
#include "os/event_socket.h"

/* Part of each object that raises events, so that raising one needs no memory. The queue's lock covers it. */
struct event_source {
    struct list_node node;
    void *element;
    uint32_t raised, delivered, acknowledged;
    uint8_t types[16]; /* of the newest events */
};

struct event_queue {
    pthread_mutex_t lock; /* last in the lock order */
    pthread_cond_t acknowledged;
    struct list sources; /* those with events to deliver */
    /* Each of those events has one notice, which is in the socket or, if that was full, still to be sent. */
    struct event_socket socket;
    uint32_t unsent_notices;
    bool ended, fails_when_empty;
    /* May be NULL. Called without the lock when a notice has been read and no event is queued; it may add one. False if
     * there is surely none. */
    bool (*find_event)(struct event_queue *queue);
};

/* Returns 0 or an errno. */
int event_queue_open(struct event_queue *queue);
void event_queue_close(struct event_queue *queue);

/* Gives a forked child a descriptor of its own under the same number, and drops the parent's events. */
void event_queue_renew(struct event_queue *queue);

void event_raise(struct event_queue *queue, struct event_source *source, uint8_t type);
/* The same for an event whose notice is sent by another. False if the queue has ended. */
bool event_queue_add(struct event_queue *queue, struct event_source *source, uint8_t type);
bool event_is_queued(struct event_queue *queue);

/* Takes no more events. With `fails_when_empty`, the descriptor stays readable and event_get then fails with EIO. */
void event_queue_end(struct event_queue *queue, bool fails_when_empty);

/* Waits in read(), so it can be cancelled or interrupted and obeys O_NONBLOCK. Returns the element, or NULL. */
void *event_get(struct event_queue *queue, uint8_t *type);

void event_acknowledge(struct event_queue *queue, struct event_source *source, unsigned count);

/* Withdraws the events of an object that is going, and with `wait` waits until those delivered are acknowledged. */
void event_source_retire(struct event_queue *queue, struct event_source *source, bool wait);
