/*
 * Without a fence, an adapter starts a request while earlier READs are still being answered. A READ is open until the
 * program can know that it is complete, however soon we finish it.
 */
#include <stdlib.h>

#include "diag/check/internal.h"

/* Bytes that an open request reads at the peer, or fills here. */
struct range {
    struct interval bytes;
    struct intervals *tree;
    struct list_node node;
    uint32_t index, rkey;
};

static uint32_t later_of(uint32_t index, uint32_t other)
{
    return is_before(index, other) ? other : index;
}

static void add_range(struct fences *fences, struct intervals *tree, struct range model, uint64_t start,
                      uint64_t length)
{
    struct range *range = start < start + length ? malloc(sizeof *range) : NULL;

    if (!range)
        return;
    *range = model;
    range->bytes = (struct interval){.start = start, .end = start + length};
    range->tree = tree;
    intervals_add(tree, &range->bytes);
    list_append(&fences->unfenced, &range->node);
}

static void drop_ranges(struct list *ranges, uint32_t end)
{
    LIST_EACH (struct range, range, ranges, node) {
        if (!is_before(range->index, end))
            break;
        intervals_remove(range->tree, &range->bytes);
        list_remove(ranges, &range->node);
        free(range);
    }
}

/* Behind a fence only the local buffers still matter, for inline data. */
static void move_behind_fence(struct fences *fences)
{
    LIST_EACH (struct range, range, &fences->unfenced, node) {
        if (!is_before(range->index, fences->fence))
            break;
        if (range->tree != &fences->filled)
            continue;
        intervals_remove(range->tree, &range->bytes);
        list_remove(&fences->unfenced, &range->node);
        range->tree = &fences->filled_behind_fence;
        intervals_add(range->tree, &range->bytes);
        list_append(&fences->fenced, &range->node);
    }
    drop_ranges(&fences->unfenced, fences->fence);
}

/* Many regions may start at address 0, so each key's addresses get a place of their own in the tree. */
static uint64_t remote_start(const struct send_wqe *request)
{
    return request->remote.address + ((uint64_t)request->remote.rkey << 32);
}

/* Ranges are made only when another kind of request follows, so a stream of READs needs none. */
static void add_ranges(struct checks *checks, uint32_t end)
{
    struct fences *fences = &checks->fences;

    for (; is_before(fences->ranges_end, end); fences->ranges_end++) {
        const struct send_wqe *request = send_queue_at(&checks->dqp->engine->qp.sq, fences->ranges_end);
        struct range range = {.index = fences->ranges_end, .rkey = request->remote.rkey};
        for (unsigned i = 0; wr_table[request->opcode].traits & WR_SCATTERS && i < request->sge_count; i++) {
            uintptr_t start = locate_sge(checks, &request->sges[i]);
            add_range(fences, &fences->filled, range, start, start ? request->sges[i].length : 0);
        }
        if (request->opcode != IBV_WR_RDMA_READ || !request->length)
            continue;
        add_range(fences, &fences->read, range, remote_start(request), request->length);
        add_range(fences, &fences->keys, range, request->remote.rkey, 1);
    }
    move_behind_fence(fences);
}

static bool has_key(struct interval *bytes, void *rkey)
{
    return CONTAINER_OF(bytes, struct range, bytes)->rkey == *(const uint32_t *)rkey;
}

/* `rkey` may be NULL. */
static const struct range *find_range(const struct intervals *tree, uint64_t start, uint64_t length,
                                      const uint32_t *rkey)
{
    struct interval *found = intervals_find(tree, start, start + length, rkey ? has_key : NULL, (void *)rkey);
    return found ? CONTAINER_OF(found, struct range, bytes) : NULL;
}

void report_missing_fence(const struct checks *checks, uint32_t index, uint32_t earlier, enum hazard hazard)
{
    static const char *const words[][2] = {
        [HAZARD_OVERTAKES] = {"may overtake", "of the same bytes, which would then return the new ones"},
        [HAZARD_INVALIDATES] = {"may invalidate the key of", "before that is done"},
        [HAZARD_SENDS] = {"sends from the buffer of", "and may read it before it is filled"},
        [HAZARD_COPIES] = {"copies its inline data from the buffer of", "and may read it before it is filled"},
    };
    const struct qp *qp = &checks->dqp->engine->qp;
    struct finding finding = {.kind = FINDING_MISSING_FENCE,
                              .places = {{"posted", &send_record_at(checks, index)->site},
                                         {"the earlier one", &send_record_at(checks, earlier)->site}},
                              .variant = words[hazard]};

    if (!finding_is_new(&finding))
        return;
    struct text text = {0};
    text_add(&text, "QP 0x%x: ", qp->number);
    text_add_request(&text, send_queue_at(&qp->sq, index));
    text_add(&text, " %s the earlier ", words[hazard][0]);
    text_add_request(&text, send_queue_at(&qp->sq, earlier));
    text_add(&text, " %s. Poll that completion first%s.", words[hazard][1],
             hazard == HAZARD_COPIES ? "; a fence does not delay the copy" : ", or set IBV_SEND_FENCE");
    finding_report(&finding, &text);
}

