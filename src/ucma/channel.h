/* Channels and their events. The program's descriptor is readable exactly while events wait. */
#pragma once

#include "ucma/id.h"

struct event {
    struct rdma_ucm_event_resp response;
    struct cm_id *id;              /* for a connection request, the listener */
    struct cm_id *request;         /* the new ID of a connection request, or NULL */
    struct membership *membership; /* of a multicast event, or NULL */
    struct list_node of_channel, of_id;
};

/* Needs no lock. */
bool channels_ever_opened(void);

/* Finds the channel behind a descriptor. Returns 0, EBADF, or EACCES for one that was inherited. */
int channel_behind(int fd, struct cm_channel **channel);

/* Withdraws the signal of events that are gone. `fd` is the program's descriptor. */
void channel_settle(struct cm_channel *channel, int fd);

/* Calls `visit` for every ID of the process. */
void channels_each_id(void (*visit)(struct cm_id *id, void *data), void *data);

/* Queues an event, for the caller to complete. Logs and returns NULL if there is no memory. */
struct event *event_post(struct cm_id *id, enum id_event type, int status);

/* Takes the oldest event, if there is one. */
bool event_take(struct cm_channel *channel, struct rdma_ucm_event_resp *response);

void event_move(struct event *event, struct cm_channel *channel);

/*
 * Drops an ID's unread events, or only those of `membership` if that is not NULL. Stops after a connection request,
 * and returns its ID; NULL means that none is left.
 */
struct cm_id *events_discard(struct cm_id *id, const struct membership *membership);
