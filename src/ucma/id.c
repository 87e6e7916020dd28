#include "ucma/id.h"

#include <stdlib.h>

#include "os/sys.h"
#include "ucma/address.h"
#include "ucma/channel.h"
#include "ucma/manager.h"
#include "ucma/multicast.h"
#include "ucma/resources.h"

/* librdmacm keeps a page of pointers for each range of handles that it has seen, up to 65535. */
enum { SMALL_HANDLES = 1024 };

static struct table ids;

uint32_t handle_allocate(struct table *table)
{
    static uint32_t last;
    size_t limit = MAX(2 * table->count, SMALL_HANDLES);

    do
        last = last < limit ? last + 1 : 1;
    while (table_find(table, last));
    return last;
}

struct cm_id *id_create(struct cm_channel *channel, uint16_t space, uint8_t qp_type)
{
    struct cm_id *id = malloc(sizeof *id);
    if (!id)
        return NULL;
    *id = (struct cm_id){.handle = handle_allocate(&ids),
                         .space = space,
                         .qp_type = qp_type,
                         .packet_lifetime = DEFAULT_PACKET_LIFETIME,
                         .qkey = DEFAULT_QKEY,
                         .listener_name = -1,
                         .starting_psn = sys_random() & PSN_MASK,
                         .channel = channel};
    table_insert(&ids, &id->by_handle, id->handle);
    resources_set_id_lister(resources_of_ids);
    list_append(&channel->ids, &id->of_channel);
    return id;
}

void id_destroy(struct cm_id *id)
{
    if (id->connection)
        manager_release(id->connection);
    address_unbind(id);
    LIST_EACH (struct membership, membership, &id->memberships, of_id)
        multicast_leave(membership);
    /* The program cannot destroy the IDs of requests that it never read. */
    for (struct cm_id *request; (request = events_discard(id, NULL));)
        id_destroy(request);
    list_remove(&id->channel->ids, &id->of_channel);
    table_remove(&ids, &id->by_handle);
    free(id);
}

struct cm_id *id_find(uint32_t handle)
{
    return TABLE_FIND(&ids, handle, struct cm_id, by_handle);
}

void id_migrate(struct cm_id *id, struct cm_channel *channel)
{
    list_remove(&id->channel->ids, &id->of_channel);
    list_append(&channel->ids, &id->of_channel);
    LIST_EACH (struct event, event, &id->events, of_id) {
        event_move(event, channel);
        if (event->request)
            id_migrate(event->request, channel);
    }
    id->channel = channel;
}

void ids_forget(void)
{
    ids = (struct table){0};
}
