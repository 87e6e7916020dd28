/* A completion queue's data path. */
#include <stdlib.h>

#include "diag/check/check.h"
#include "diag/message.h"
#include "os/clock.h"
#include "os/guard.h"
#include "verbs/adapter.h"
#include "verbs/cq_events.h"
#include "verbs/faults.h"
#include "verbs/placement.h"
#include "verbs/qp.h"
#include "verbs/unpolled.h"

static bool take_notification(struct cq *cq, const struct completion *completion)
{
    bool solicited = completion->solicited || completion->wc.status != IBV_WC_SUCCESS;
    if (cq->armed == ARMED_NOT || (cq->armed == ARMED_SOLICITED && !solicited))
        return false;
    cq->armed = ARMED_NOT;
    return cq->ibv.channel;
}

__attribute__((noinline)) static void observe_push(struct cq *cq, struct cq_entry *entry,
                                                   const struct completion *completion, bool notifies)
{
    struct late_bytes *late = placement_take_unpolled();

    cq->since_event = notifies ? 0 : MIN(cq->since_event + 1, cq->capacity);
    entry->solicited = completion->solicited || completion->wc.status != IBV_WC_SUCCESS;
    /* On RoCE only a UD receive has a GRH. Elsewhere it may lack one, so every receive keeps its source. */
    entry->has_source = completion->wc.wc_flags & IBV_WC_GRH || settings()->link != LINK_ROCE;
    entry->has_late_bytes = late;
    if (late)
        list_append(&cq->late_bytes, &late->node);
}

static ALWAYS_INLINE struct cq_entry *fill_entry(struct cq *cq, uint32_t count, const struct completion *completion)
{
    struct cq_entry *entry = &cq->entries[(cq->first + count) & cq->mask];

    entry->wc = completion->wc;
    entry->sq = completion->sq;
    entry->released = completion->released;
    return entry;
}

static NOINLINE bool push_and_unlock(struct cq *cq, const struct completion *completion, struct engine_qp *eqp)
{
    if (cq->purged)
        cq_sweep(cq, 0);
    uint32_t count = atomic_load_explicit(&cq->count, memory_order_relaxed);
    bool fits = count < cq->capacity && !cq->overrun;
    bool overruns = !fits && !cq->overrun && !cq->ignores_overrun;
    bool notifies = fits && take_notification(cq, completion);
    if (fits) {
        struct cq_entry *entry = fill_entry(cq, count, completion);
        entry->time = cq->timestamps ? clock_now() : 0;
        if (cq->observed)
            observe_push(cq, entry, completion, notifies);
        atomic_store_explicit(&cq->count, count + 1, memory_order_relaxed);
    }
    cq->overrun |= overruns;
    notifies = notifies && cq_take_event_slot(cq, eqp, completion->is_receive);
    lock_give_nested(&cq->lock);

    if (notifies)
        event_raise(&channel_of(cq->ibv.channel)->events, &cq->completion_events, 0);
    if (overruns)
        event_raise(&cq->object.context->async, &cq->async_events, IBV_EVENT_CQ_ERR);
    return fits || cq->ignores_overrun;
}

static NOINLINE bool lock_and_push(struct cq *cq, const struct completion *completion, struct engine_qp *eqp)
{
    lock_take_nested(&cq->lock);
    return push_and_unlock(cq, completion, eqp);
}

/* Its rare cases are tail calls, so that it needs no stack frame. */
ALWAYS_INLINE bool cq_push(struct cq *cq, const struct completion *completion, struct engine_qp *eqp)
{
    if (unlikely(!lock_try_nested(&cq->lock)))
        return lock_and_push(cq, completion, eqp);
    uint32_t count = atomic_load_explicit(&cq->count, memory_order_relaxed);
    if (unlikely(count >= cq->capacity || cq->purged || cq->needs_care))
        return push_and_unlock(cq, completion, eqp);
    fill_entry(cq, count, completion);
    atomic_store_explicit(&cq->count, count + 1, memory_order_relaxed);
    lock_give_nested(&cq->lock);
    return true;
}

/* The control lock would also keep the QP from going, but its holder may be waiting for the broker. */
static void check_send_completion(uint32_t qp_number)
{
    worker_lock(adapter_worker());
    struct verbs_qp *vqp = verbs_qp_find(qp_number);
    if (vqp)
        lock_take(&vqp->engine.lock);
    worker_release(adapter_worker());
    if (!vqp)
        return;
    if (vqp->diag.checks)
        check_polled(vqp->diag.checks);
    lock_give(&vqp->engine.lock);
}

static void remove_first(struct cq *cq, uint32_t taken, uint32_t count)
{
    /* Starting over keeps a huge, mostly empty queue in a few pages. */
    cq->first = taken == count ? 0 : cq->first + taken;
    atomic_store_explicit(&cq->count, count - taken, memory_order_relaxed);
}

static void release_slots(const struct cq_entry *entry)
{
    if (entry->sq)
        atomic_store_explicit(&entry->sq->released, entry->released, memory_order_relaxed);
}

