/* Which memory and which regions posted work uses: overlapping receives, and regions deregistered too early. */
#include <inttypes.h>
#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#include "diag/check/internal.h"
#include "os/settings.h"

/* Memory that a posted receive may fill. No two in the tree overlap. */
struct buffer {
    uintptr_t start, end;
    uint64_t wr_id, receive; /* the number of the latest receive that has it */
    struct checks *owner;
    struct list_node node;
    struct site site;
};

/* A queue's latest uses of one region. Queues are served in order, so the earlier ones end no later. */
struct use {
    struct checks *owner;
    struct table_node by_mr, by_owner;
    struct list_node node;
    bool sent;
    uint32_t send;
    uint64_t receives_end, wr_id;
    struct site receive_site;
};

/* A leaf. It is taken only under a QP's or SRQ's lock, or the control lock. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *buffers;
static struct table uses_by_mr, uses_by_owner;

static void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void release_lock(void)
{
    pthread_mutex_unlock(&lock);
}

static int compare_buffers(const void *left, const void *right)
{
    const struct buffer *a = left, *b = right;

    if (a->end <= b->start)
        return -1;
    return a->start >= b->end ? 1 : 0;
}

static void buffer_free(struct buffer *buffer)
{
    tdelete(buffer, &buffers, compare_buffers);
    list_remove(&buffer->owner->buffers, &buffer->node);
    free(buffer);
}

static void use_free(struct use *use)
{
    table_remove(&uses_by_mr, &use->by_mr);
    table_remove(&uses_by_owner, &use->by_owner);
    list_remove(&use->owner->uses, &use->node);
    free(use);
}

static void forget_work(struct checks *checks)
{
    take_lock();
    LIST_EACH (struct buffer, buffer, &checks->buffers, node)
        buffer_free(buffer);
    LIST_EACH (struct use, use, &checks->uses, node)
        use_free(use);
    checks->receives_taken = checks->receives_posted;
    release_lock();
}

struct checks *checks_for_srq(struct key_table *keys, uint32_t pd, const uint32_t *users)
{
    struct checks *checks = malloc(sizeof *checks);

    if (checks)
        *checks = (struct checks){.srq_users = users, .keys = keys, .pd = pd};
    return checks;
}

struct checks *checks_for_qp(struct diag_qp *dqp)
{
    const struct qp *qp = &dqp->engine->qp;
    struct send_record *sends = calloc(qp->sq.ring.mask + 1UL, sizeof *sends);
    struct checks *checks = sends ? malloc(sizeof *checks) : NULL;

    if (checks)
        *checks = (struct checks){.dqp = dqp, .keys = qp->keys, .pd = qp->pd, .sends = sends};
    else
        free(sends);
    return checks;
}

void checks_inherit(struct checks *checks)
{
    checks->inherited = true;
}

void checks_reset(struct checks *checks)
{
    forget_work(checks);
    checks->settled = checks->signalled_end = checks->dqp->engine->qp.sq.posted;
    fences_reset(checks);
    checks->depth = (struct read_depth){0};
}

void checks_free(struct checks *checks)
{
    if (!checks)
        return;
    forget_work(checks);
    if (checks->dqp)
        fences_reset(checks);
    free(checks->sends);
    free(checks);
}

void checks_before_fork(void)
{
    take_lock();
}

void checks_after_fork(void)
{
    release_lock();
}

/* NULL if there is no memory. */
static struct use *find_use(struct checks *checks, uint32_t lkey)
{
    uint64_t key = table_key_add((uintptr_t)checks, lkey);

    TABLE_EACH (struct use, use, &uses_by_owner, key, by_owner)
        if (use->owner == checks)
            return use;
    struct use *use = calloc(1, sizeof *use);
    if (!use)
        return NULL;
    use->owner = checks;
    table_insert(&uses_by_owner, &use->by_owner, key);
    table_insert(&uses_by_mr, &use->by_mr, lkey);
    list_append(&checks->uses, &use->node);
    return use;
}

void note_send_use(struct checks *checks, uint32_t lkey, uint32_t index)
{
    take_lock();
    struct use *use = find_use(checks, lkey);
    if (use) {
        use->sent = true;
        use->send = index;
    }
    release_lock();
}

bool find_receive_site(struct checks *checks, uint32_t lkey, struct site *site)
{
    take_lock();
    const struct use *use = find_use(checks, lkey);
    if (use)
        *site = use->receive_site;
    release_lock();
    return use;
}

static void report_overlap(const struct buffer *fresh, const struct buffer *old)
{
    struct finding finding = {.kind = FINDING_OVERLAPPING_RECEIVES,
                              .places = {{"posted", &fresh->site}, {"the other", &old->site}}};
    uintptr_t start = MAX(fresh->start, old->start);
    struct text text = {0};

    if (!finding_is_new(&finding))
        return;
    text_add(&text, "the receive with ");
    text_add_id(&text, fresh->wr_id);
    text_add(&text, " overlaps the posted one with ");
    text_add_id(&text, old->wr_id);
    text_add(&text, " in ");
    text_add_count(&text, MIN(fresh->end, old->end) - start, "byte");
    text_add(&text, " at 0x%" PRIxPTR ", so one message can overwrite the other. Give each its own memory.", start);
    finding_report(&finding, &text);
}