static void check_target(const struct checks *checks, const struct send_wqe *request, uint32_t index)
{
    const struct fences *fences = &checks->fences;
    const struct range *range = NULL;

    if (request->opcode == IBV_WR_SEND_WITH_INV)
        range = find_range(&fences->keys, request->immediate, 1, NULL);
    else if (wr_table[request->opcode].completion != IBV_WC_SEND)
        range = find_range(&fences->read, remote_start(request), request->length, &request->remote.rkey);
    if (range)
        report_missing_fence(checks, index, range->index,
                             request->opcode == IBV_WR_SEND_WITH_INV ? HAZARD_INVALIDATES : HAZARD_OVERTAKES);
}

static void check_source(const struct checks *checks, const struct send_wqe *request, uint32_t index)
{
    const struct fences *fences = &checks->fences;
    struct send_record *record = send_record_at(checks, index);
    bool is_inline = request->flags & IBV_SEND_INLINE;
    const struct range *range = NULL;

    for (unsigned i = 0; is_inline && i < record->inline_count && !range; i++) {
        const struct ibv_data_buf *source = &record->inline_sources[i];
        range = find_range(&fences->filled, (uintptr_t)source->addr, source->length, NULL)
                    ?: find_range(&fences->filled_behind_fence, (uintptr_t)source->addr, source->length, NULL);
    }
    for (unsigned i = 0; i < request->sge_count && !range; i++) {
        uintptr_t start = locate_sge(checks, &request->sges[i]);
        uint32_t length = start ? request->sges[i].length : 0;
        range = find_range(&fences->filled, start, length, NULL);
        /* If the buffer changes, that is the READ's doing. */
        if (range || find_range(&fences->filled_behind_fence, start, length, NULL))
            record->has_sum = false;
    }
    if (range)
        report_missing_fence(checks, index, range->index, is_inline ? HAZARD_COPIES : HAZARD_SENDS);
}

static void close_reads(struct fences *fences, uint32_t end)
{
    fences->first_open = later_of(fences->first_open, end);
    fences->fence = later_of(fences->fence, end);
    fences->ranges_end = later_of(fences->ranges_end, end);
    fences->last_message = later_of(fences->last_message, end);
    drop_ranges(&fences->fenced, end);
    drop_ranges(&fences->unfenced, end);
}

uint32_t check_order(struct checks *checks, uint32_t index)
{
    struct fences *fences = &checks->fences;
    const struct qp *qp = &checks->dqp->engine->qp;
    const struct send_wqe *request = send_queue_at(&qp->sq, index);
    struct send_record *record = send_record_at(checks, index);
    unsigned traits = wr_table[request->opcode].traits;

    close_reads(fences, qp->sq.released);
    if (request->flags & IBV_SEND_FENCE)
        fences->fence = index;
    if (!(traits & (WR_RD_ATOMIC | WR_LOCAL)))
        fences->last_message = index;
    record->reads_before = fences->reads;
    record->first_unfenced = fences->fence;
    bool any_open = fences->reads != send_record_at(checks, fences->first_open)->reads_before;
    uint32_t unfenced = fences->reads - send_record_at(checks, fences->fence)->reads_before;
    if (traits & WR_RD_ATOMIC)
        fences->reads++;

    bool changes_memory = request->opcode != IBV_WR_RDMA_READ && request->opcode != WR_FLUSH && !(traits & WR_LOCAL);
    record->may_overtake = unfenced && changes_memory;
    if (any_open && changes_memory) {
        add_ranges(checks, index);
        check_target(checks, request, index);
        if (!(traits & WR_SCATTERS))
            check_source(checks, request, index);
    }
    return traits & WR_RD_ATOMIC ? unfenced + 1 : 0;
}

/* The peer's request may be a reply to the last message, which the READs before that one are answered ahead of. */
void fences_note_reply(struct checks *checks)
{
    uint32_t oldest = checks->dqp->engine->qp.sq.oldest, last = checks->fences.last_message;

    close_reads(&checks->fences, is_before(oldest, last) ? oldest : last);
}

void fences_reset(struct checks *checks)
{
    struct fences *fences = &checks->fences;
    uint32_t posted = checks->dqp->engine->qp.sq.posted;

    close_reads(fences, fences->ranges_end);
    *fences = (struct fences){.first_open = posted, .fence = posted, .ranges_end = posted, .last_message = posted};
}

void check_inline_source(struct checks *checks, const struct send_wqe *request, const void *data, size_t length)
{
    const struct ring_layout *ring = &checks->dqp->engine->qp.sq.ring;
    struct send_record *record = &checks->sends[((const uint8_t *)request - ring->entries) / ring->stride];

    if (request->length == 0)
        record->inline_count = 0;
    if (record->inline_count < ARRAY_SIZE(record->inline_sources))
        record->inline_sources[record->inline_count++] = (struct ibv_data_buf){(void *)data, length};
}