/* Under the lock, so that another thread which polls a later completion also sees these bytes. */
static void write_late_bytes(struct cq *cq)
{
    struct late_bytes *late = LIST_FIRST_ITEM(&cq->late_bytes, struct late_bytes, node);

    list_remove(&cq->late_bytes, &late->node);
    guard_thread();
    late_bytes_write(late);
    free(late);
}

/* The program may die of an error in a way that runs no handler. */
static NOINLINE void explain_errors(const struct ibv_wc *wc, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++)
        if (wc[i].status != IBV_WC_SUCCESS)
            messages_flush();
}

/* Copies out up to `wanted` entries, as take does. Sets a bit in `sends` for each of a send. */
static uint32_t take_some_observed(struct cq *cq, uint32_t wanted, struct ibv_wc *wc, uint64_t *time, uint64_t *sends)
{
    cq_lock(cq);
    uint32_t count = atomic_load_explicit(&cq->count, memory_order_relaxed), taken = MIN(count, wanted);
    for (uint32_t i = 0; i < taken; i++) {
        const struct cq_entry *entry = &cq->entries[(cq->first + i) & cq->mask];
        if (entry->has_late_bytes)
            write_late_bytes(cq);
        cq_fill_fields(cq, &wc[i], entry);
        if (time)
            *time = entry->time;
        *sends |= (uint64_t)(entry->sq != NULL) << i;
        release_slots(entry);
    }
    remove_first(cq, taken, count);
    if (cq->unpolled)
        unpolled_note_poll(cq);
    lock_give(&cq->lock);
    return taken;
}

__attribute__((noinline)) static uint32_t take_observed(struct cq *cq, uint32_t wanted, struct ibv_wc *wc,
                                                        uint64_t *time)
{
    enum { BATCH = 64 };
    uint32_t total = 0;

    for (uint32_t taken = BATCH; taken == BATCH && total < wanted; total += taken, wc += taken) {
        uint64_t sends = 0;
        uint32_t checked_qp = 0;
        taken = take_some_observed(cq, MIN(wanted - total, (uint32_t)BATCH), wc, time, &sends);
        explain_errors(wc, taken);
        for (uint32_t i = 0; cq->checked && i < taken; i++) {
            if (sends >> i & 1 && wc[i].qp_num != checked_qp) {
                checked_qp = wc[i].qp_num;
                check_send_completion(checked_qp);
            }
        }
    }
    return total;
}

static ALWAYS_INLINE uint32_t take_plain(struct cq *cq, uint32_t wanted, struct ibv_wc *wc, uint64_t *time)
{
    unsigned statuses = IBV_WC_SUCCESS;

    lock_take_nested(&cq->lock);
    if (unlikely(cq->purged))
        cq_sweep(cq, 0);
    uint32_t count = atomic_load_explicit(&cq->count, memory_order_relaxed);
    if (unlikely(!count)) {
        lock_give_nested(&cq->lock);
        return 0;
    }
    uint32_t taken = MIN(count, wanted);
    for (uint32_t i = 0; i < taken; i++) {
        const struct cq_entry *entry = &cq->entries[(cq->first + i) & cq->mask];
        statuses |= entry->wc.status;
        wc[i] = entry->wc;
        if (time)
            *time = entry->time;
        release_slots(entry);
    }
    remove_first(cq, taken, count);
    lock_give_nested(&cq->lock);
    if (unlikely(statuses != IBV_WC_SUCCESS))
        explain_errors(wc, taken);
    return taken;
}

/* `time` may be NULL, or gets the last entry's timestamp. Signals must be deferred. */
static ALWAYS_INLINE int take(struct cq *cq, uint32_t wanted, struct ibv_wc *wc, uint64_t *time)
{
    unsigned shards = atomic_load_explicit(&cq->shards, memory_order_relaxed);

    if (!worker_poll(adapter_worker(), shards, &cq->count, &this_caller))
        return 0;
    if (unlikely(cq->observed))
        return (int)take_observed(cq, wanted, wc, time);
    return (int)(wanted == 1 ? take_plain(cq, 1, wc, time) : take_plain(cq, wanted, wc, time));
}

static ALWAYS_INLINE bool is_failed(enum verb verb, const struct cq *cq)
{
    return faults_strike(adapter_worker(), FAULT_FAIL) && fault_in_queue(verb, &cq->object);
}

int cq_poll(struct ibv_cq *ibv, int count, struct ibv_wc *wc)
{
    DEFER_SIGNALS_SCOPE();
    if (count < 0)
        return -refuse(EINVAL, "ibv_poll_cq", "num_entries is %d", count);
    if (is_failed(VERB_POLL_CQ, cq_of(ibv)))
        return -errno;
    return take(cq_of(ibv), (uint32_t)count, wc, NULL);
}

/* As the ConnectX does, it looks at what has come since the last event and has not been polled. */
static bool has_awaited_entry(const struct cq *cq)
{
    for (uint32_t i = cq->count - MIN(cq->count, cq->since_event); i < cq->count; i++)
        if (cq->armed == ARMED_ANY || cq->entries[(cq->first + i) & cq->mask].solicited)
            return true;
    return false;
}

