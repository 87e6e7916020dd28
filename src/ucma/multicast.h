/* Multicast joins. They send nothing: the group is joined when librdmacm attaches the QP. */
#pragma once

#include "ucma/id.h"

/* The outcome is an event. Returns 0 or an errno. */
int multicast_join(struct cm_id *id, const union address *group, uint64_t context, uint32_t *handle);

/* NULL if there is none. */
struct membership *multicast_find(uint32_t handle);

void multicast_leave(struct membership *membership);

/* For a forked child. */
void multicast_forget(void);
