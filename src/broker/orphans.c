#include "broker/orphans.h"

#include <stdlib.h>

#include "base/table.h"
#include "broker/group.h"
#include "broker/router.h"
#include "broker/slots.h"
#include "os/clock.h"

/* The last of the sends comes 1.9 s after the first. Bursts are spaced so as not to overrun the peers. */
enum { SENDS = 7, BURST = 64 };
#define FIRST_INTERVAL MILLISECONDS(30)
#define BURST_INTERVAL MILLISECONDS(1)

struct record {
    struct cm_will will;
    struct client *client; /* NULL once it is dead */
    uint64_t due;
    struct list *list; /* the client's, or one of `queues` */
    struct list_node node;
    struct table_node by_id, by_request;
};

static struct table ids, requests;
/* Queue N has the wills that were sent N times. They all wait equally long, so it is in order of time. */
static struct list queues[SENDS];
static uint64_t next_burst;

static void move_to(struct record *record, struct list *list)
{
    list_remove(record->list, &record->node);
    list_append(list, &record->node);
    record->list = list;
}

static void drop_record(struct record *record)
{
    if (record->client)
        record->client->record_count--;
    list_remove(record->list, &record->node);
    table_remove(&ids, &record->by_id);
    table_remove(&requests, &record->by_request);
    free(record);
}

static struct record *add_record(struct client *client, const struct cm_will *will)
{
    struct record *record = calloc(1, sizeof *record);
    if (!record || (client && !client_charge(client))) {
        free(record);
        return NULL;
    }
    record->client = client;
    record->will = *will;
    move_to(record, client ? &client->wills : &queues[0]);
    table_insert(&ids, &record->by_id, will->local_id);
    if (client && will->duties & WILL_PASSIVE)
        table_insert(&requests, &record->by_request, cm_peer_key(&will->path.destination, will->remote_id));
    return record;
}

static bool is_sound(const struct client *client, const struct cm_will *will)
{
    uint8_t global;
    memcpy(&global, &will->path.global, sizeof global);
    return cm_id_slot(will->local_id) == client->slot && will->path.format <= LINK_OPA && global <= 1;
}

void estate_set_will(struct client *client, const struct cm_will *will)
{
    TABLE_EACH (struct record, record, &ids, will->local_id, by_id) {
        if (record->client == client) {
            drop_record(record);
            break;
        }
    }
    if (will->duties & (WILL_DISCONNECT | WILL_REJECT) && is_sound(client, will))
        add_record(client, will);
}

void estate_execute(struct client *client)
{
    LIST_EACH (struct record, record, &client->wills, node) {
        record->client = NULL;
        table_remove(&requests, &record->by_request);
        move_to(record, &queues[0]);
    }
}

static bool names_dead_neighbour(const struct cm_will *will, bool older_than_broker)
{
    uint8_t slot = cm_id_slot(will->remote_id);
    bool is_dead = slot_is_vacant(slot) || (older_than_broker && slot_was_given_out(slot));
    return will->remote_id && is_dead && group_find(&will->path.destination);
}

void estate_find_bereaved(const struct client *latecomer)
{
    for (unsigned slot = FIRST_SLOT; slot <= LAST_SLOT; slot++) {
        struct client *client = slot_owner((uint8_t)slot);
        if (!client)
            continue;
        LIST_EACH (struct record, record, &client->wills, node) {
            struct cm_will of_peer = cm_will_of_peer(&record->will);
            if (names_dead_neighbour(&record->will, client == latecomer) && !table_find(&ids, of_peer.local_id))
                add_record(NULL, &of_peer);
        }
    }
}

struct client *estate_find_request(const struct gid *peer, uint32_t remote_id)
{
    TABLE_EACH (struct record, record, &requests, cm_peer_key(peer, remote_id), by_request)
        if (record->will.remote_id == remote_id && gid_equal(&record->will.path.destination, peer))
            return record->client;
    return NULL;
}

void estate_acknowledge(const struct gid *peer, const struct cm_message *drep)
{
    TABLE_EACH (struct record, record, &ids, drep->remote_id, by_id)
        if (!record->client && record->will.remote_id == drep->local_id &&
            gid_equal(&record->will.path.destination, peer))
            record->will.duties &= ~(uint32_t)WILL_DISCONNECT;
}

static void wait_in_queue(struct record *record, unsigned sends, uint64_t now)
{
    record->due = now + (FIRST_INTERVAL << (sends - 1));
    move_to(record, &queues[sends]);
}

static bool names_neighbour_that_is_behind(const struct cm_will *will)
{
    const struct client *neighbour = slot_owner(cm_id_slot(will->remote_id));
    return neighbour && group_find(&will->path.destination) && client_is_behind(neighbour);
}

static void carry_out(struct record *record, unsigned sends, uint64_t now)
{
    bool any = false, is_last = sends + 1 == SENDS;

    /* A stopped process may have had no room for any of the earlier sends. */
    if (is_last && names_neighbour_that_is_behind(&record->will)) {
        wait_in_queue(record, sends, now);
        return;
    }
    for (enum will_duty duty = WILL_DISCONNECT; duty <= WILL_REJECT; duty <<= 1) {
        if (record->will.duties & duty) {
            struct cm_message message = cm_will_message(&record->will, duty);
            router_send(&record->will.path, &message);
            any = true;
        }
    }
    if (!any || is_last)
        drop_record(record);
    else
        wait_in_queue(record, sends + 1, now);
}

uint64_t estate_tick(uint64_t now)
{
    unsigned budget = now >= next_burst ? BURST : 0;
    uint64_t deadline = NEVER;

    for (unsigned sends = 0; sends < SENDS; sends++) {
        for (struct record *record; (record = LIST_FIRST_ITEM(&queues[sends], struct record, node));) {
            if (record->due > now || !budget) {
                deadline = MIN(deadline, record->due);
                break;
            }
            carry_out(record, sends, now);
            if (--budget == 0)
                next_burst = now + BURST_INTERVAL;
        }
    }
    return MAX(deadline, next_burst);
}
