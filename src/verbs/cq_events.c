#include "verbs/cq_events.h"

#include "engine/background.h"
#include "verbs/adapter.h"

/*
 * A sender cannot know that its packet will find no receive, or will be dropped, so its notice may bring an event with
 * no completion. Only a CQ that is sure to gain takes that risk, and after such an event it starts counting again.
 */
enum { EVENTS_BEFORE_SHARING = 16 };

static bool is_shared(const struct cq *cq)
{
    return cq->event_slot && cq->events_taken >= EVENTS_BEFORE_SHARING;
}

static struct event_queue *events_of(const struct cq *cq)
{
    return &channel_of(cq->ibv.channel)->events;
}

/* Returns whether a sender had claimed the event, which is then queued. */
static bool take_claim(struct cq *cq)
{
    union event_word word = event_slot_take(cq->event_slot, is_shared(cq) ? EVENT_DISARMED : EVENT_OFF);

    if (word.state != EVENT_CLAIMED)
        return false;
    /* Under the CQ's lock, so that whoever has read the notice finds either the claim or the event. */
    event_queue_add(events_of(cq), &cq->completion_events, 0);
    if (word.unsent)
        background_check_notices(adapter_worker());
    return true;
}

bool cq_take_event_slot(struct cq *cq, struct engine_qp *eqp, bool is_receive)
{
    if (!cq->event_slot)
        return true;
    if (take_claim(cq))
        return false;
    if (eqp)
        engine_qp_offer_events(eqp, cq->event_slot, is_receive);
    return true;
}

bool cq_arm_event_slot(struct cq *cq)
{
    if (!is_shared(cq) || cq->armed == ARMED_NOT)
        return false;
    event_slot_arm(cq->event_slot, cq->armed == ARMED_ANY ? EVENT_ON_ANY : EVENT_ON_SOLICITED);
    return true;
}

static bool has_queued_event(void *cq)
{
    return event_is_queued(events_of(cq));
}

static void open_slot(struct cq *cq)
{
    struct worker *worker = adapter_worker();

    worker_lock(worker);
    if (!cq->event_slot && worker_may_share_events(worker)) {
        worker->links.event_slots.has_queued_event = has_queued_event;
        struct event_slot *slot = event_slot_open(&worker->links.event_slots, events_of(cq)->socket.own_fd, cq);
        lock_take(&cq->lock);
        cq->event_slot = slot;
        lock_give(&cq->lock);
        channel_of(cq->ibv.channel)->has_event_slots |= slot != NULL;
    }
    worker_release(worker);
}

void cq_note_event(struct cq *cq)
{
    if (cq->events_taken >= EVENTS_BEFORE_SHARING) {
        if (cq->event_slot)
            background_note_event(adapter_worker());
    } else if (++cq->events_taken == EVENTS_BEFORE_SHARING) {
        int saved_errno = errno;
        open_slot(cq);
        errno = saved_errno;
    }
}

/*
 * For a claim that was `seen` before the rings were drained, and whose packet has given no completion. The program has
 * been told of an event, and may block if it gets none. The manual page allows one with no completion.
 */
static void raise_if_unchanged(struct cq *cq, union event_word seen)
{
    lock_take(&cq->lock);
    if (event_slot_look(cq->event_slot).events == seen.events) {
        cq->events_taken = 0;
        cq->armed = ARMED_NOT;
        take_claim(cq);
    }
    lock_give(&cq->lock);
}

/* A CQ of this channel whose event a sender has claimed, or NULL. */
static struct cq *find_claim(const struct event_slots *slots, const struct event_queue *events, union event_word *seen)
{
    for (const struct event_slot *slot = slots->slots; slot < slots->slots + EVENT_SLOTS; slot++) {
        if (!slot->owner || events_of(slot->owner) != events)
            continue;
        *seen = event_slot_look(slot);
        if (seen->state == EVENT_CLAIMED)
            return slot->owner;
    }
    return NULL;
}

static bool raise_for_repeated_notice(struct event_slots *slots, struct event_queue *events)
{
    for (struct event_slot *slot = slots->slots; slot < slots->slots + EVENT_SLOTS; slot++) {
        struct cq *cq = slot->owner;
        if (cq && events_of(cq) == events && slot->repeated) {
            slot->repeated--;
            return event_queue_add(events, &cq->completion_events, 0);
        }
    }
    return false;
}

/* Returns whether an event is queued, or another look may find one. Needs the worker's lock, which keeps the CQs. */
static bool answer_notice(struct worker *worker, struct event_queue *events)
{
    struct event_slots *slots = &worker->links.event_slots;
    union event_word seen;
    struct cq *claimed = find_claim(slots, events, &seen);

    worker_drain(worker);
    if (event_is_queued(events))
        return true;
    if (claimed)
        raise_if_unchanged(claimed, seen);
    return claimed || find_claim(slots, events, &seen) || raise_for_repeated_notice(slots, events);
}

bool channel_find_event(struct event_queue *events)
{
    DEFER_SIGNALS_SCOPE();
    struct worker *worker = adapter_worker();

    if (!CONTAINER_OF(events, struct channel, events)->has_event_slots)
        return false;
    worker_catch_up(worker);
    if (event_is_queued(events))
        return true;
    worker_lock(worker);
    bool is_found = answer_notice(worker, events);
    worker_unlock(worker);
    return is_found;
}

void cq_close_event_slot(struct cq *cq)
{
    if (!cq->event_slot)
        return;
    worker_lock(adapter_worker());
    cq->events_taken = 0;
    lock_take(&cq->lock);
    take_claim(cq);
    lock_give(&cq->lock);
    event_slot_close(cq->event_slot);
    cq->event_slot = NULL;
    worker_release(adapter_worker());
}
