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

struct entry {
    struct cm_record record;
    struct client *client; /* NULL once it is dead */
    uint64_t due;
    struct list *list; /* the client's, or one of `queues` */
    struct list_node node;
    struct table_node by_id, by_request;
};

static struct table ids, requests;
/* Queue N has the records that were sent N times. They all wait equally long, so it is in order of time. */
static struct list queues[SENDS];
static uint64_t next_burst;

static void move_to(struct entry *entry, struct list *list)
{
    list_remove(entry->list, &entry->node);
    list_append(list, &entry->node);
    entry->list = list;
}

static void drop_entry(struct entry *entry)
{
    if (entry->client)
        entry->client->record_count--;
    list_remove(entry->list, &entry->node);
    table_remove(&ids, &entry->by_id);
    table_remove(&requests, &entry->by_request);
    free(entry);
}

static struct entry *add_entry(struct client *client, const struct cm_record *record)
{
    struct entry *entry = calloc(1, sizeof *entry);
    if (!entry || (client && !client_charge(client))) {
        free(entry);
        return NULL;
    }
    entry->client = client;
    entry->record = *record;
    move_to(entry, client ? &client->records : &queues[0]);
    table_insert(&ids, &entry->by_id, record->local_id);
    if (client && record->flags & RECORD_PASSIVE)
        table_insert(&requests, &entry->by_request, cm_peer_key(&record->path.destination, record->remote_id));
    return entry;
}

static bool is_valid(const struct client *client, const struct cm_record *record)
{
    return cm_id_slot(record->local_id) == client->slot && router_can_send(&record->path);
}

void orphans_set_record(struct client *client, const struct cm_record *record)
{
    TABLE_EACH (struct entry, entry, &ids, record->local_id, by_id) {
        if (entry->client == client) {
            drop_entry(entry);
            break;
        }
    }
    if (record->flags & (RECORD_DISCONNECT | RECORD_REJECT) && is_valid(client, record))
        add_entry(client, record);
}

void orphans_adopt(struct client *client)
{
    LIST_EACH (struct entry, entry, &client->records, node) {
        entry->client = NULL;
        table_remove(&requests, &entry->by_request);
        move_to(entry, &queues[0]);
    }
}

static bool local_peer_is_dead(const struct cm_record *record, bool older_than_broker)
{
    uint8_t slot = cm_id_slot(record->remote_id);
    bool is_dead = slot_is_vacant(slot) || (older_than_broker && slot_was_given_out(slot));
    return record->remote_id && is_dead && group_find(&record->path.destination);
}

void orphans_find_unrecorded(const struct client *rejoined)
{
    for (unsigned slot = FIRST_SLOT; slot <= LAST_SLOT; slot++) {
        struct client *client = slot_owner((uint8_t)slot);
        if (!client)
            continue;
        LIST_EACH (struct entry, entry, &client->records, node) {
            struct cm_record of_peer = cm_record_of_peer(&entry->record);
            if (local_peer_is_dead(&entry->record, client == rejoined) && !table_find(&ids, of_peer.local_id))
                add_entry(NULL, &of_peer);
        }
    }
}

struct client *orphans_find_request(const struct gid *peer, uint32_t remote_id)
{
    TABLE_EACH (struct entry, entry, &requests, cm_peer_key(peer, remote_id), by_request)
        if (entry->record.remote_id == remote_id && gid_equal(&entry->record.path.destination, peer))
            return entry->client;
    return NULL;
}

void orphans_acknowledge(const struct gid *peer, const struct cm_message *drep)
{
    TABLE_EACH (struct entry, entry, &ids, drep->remote_id, by_id)
        if (!entry->client && entry->record.remote_id == drep->local_id &&
            gid_equal(&entry->record.path.destination, peer))
            entry->record.flags &= ~(uint32_t)RECORD_DISCONNECT;
}

static void wait_in_queue(struct entry *entry, unsigned sends, uint64_t now)
{
    entry->due = now + (FIRST_INTERVAL << (sends - 1));
    move_to(entry, &queues[sends]);
}

static bool local_peer_is_behind(const struct cm_record *record)
{
    const struct client *peer = slot_owner(cm_id_slot(record->remote_id));
    return peer && group_find(&record->path.destination) && client_is_behind(peer);
}

static void send_messages(struct entry *entry, unsigned sends, uint64_t now)
{
    bool any = false, is_last = sends + 1 == SENDS;

    /* A stopped process may have had no room for any of the earlier sends. */
    if (is_last && local_peer_is_behind(&entry->record)) {
        wait_in_queue(entry, sends, now);
        return;
    }
    for (enum record_flag flag = RECORD_DISCONNECT; flag <= RECORD_REJECT; flag <<= 1) {
        if (entry->record.flags & flag) {
            struct cm_message message = cm_record_message(&entry->record, flag);
            router_send(&entry->record.path, &message);
            any = true;
        }
    }
    if (!any || is_last)
        drop_entry(entry);
    else
        wait_in_queue(entry, sends + 1, now);
}

uint64_t orphans_tick(uint64_t now)
{
    unsigned budget = now >= next_burst ? BURST : 0;
    uint64_t deadline = NEVER;

    for (unsigned sends = 0; sends < SENDS; sends++) {
        for (struct entry *entry; (entry = LIST_FIRST_ITEM(&queues[sends], struct entry, node));) {
            if (entry->due > now || !budget) {
                deadline = MIN(deadline, entry->due);
                break;
            }
            send_messages(entry, sends, now);
            if (--budget == 0)
                next_burst = now + BURST_INTERVAL;
        }
    }
    return MAX(deadline, next_burst);
}
