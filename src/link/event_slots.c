#include "link/event_slots.h"

#include "link/shared_file.h"
#include "os/descriptor.h"
#include "os/event_socket.h"

/* Far longer than a busy machine keeps a sender from running, since a notice that is sent twice gives an empty event.
 */
#define CHECK_INTERVAL MILLISECONDS(500)

static union event_word load(const _Atomic uint64_t *word)
{
    return (union event_word){atomic_load(word)};
}

static bool open_table(struct event_slots *slots)
{
    slots->table_fd = shared_file_new("uroce-events", sizeof *slots->table);
    slots->table = shared_file_map(slots->table_fd, sizeof *slots->table);
    if (!slots->table)
        descriptor_close(slots->table_fd);
    return slots->table;
}

struct event_slot *event_slot_open(struct event_slots *slots, int notice_fd, void *owner)
{
    unsigned index = 1;

    while (index < EVENT_SLOTS && slots->slots[index].owner)
        index++;
    if (index == EVENT_SLOTS || (!slots->table && !open_table(slots)))
        return NULL;
    struct event_slot *slot = &slots->slots[index];
    *slot = (struct event_slot){.word = &slots->table->slots[index].word,
                                .owner = owner,
                                .notice_fd = notice_fd,
                                .generation = ++slots->generations,
                                .index = (uint8_t)index};
    *slot->word = (union event_word){.generation = slot->generation}.whole;
    return slot;
}

void event_slot_close(struct event_slot *slot)
{
    *slot->word = 0;
    slot->owner = NULL;
}

static void note_sent(_Atomic uint64_t *shared, uint32_t generation)
{
    union event_word word = load(shared), sent;

    do {
        if (word.generation != generation || !word.unsent)
            return;
        sent = word;
        sent.unsent--;
    } while (!atomic_compare_exchange_weak(shared, &word.whole, sent.whole));
}

static bool has_claim(const struct event_slots *slots, int notice_fd)
{
    for (const struct event_slot *slot = slots->slots; slot < slots->slots + EVENT_SLOTS; slot++)
        if (slot->owner && slot->notice_fd == notice_fd && event_slot_look(slot).state == EVENT_CLAIMED)
            return true;
    return false;
}

/* Returns whether a notice is still on its way. */
static bool check(const struct event_slots *slots, struct event_slot *slot)
{
    union event_word word = load(slot->word), seen = {slot->seen};

    slot->seen = word.whole;
    if (!word.unsent || !seen.unsent || word.events != seen.events)
        return word.unsent;
    /*
     * The sender may have stopped just after sending. A notice serves any event of its channel, so one is missing only
     * if an event waits and no notice does. Nothing can be told while a claimed event has yet to be queued.
     */
    if (has_claim(slots, slot->notice_fd) || event_socket_has_notice(slot->notice_fd))
        return true;
    if (!slots->has_queued_event(slot->owner)) {
        note_sent(slot->word, slot->generation);
        return true;
    }
    /* With a full socket, the next check tries again. */
    if (event_socket_notify(slot->notice_fd)) {
        note_sent(slot->word, slot->generation);
        slot->repeated++;
    }
    return true;
}

uint64_t event_slots_check(struct event_slots *slots, uint64_t now)
{
    if (!slots->must_check)
        return NEVER;
    if (now >= slots->checked_at + CHECK_INTERVAL) {
        slots->checked_at = now;
        slots->must_check = false;
        for (struct event_slot *slot = slots->slots; slot < slots->slots + EVENT_SLOTS; slot++)
            if (slot->owner && check(slots, slot))
                slots->must_check = true;
    }
    return slots->must_check ? slots->checked_at + CHECK_INTERVAL : NEVER;
}

void event_slot_arm(struct event_slot *slot, enum event_state state)
{
    union event_word word = load(slot->word), armed;

    do {
        armed = word;
        if (word.state != EVENT_CLAIMED)
            armed.state = state;
    } while (!atomic_compare_exchange_weak(slot->word, &word.whole, armed.whole));
    atomic_thread_fence(memory_order_seq_cst);
}

union event_word event_slot_take(struct event_slot *slot, enum event_state next)
{
    union event_word word = load(slot->word), taken;

    do {
        taken = word;
        taken.state = next;
        taken.events++;
    } while (!atomic_compare_exchange_weak(slot->word, &word.whole, taken.whole));
    return word;
}

bool event_slot_claim(_Atomic uint64_t *shared, union event_word seen, int notice_fd)
{
    union event_word claimed = seen;

    claimed.state = EVENT_CLAIMED;
    claimed.unsent++;
    if (!atomic_compare_exchange_strong(shared, &seen.whole, claimed.whole) || !event_socket_notify(notice_fd))
        return false;
    note_sent(shared, claimed.generation);
    return true;
}
