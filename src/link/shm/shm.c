/* What both ends of the shared-memory link use. */
#include "link/shm/shm.h"

#include <stdlib.h>

enum { CAPACITY = 4 << 20 };

struct shm_link *shm_new(uint8_t slot, control_handler *serve_offer)
{
    struct shm_link *shm = aligned_alloc(_Alignof(struct shm_link), sizeof *shm);

    if (shm)
        *shm = (struct shm_link){.slot = slot, .epoch = 1, .serve_offer = serve_offer};
    return shm;
}

static uint32_t capacity(const struct link_channel *channel)
{
    return CAPACITY;
}

/* A child must not inherit a descriptor that is half set up, and so unknown to it. */
static void before_fork(struct link *link)
{
    lock_take(&shm_of(link)->lock);
}

static void after_fork_in_parent(struct link *link)
{
    lock_give(&shm_of(link)->lock);
}

const struct link_ops shm_ops = {
    .shared = true,
    .prepare = shm_prepare,
    .find_channel = shm_find_channel,
    .is_connected = shm_is_connected,
    .capacity = capacity,
    .send = shm_send,
    .admit_staged = shm_admit_staged,
    .send_staged = shm_send_staged,
    .prepare_predicted = shm_prepare_predicted,
    .send_predicted = shm_send_predicted,
    .peek = shm_peek,
    .parse = shm_parse,
    .consume = shm_consume,
    .offer_events = shm_offer_events,
    .tidy = shm_tidy,
    .explain_silence = shm_explain_silence,
    .receive = shm_receive,
    .receive_shard = shm_receive_shard,
    .drain = shm_drain,
    .pause = shm_pause,
    .prepare_ack = shm_prepare_ack,
    .record_ack = shm_record_ack,
    .forget_ack = shm_forget_ack,
    .take_recorded_ack = shm_take_recorded_ack,
    .prepare_sleep = shm_prepare_sleep,
    .wake = shm_wake,
    .request = CONTROL_OFFER_RING,
    .serve = shm_serve,
    .before_fork = before_fork,
    .after_fork_in_parent = after_fork_in_parent,
};