int cq_request_notification(struct ibv_cq *ibv, int solicited_only)
{
    DEFER_SIGNALS_SCOPE();
    struct cq *cq = cq_of(ibv);

    /* Arming is frequent, so only a CQ that is sure to be refused is looked up. */
    if (ibv->handle != cq->object.handle || context_of(ibv->context) != cq->object.context)
        return object_check(ibv, OBJECT_CQ, "ibv_req_notify_cq");
    if (is_failed(VERB_REQ_NOTIFY_CQ, cq))
        return errno;
    cq_lock(cq);
    cq->armed = MAX(cq->armed, solicited_only ? ARMED_SOLICITED : ARMED_ANY);
    bool notifies =
        cq->notifies_on_arm && has_awaited_entry(cq) && take_notification(cq, &(struct completion){.solicited = true});
    if (notifies)
        cq->since_event = 0;
    if (cq->unpolled)
        unpolled_note_arm(cq);
    bool is_shared = cq_arm_event_slot(cq);
    lock_give(&cq->lock);
    if (notifies)
        event_raise(&channel_of(cq->ibv.channel)->events, &cq->completion_events, 0);
    worker_expect_sleep(adapter_worker(), &this_caller);
    /* Senders have woken nobody for the packets that came while it was not armed. */
    if (is_shared)
        worker_catch_up(adapter_worker());
    return 0;
}

void cq_notify_of_unpolled(struct cq *cq)
{
    cq_lock(cq);
    bool notifies = cq->count && take_notification(cq, &(struct completion){.solicited = true}) &&
                    cq_take_event_slot(cq, NULL, false);
    lock_give(&cq->lock);
    if (notifies)
        event_raise(&channel_of(cq->ibv.channel)->events, &cq->completion_events, 0);
}

static struct cq *cq_of_extended(struct ibv_cq_ex *extended)
{
    return CONTAINER_OF(extended, struct cq, extended);
}

static NOINLINE int next_poll(struct ibv_cq_ex *extended)
{
    DEFER_SIGNALS_SCOPE();
    struct cq *cq = cq_of_extended(extended);

    if (!take(cq, 1, &cq->current.wc, &cq->current.time))
        return ENOENT;
    extended->status = cq->current.wc.status;
    extended->wr_id = cq->current.wc.wr_id;
    return 0;
}

static int start_poll(struct ibv_cq_ex *extended, struct ibv_poll_cq_attr *attr)
{
    DEFER_SIGNALS_SCOPE();
    struct cq *cq = cq_of_extended(extended);

    if (attr && attr->comp_mask)
        return refuse(EINVAL, "ibv_start_poll", "comp_mask is %#x, but must be 0", attr->comp_mask);
    if (is_failed(VERB_POLL_CQ, cq))
        return errno;
    lock_take_for_program(&cq->batch_lock);
    int error = next_poll(extended);
    if (error)
        lock_give_for_program(&cq->batch_lock);
    return error;
}

/* Any thread may end a poll, and some programs end one that never started. `struct lock` allows both. */
static void end_poll(struct ibv_cq_ex *extended)
{
    lock_give_for_program(&cq_of_extended(extended)->batch_lock);
}

#define READER(type, name, field)                                                                                      \
    static type read_##name(struct ibv_cq_ex *extended)                                                                \
    {                                                                                                                  \
        return cq_of_extended(extended)->current.field;                                                                \
    }

READER(enum ibv_wc_opcode, opcode, wc.opcode)
READER(uint32_t, vendor_err, wc.vendor_err)
READER(uint32_t, byte_len, wc.byte_len)
READER(__be32, imm_data, wc.imm_data)
READER(uint32_t, qp_num, wc.qp_num)
READER(uint32_t, src_qp, wc.src_qp)
READER(unsigned, wc_flags, wc.wc_flags)
READER(uint32_t, slid, wc.slid)
READER(uint8_t, sl, wc.sl)
READER(uint8_t, dlid_path_bits, wc.dlid_path_bits)
READER(uint64_t, completion_ts, time)

static uint64_t read_wallclock(struct ibv_cq_ex *extended)
{
    uint64_t age = clock_now() - read_completion_ts(extended);
    return clock_read(CLOCK_REALTIME) - age;
}

void cq_set_polling_operations(struct ibv_cq_ex *extended)
{
    extended->start_poll = start_poll;
    extended->next_poll = next_poll;
    extended->end_poll = end_poll;
    extended->read_opcode = read_opcode;
    extended->read_vendor_err = read_vendor_err;
    extended->read_byte_len = read_byte_len;
    extended->read_imm_data = read_imm_data;
    extended->read_qp_num = read_qp_num;
    extended->read_src_qp = read_src_qp;
    extended->read_wc_flags = read_wc_flags;
    extended->read_slid = read_slid;
    extended->read_sl = read_sl;
    extended->read_dlid_path_bits = read_dlid_path_bits;
    extended->read_completion_ts = read_completion_ts;
    extended->read_completion_wallclock_ns = read_wallclock;
}
