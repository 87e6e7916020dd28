/*
 * One wake-up for a program that sleeps on a completion channel. A packet would wake the background thread, whose
 * completion would then wake the program. Instead, the state of a CQ that has had many events is shown to senders on
 * this host. One whose packet will raise the event claims it, and sends the channel's notice itself. The program then
 * takes the packet in ibv_get_cq_event.
 *
 * Each arming gets one notice, from whoever changes the slot's word first. A wrong value in the table can
 * cost events of these CQs, or add empty ones, and nothing else.
 */
#pragma once

#include <stdatomic.h>

#include "base/util.h"

/* Slot 0 is never used. */
enum { EVENT_SLOTS = 256, EVENT_TABLE_QPS = 1 << 16 };

enum event_state {
    EVENT_OFF,      /* senders must wake the background thread */
    EVENT_DISARMED, /* the program has had its event, and will soon look again */
    EVENT_ON_SOLICITED,
    EVENT_ON_ANY,
    EVENT_CLAIMED, /* a sender has taken on the notice */
};

union event_word {
    uint64_t whole;
    struct {
        uint32_t generation; /* tells the slot's CQ from its earlier ones */
        uint16_t events;     /* counts the CQ's events, so that one arming differs from the next */
        uint8_t unsent;      /* claims whose notices are not known to have left */
        uint8_t state;
    };
};

/* The memory that senders share. */
struct event_table {
    struct {
        _Alignas(64) _Atomic uint64_t word;
    } slots[EVENT_SLOTS];
    /* At a QP number's remainder: the slots of its receive and its send CQ. */
    _Atomic uint8_t qps[EVENT_TABLE_QPS][2];
};

struct event_slot {
    _Atomic uint64_t *word;
    void *owner; /* NULL in a free slot */
    int notice_fd;
    uint32_t generation;
    uint8_t index;
    unsigned repeated; /* notices that we sent for a stalled sender, which may yet send them too */
    uint64_t seen;     /* the word at the last check */
};

/* The worker's lock covers it. Zero to begin with. */
struct event_slots {
    struct event_table *table; /* NULL until the first slot is opened */
    int table_fd;
    bool (*has_queued_event)(void *owner); /* of any CQ on the owner's channel. Set before a slot is opened */
    uint32_t generations;
    _Atomic bool has_lease;  /* the background thread will wake by itself soon */
    _Atomic bool must_check; /* an event waits for a notice that has not left */
    uint64_t checked_at;
    struct event_slot slots[EVENT_SLOTS];
};

/* The receiver's side. The first three need the worker's lock. */

/* NULL if there is no room. Its state is EVENT_OFF. `notice_fd` is as event_socket_notify takes it. */
struct event_slot *event_slot_open(struct event_slots *slots, int notice_fd, void *owner);
void event_slot_close(struct event_slot *slot);

/* Sends the notices of senders that have stopped after a claim. Returns when to call it again, or NEVER. */
uint64_t event_slots_check(struct event_slots *slots, uint64_t now);

/* These two are serialised by the CQ's lock. */

/* Leaves a claim as it is. It is a full fence, so a packet that is not seen afterwards will see the new state. */
void event_slot_arm(struct event_slot *slot, enum event_state state);
/* For an event. Returns the word as it was: unless that is claimed, the caller sends the notice. */
union event_word event_slot_take(struct event_slot *slot, enum event_state next);

static inline union event_word event_slot_look(const struct event_slot *slot)
{
    return (union event_word){atomic_load(slot->word)};
}

/* The sender's side, for a packet that will give the slot's CQ a completion. */

static inline bool event_word_is_armed(union event_word word, bool solicited)
{
    return word.state == EVENT_ON_ANY || (word.state == EVENT_ON_SOLICITED && solicited);
}

/* Whether the program will look at the ring without another notice. */
static inline bool event_word_is_told(union event_word word)
{
    return word.state == EVENT_DISARMED || word.state == EVENT_CLAIMED;
}

/* Claims the arming that was `seen`, and sends its notice. False if that arming is over, or the notice cannot be sent.
 */
bool event_slot_claim(_Atomic uint64_t *word, union event_word seen, int notice_fd);
