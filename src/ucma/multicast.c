#include "ucma/multicast.h"

#include <errno.h>
#include <stdlib.h>

#include "ucma/address.h"
#include "ucma/channel.h"
#include "ucma/route.h"

static struct table memberships;

int multicast_join(struct cm_id *id, const union address *group, uint64_t context, uint32_t *handle)
{
    struct gid gid;

    if (!address_size(group) || !id_is_datagram(id) || !id->device ||
        (id->state != ID_BOUND && id->state != ID_ADDRESS_RESOLVED))
        return EINVAL;
    gid_from_sockaddr(&gid, &group->any);
    if (!gid_is_multicast(&gid))
        return EINVAL;
    struct membership *membership = malloc(sizeof *membership);
    struct event *event = membership ? event_post(id, EVENT_MULTICAST_JOIN, 0) : NULL;
    if (!event) {
        free(membership);
        return ENOMEM;
    }
    *membership = (struct membership){.handle = handle_allocate(&memberships), .id = id};
    list_append(&id->memberships, &membership->of_id);
    table_insert(&memberships, &membership->by_handle, membership->handle);

    event->membership = membership;
    event->response.uid = context;
    event->response.id = *handle = membership->handle;
    event->response.param.ud = (struct rdma_ucm_ud_param){
        .qp_num = QPN_MULTICAST, .qkey = id->qkey, .ah_attr = route_address_vector(id, &gid)};
    return 0;
}

struct membership *multicast_find(uint32_t handle)
{
    return TABLE_FIND(&memberships, handle, struct membership, by_handle);
}

void multicast_leave(struct membership *membership)
{
    events_discard(membership->id, membership);
    list_remove(&membership->id->memberships, &membership->of_id);
    table_remove(&memberships, &membership->by_handle);
    free(membership);
}

void multicast_forget(void)
{
    memberships = (struct table){0};
}
