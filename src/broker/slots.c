#include "broker/slots.h"

#include <errno.h>
#include <stdio.h>

#include "broker/orphans.h"
#include "fabric/local.h"
#include "os/descriptor.h"
#include "os/settings.h"

/* Recovery ends this long after the last client has rejoined. */
#define RECOVERY_TIME MILLISECONDS(1000)
#define PROBE_INTERVAL MILLISECONDS(100)

/* How many free slots take turns. Each costs a socket per address. */
enum { SPARE_SLOTS = 8 };

static struct slot {
    struct client *owner;
    uint64_t released_at;
    bool not_rejoined, given_out;
} slots[256];

static bool ever_used;
static unsigned not_rejoined_count;
static uint64_t recovery_ends, next_probe; /* the first is 0 outside recovery */

static int claim_name(unsigned slot)
{
    char name[CLAIM_NAME_SIZE];
    snprintf(name, sizeof name, SLOT_NAME_FORMAT, slot);
    return local_listen(settings()->port, name);
}

/*
 * Takes the result of an attempt to claim a name. If we are out of descriptors the name may be held, so it counts as
 * held. With no clients that shortage would never end, so then it counts as free.
 */
static bool was_held(int claim)
{
    descriptor_close(claim);
    return claim < 0 && (errno == EADDRINUSE || clients_any());
}

static bool name_is_held(unsigned slot)
{
    return was_held(claim_name(slot));
}

bool slots_listener_not_rejoined(uint16_t space, uint16_t port)
{
    char name[CLAIM_NAME_SIZE];

    for (unsigned slot = FIRST_SLOT; not_rejoined_count && slot <= LAST_SLOT; slot++) {
        if (!slots[slot].not_rejoined || slots[slot].owner)
            continue;
        snprintf(name, sizeof name, LISTENER_NAME_FORMAT, slot, space, port);
        if (was_held(local_listen(settings()->port, name)))
            return true;
    }
    return false;
}

static void set_not_rejoined(unsigned slot, bool not_rejoined)
{
    if (slots[slot].not_rejoined)
        not_rejoined_count--;
    if (not_rejoined)
        not_rejoined_count++;
    slots[slot].not_rejoined = not_rejoined;
}

void slots_begin_recovery(uint64_t now)
{
    for (unsigned slot = FIRST_SLOT; slot <= LAST_SLOT; slot++)
        set_not_rejoined(slot, name_is_held(slot));
    recovery_ends = not_rejoined_count ? now + RECOVERY_TIME : 0;
}

bool slots_recovering(void)
{
    return recovery_ends != 0;
}

bool slots_any_not_rejoined(void)
{
    return not_rejoined_count > 0;
}

bool slots_ever_used(void)
{
    return ever_used;
}

static void assign(struct client *client, unsigned slot)
{
    ever_used = true;
    slots[slot].owner = client;
    client->slot = (uint8_t)slot;
}

/* Of the few lowest slots that are free, the one that has been so the longest; or 0. */
static unsigned choose_slot(const bool *skipped)
{
    unsigned best = 0;
    for (unsigned slot = FIRST_SLOT, seen = 0; slot <= LAST_SLOT && seen < SPARE_SLOTS; slot++) {
        if (!slot_is_vacant((uint8_t)slot) || skipped[slot])
            continue;
        seen++;
        if (!best || slots[slot].released_at < slots[best].released_at)
            best = slot;
    }
    return best;
}

int slot_allocate(struct client *client, int *claim)
{
    bool skipped[ARRAY_SIZE(slots)] = {false};

    for (unsigned slot; (slot = choose_slot(skipped)); skipped[slot] = true) {
        *claim = claim_name(slot);
        if (*claim >= 0) {
            assign(client, slot);
            slots[slot].given_out = true;
            return 0;
        }
        if (errno != EADDRINUSE)
            return errno;
    }
    return EUSERS;
}

int slot_reclaim(struct client *client, uint32_t slot)
{
    if (slot < FIRST_SLOT || slot > LAST_SLOT)
        return EINVAL;
    if (slots[slot].owner)
        return client_is_gone(slots[slot].owner) ? EAGAIN : EEXIST;
    assign(client, slot);
    return 0;
}

void slot_restored(uint8_t slot, uint64_t now)
{
    if (!slots[slot].not_rejoined)
        return;
    set_not_rejoined(slot, false);
    if (slots_recovering())
        recovery_ends = now + RECOVERY_TIME;
    else
        orphans_find_unrecorded(slots[slot].owner);
}

bool slot_is_restored(uint8_t slot)
{
    return !slots[slot].not_rejoined;
}

void slot_release(uint8_t slot, uint64_t now)
{
    slots[slot].owner = NULL;
    slots[slot].released_at = now;
}

struct client *slot_owner(uint8_t slot)
{
    return slots[slot].owner;
}

bool slot_is_vacant(uint8_t slot)
{
    return !slots[slot].owner && !slots[slot].not_rejoined;
}

bool slot_was_given_out(uint8_t slot)
{
    return slots[slot].given_out;
}

/* Returns whether a process has died before it rejoined. */
static bool probe_not_rejoined(uint64_t now)
{
    unsigned before = not_rejoined_count;
    for (unsigned slot = FIRST_SLOT; slot <= LAST_SLOT; slot++) {
        if (slots[slot].not_rejoined && !slots[slot].owner && !name_is_held(slot)) {
            set_not_rejoined(slot, false);
            slots[slot].released_at = now;
        }
    }
    next_probe = now + PROBE_INTERVAL;
    return not_rejoined_count < before;
}

uint64_t slots_tick(uint64_t now)
{
    bool changed = not_rejoined_count && now >= next_probe && probe_not_rejoined(now);

    if (slots_recovering() && (!not_rejoined_count || now >= recovery_ends)) {
        recovery_ends = 0;
        changed = true;
    }
    if (changed)
        orphans_find_unrecorded(NULL);
    return not_rejoined_count ? next_probe : NEVER;
}
