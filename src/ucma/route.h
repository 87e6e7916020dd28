/* An ID's route, in each of the forms that it is asked for. Functions that return int give 0 or an errno. */
#pragma once

#include <infiniband/sa.h>

#include "ucma/id.h"

/* The outcome is an event. */
int route_resolve(struct cm_id *id);

/* Takes the route from the program instead. Its addresses must be the ID's. */
int route_set(struct cm_id *id, const struct ibv_path_record *record);

/* The code of the largest path MTU that the device can use now, or 0 if its port is down. */
uint8_t route_largest_mtu(const struct device *device);

/* For an address handle or QP that sends from the ID to `destination`. */
struct ib_uverbs_ah_attr route_address_vector(const struct cm_id *id, const struct gid *destination);

/* For the ID's own messages. */
int route_path(const struct cm_id *id, struct path *path);

struct ibv_path_record route_record(const struct cm_id *id);
struct ib_user_path_rec route_user_record(const struct cm_id *id);
