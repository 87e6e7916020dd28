/* Wakes a reader that sleeps: its program, where link/event_slots.h allows, and otherwise its background thread. */
#include <errno.h>
#include <stdlib.h>

#include "fabric/local.h"
#include "link/shared_file.h"
#include "link/shm/shm.h"
#include "os/descriptor.h"
#include "os/sys.h"

/* They count against the program's own limit. */
enum { MAX_NOTICE_FDS = 64 };

enum { RECEIVE_CQ, SEND_CQ };

/* A CQ to which the newest record will give a completion. */
struct target {
    uint8_t slot; /* 0 if it has none */
    bool solicited;
    union event_word seen;
};

/* Returns whether the program has been told of all that gives it a completion. */
static bool notify_program(const struct shm_peer_events *events, const struct ring_writer *ring, struct shm_news news)
{
    const _Atomic uint8_t *slots = events->table->qps[news.dest_qp % EVENT_TABLE_QPS];
    struct target targets[2];
    unsigned count = 0;

    if (news.completes)
        targets[count++] = (struct target){slots[RECEIVE_CQ], news.solicited, {0}};
    if (news.has_ack && news.interest & ACK_COMPLETES && (!count || slots[SEND_CQ] != targets[0].slot))
        targets[count++] = (struct target){slots[SEND_CQ], false, {0}};
    for (unsigned i = 0; i < count; i++)
        targets[i].seen.whole = events->table->slots[targets[i].slot].word;

    /* Only an arming that was seen before the reader began on the record is sure to get its completion. */
    bool may_claim = ring_is_newest_unseen(ring), is_told = true;
    for (const struct target *target = targets; target < targets + count; target++) {
        uint32_t generation = events->slots[target->slot].generation;
        if (!generation || target->seen.generation != generation)
            is_told = false;
        else if (event_word_is_armed(target->seen, target->solicited))
            is_told &= may_claim && event_slot_claim(&events->table->slots[target->slot].word, target->seen,
                                                     events->slots[target->slot].fd);
        else
            is_told &= event_word_is_told(target->seen);
    }
    return is_told;
}

void shm_wake_reader(struct shm_sender *sender, const struct shm_writer *writer, struct shm_news news)
{
    struct shm_segment *segment = writer->segment;
    bool can_wait = !news.has_other && (!news.has_ack || news.interest != ACK_AWAITED);

    if (news.completes || (news.has_ack && news.interest & ACK_COMPLETES)) {
        lock_take(&sender->events_lock);
        can_wait &= sender->events && notify_program(sender->events, &writer->ring, news);
        lock_give(&sender->events_lock);
    }
    /* A reader that has set this anew since our fence has also looked at the ring again. */
    if ((can_wait && segment->reader_asleep == SHM_ASLEEP_BRIEFLY) ||
        !ring_is_unread(&writer->ring, writer->ring.position) || !atomic_exchange(&segment->reader_asleep, SHM_AWAKE))
        return;
    int saved_errno = errno;
    syscall(SYS_sendto, sender->watch.fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);
    errno = saved_errno;
}

static void offer(struct shm_inbound *inbound, uint32_t index, uint32_t generation, int fd)
{
    struct shm_event_offer message = {index, generation};

    if (inbound->offered[index] != generation && local_send(inbound->watch.fd, &message, sizeof message, fd) == 0)
        inbound->offered[index] = generation;
}

void shm_offer_events(struct link *link, uint32_t qp_number, struct event_slot *const slots[2])
{
    struct shm_inbound *inbound = shm_of(link)->shards[qpn_shard(qp_number)].reading;
    const struct event_slots *own = &link->links->event_slots;
    int saved_errno = errno;

    if (inbound && !inbound->offered)
        inbound->offered = calloc(EVENT_SLOTS, sizeof *inbound->offered);
    for (unsigned queue = RECEIVE_CQ; inbound && inbound->offered && queue <= SEND_CQ; queue++) {
        if (!slots[queue])
            continue;
        offer(inbound, 0, 1, own->table_fd);
        offer(inbound, slots[queue]->index, slots[queue]->generation, slots[queue]->notice_fd);
        own->table->qps[qp_number % EVENT_TABLE_QPS][queue] = slots[queue]->index;
    }
    errno = saved_errno;
}

static void close_slot(struct shm_sender *sender, unsigned index)
{
    if (!sender->events->slots[index].generation)
        return;
    descriptor_close(sender->events->slots[index].fd);
    sender->events->slots[index].generation = 0;
    shm_of(sender->channel.link)->notice_fds--;
}

static void take_table(struct shm_sender *sender, int fd)
{
    struct shm_peer_events *events = calloc(1, sizeof *events);

    if (events)
        events->table = shared_file_map(fd, sizeof *events->table);
    if (events && events->table)
        sender->events = events;
    else
        free(events);
}

/* Returns whether it has kept the descriptor. */
static bool take_slot(struct shm_sender *sender, const struct shm_event_offer *message, int fd)
{
    struct shm_peer_events *events = sender->events;
    struct shm_link *shm = shm_of(sender->channel.link);

    /* Nothing else says that a CQ has been destroyed. */
    for (unsigned i = 1; i < EVENT_SLOTS; i++)
        if (events->slots[i].generation &&
            (union event_word){events->table->slots[i].word}.generation != events->slots[i].generation)
            close_slot(sender, i);
    close_slot(sender, message->slot);
    if (fd < 0 || !message->generation || shm->notice_fds == MAX_NOTICE_FDS)
        return false;
    events->slots[message->slot].fd = fd;
    events->slots[message->slot].generation = message->generation;
    shm->notice_fds++;
    return true;
}

void shm_take_event_offer(struct shm_sender *sender, const struct shm_event_offer *message, int fd)
{
    lock_take(&sender->events_lock);
    if (message->slot == 0 && !sender->events)
        take_table(sender, fd);
    bool is_kept = message->slot && message->slot < EVENT_SLOTS && sender->events && take_slot(sender, message, fd);
    lock_give(&sender->events_lock);
    if (!is_kept)
        descriptor_close(fd);
}

void shm_forget_event_offers(struct shm_sender *sender)
{
    lock_take(&sender->events_lock);
    for (unsigned i = 1; sender->events && i < EVENT_SLOTS; i++)
        close_slot(sender, i);
    if (sender->events)
        shared_file_unmap(sender->events->table, sizeof *sender->events->table);
    free(sender->events);
    sender->events = NULL;
    lock_give(&sender->events_lock);
}