/* Returns whether `fresh` overlaps another by mistake, which it then copies to `old`. */
static bool claim(const struct buffer *fresh, struct buffer *old)
{
    struct buffer **found;

    /* Posting one buffer again under the same wr_id, as benchmarks do, shows that its contents do not matter. */
    while ((found = tfind(fresh, &buffers, compare_buffers))) {
        if (!(*found)->owner->inherited && ((*found)->start != fresh->start || (*found)->wr_id != fresh->wr_id)) {
            *old = **found;
            return true;
        }
        buffer_free(*found);
    }
    struct buffer *buffer = malloc(sizeof *buffer);
    if (!buffer)
        return false;
    *buffer = *fresh;
    if (tsearch(buffer, &buffers, compare_buffers))
        list_append(&buffer->owner->buffers, &buffer->node);
    else
        free(buffer);
    return false;
}

uintptr_t locate_sge(const struct checks *checks, const struct ibv_sge *sge)
{
    struct key_request request = {.key = sge->lkey, .pd = checks->pd, .address = sge->addr, .length = sge->length};
    struct key *key = key_pin(checks->keys, &request, &(struct diagnosis){0});
    if (!key)
        return 0;
    uintptr_t start = (uintptr_t)key_memory(key, sge->addr);
    key_unpin(key);
    return start;
}

static void check_receive(struct checks *checks, const struct ibv_recv_wr *wr, const struct site *site)
{
    struct buffer fresh = {.wr_id = wr->wr_id, .owner = checks, .site = *site}, old;
    /* UD receives often share the room for the GRH. An SRQ's may be UD's if they start with exactly that. */
    bool is_datagram = checks->dqp ? checks->dqp->engine->qp.service == SERVICE_UD
                                   : wr->num_sge > 1 && wr->sg_list[0].length == GRH_SIZE;
    uint32_t to_skip = is_datagram ? GRH_SIZE : 0;
    bool overlaps = false;

    take_lock();
    fresh.receive = checks->receives_posted++;
    for (int i = 0; i < wr->num_sge && !overlaps && fresh.receive >= checks->receives_taken; i++) {
        const struct ibv_sge *sge = &wr->sg_list[i];
        uint32_t skipped = MIN(to_skip, sge->length);
        uintptr_t start = sge->length ? locate_sge(checks, sge) : 0;
        struct use *use = start ? find_use(checks, sge->lkey) : NULL;
        to_skip -= skipped;
        if (!use)
            continue;
        use->receives_end = checks->receives_posted;
        use->wr_id = wr->wr_id;
        use->receive_site = *site;
        fresh.start = start + skipped;
        fresh.end = start + sge->length;
        overlaps = fresh.start < fresh.end && claim(&fresh, &old);
    }
    release_lock();
    if (overlaps)
        report_overlap(&fresh, &old);
}

void check_receives(struct checks *checks, const struct ibv_recv_wr *first, const struct ibv_recv_wr *end)
{
    struct site site = site_here_cached(&checks->sites);

    for (const struct ibv_recv_wr *wr = first; wr != end; wr = wr->next) {
        check_receive(checks, wr, &site);
        check_receive_is_fresh(checks, wr, &site);
    }
}

void check_receive_taken(struct checks *checks)
{
    take_lock();
    checks->receives_taken++;
    LIST_EACH (struct buffer, buffer, &checks->buffers, node) {
        if (buffer->receive >= checks->receives_taken)
            break;
        buffer_free(buffer);
    }
    release_lock();
}

void check_receive_completed(struct checks *checks, struct checks *queue, const struct ibv_wc *wc)
{
    if (!queue)
        return;
    check_received(queue, &checks->dqp->engine->qp.responder.receive, wc);
    check_landing(checks, queue, wc);
    if (queue == checks)
        check_receive_taken(checks);
}

static void report_deregistration(uint32_t lkey, const struct text *work, const struct site *posted)
{
    struct site site = site_here();
    struct finding finding = {.kind = FINDING_EARLY_DEREG, .places = {{"deregistered", &site}, {"posted", posted}}};
    struct text text = {0};

    if (!finding_is_new(&finding))
        return;
    text_add(&text,
             "the region with lkey 0x%x is deregistered while %s still uses it. Poll the completion, or destroy "
             "the queue, first.",
             lkey, work->bytes);
    finding_report(&finding, &text);
}

/* Work on a queue that nothing can reach any more is only waiting to be thrown away. */
static void check_use(const struct use *use, uint32_t lkey, bool receive_waits)
{
    struct diag_qp *dqp = use->owner->dqp;
    struct text work = {0};
    struct site posted = use->receive_site;
    bool live = !dqp && *use->owner->srq_users, send_waits = false;

    if (dqp) {
        lock_take(&dqp->engine->lock);
        live = dqp->engine->qp.state != IBV_QPS_ERR && !dqp->explain.disconnected;
        send_waits = use->sent && send_is_in_use(use->owner, use->send);
        if (send_waits) {
            text_add_request(&work, send_queue_at(&dqp->engine->qp.sq, use->send));
            posted = send_record_at(use->owner, use->send)->site;
        }
        lock_give(&dqp->engine->lock);
    }
    if (!live || !(send_waits || receive_waits))
        return;
    if (!send_waits) {
        text_add(&work, "a receive (");
        text_add_id(&work, use->wr_id);
        text_add(&work, ")");
    }
    if (dqp)
        text_add(&work, " on QP 0x%x", dqp->engine->qp.number);
    else
        text_add(&work, " on an SRQ");
    report_deregistration(lkey, &work, &posted);
}

void check_deregistration(uint32_t lkey)
{
    while (settings()->check) {
        take_lock();
        struct use *found = TABLE_FIND(&uses_by_mr, lkey, struct use, by_mr);
        if (!found) {
            release_lock();
            return;
        }
        struct use use = *found;
        bool receive_waits = use.receives_end > use.owner->receives_taken;
        use_free(found);
        release_lock();
        check_use(&use, lkey, receive_waits);
    }
}
