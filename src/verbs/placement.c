#include "verbs/placement.h"

#include <assert.h>
#include <stdlib.h>

#include "os/wait.h"
#include "verbs/profile.h"

/* A flag that a program watches is at most this long, and is never torn. */
enum { FLAG_SIZE = sizeof(uint64_t) };

/* A watcher needs time, and perhaps our core, to see the flag. After a first burst, a tenth of the time goes on that.
 */
#define PAUSE MICROSECONDS(500)
#define PAUSE_INTERVAL (10 * PAUSE)
enum { PAUSE_BURST = 64 };

static _Thread_local struct late_bytes *unpolled;

static uint32_t length_of(const struct span *span)
{
    uint32_t length = 0;

    for (unsigned i = 0; i < span->count; i++)
        length += span->parts[i].length;
    return length;
}

static void cut(struct span *part, const struct span *span, uint32_t start, uint32_t end)
{
    uint32_t left = end - start;
    unsigned count = 0;

    span_from(part, span, start);
    for (; left; left -= part->parts[count++].length)
        part->parts[count].length = MIN(left, part->parts[count].length);
    part->count = count;
}

static bool write_part(const struct span *span, const uint8_t *from, uint32_t start, uint32_t end)
{
    struct span part;

    cut(&part, span, start, end);
    return span_write_now(&part, from + start, PLACE_END_LAST);
}

/* Keeps the end of a span, from `start` on. */
static void keep(struct late_bytes *late, const struct qp *qp, const struct span *span, const uint8_t *from,
                 uint32_t start)
{
    struct span rest;

    span_from(&rest, span, start);
    const struct key *first = rest.parts[0].key;
    late->keys = qp->keys;
    late->access = (struct key_request){.rights = first->kind == KEY_REGION ? 0 : IBV_ACCESS_REMOTE_WRITE,
                                        .pd = first->grant.pd,
                                        .qp_number = qp->number};
    late->count = rest.count;
    for (unsigned i = 0; i < rest.count; i++) {
        const struct key *key = rest.parts[i].key;
        uint64_t address = key->grant.iova + ((uintptr_t)rest.parts[i].memory - key->grant.base);
        late->parts[i] = (struct ibv_sge){address, rest.parts[i].length, key->value};
    }
    assert(length_of(&rest) <= sizeof late->bytes);
    memcpy(late->bytes, from + start, length_of(&rest));
}

void late_bytes_write(struct late_bytes *late)
{
    const uint8_t *from = late->bytes;

    for (const struct ibv_sge *part = late->parts; part < late->parts + late->count; from += part++->length) {
        struct span span;
        late->access.key = part->lkey;
        late->access.address = part->addr;
        late->access.length = part->length;
        if (span_of_key(&span, late->keys, &late->access, &(struct diagnosis){0}))
            continue;
        span_write_now(&span, from, 0);
        span_release(&span);
    }
    late->count = 0;
}

/* The ConnectX's "scatter to CQE". */
static bool travels_in_completion(const struct arriving *arriving, uint32_t length)
{
    const struct qp *qp = arriving->qp;
    const struct opcode_info *info = &opcode_table[arriving->packet->opcode];

    if (length > arriving->placement->max_polled || (qp->service != SERVICE_RC && qp->service != SERVICE_UC))
        return false;
    if (info->operation == OPERATION_READ_RESPONSE || info->operation == OPERATION_ATOMIC_ACKNOWLEDGE)
        return qp->signal_all && send_queue_at(&qp->sq, qp->sq.oldest)->length == length;
    return info->operation == OPERATION_SEND && info->traits & STARTS_MESSAGE;
}

/* The worker's lock covers `next`. */
static void let_watchers_run(void)
{
    static uint64_t next;
    uint64_t now = clock_now();

    if (next > now + PAUSE_BURST * PAUSE_INTERVAL)
        return;
    next = MAX(next, now) + PAUSE_INTERVAL;
    wait_idly(PAUSE);
}

/* A message's last packet may hold nothing but the flag, so some bytes before it are always still to be written. */
static bool place_middle(const struct arriving *arriving, const struct span *span, const uint8_t *from, uint32_t length)
{
    struct placement *placement = arriving->placement;
    uint32_t start = length - MIN(length, (uint32_t)sizeof placement->deferred.bytes);

    late_bytes_write(&placement->deferred);
    /* The end of a UC message may never come. */
    if (arriving->qp->service == SERVICE_UC)
        return span_write_now(span, from, 0);
    keep(&placement->deferred, arriving->qp, span, from, start);
    return write_part(span, from, 0, start);
}

/* The last bytes come first. So do the first ones in every other message, for programs that watch those. */
static bool place_end(struct placement *placement, const struct span *span, const uint8_t *from, uint32_t length)
{
    uint32_t end = length - MIN(length, (uint32_t)FLAG_SIZE);
    uint32_t start = placement->messages++ % 2 && end > FLAG_SIZE ? FLAG_SIZE : 0;

    bool written = write_part(span, from, end, length) && write_part(span, from, 0, start);
    if (end > 0 || placement->deferred.count)
        let_watchers_run();
    late_bytes_write(&placement->deferred);
    return written && write_part(span, from, start, end);
}

static bool place(struct placer *placer, const struct span *span, const void *from, unsigned placing)
{
    const struct arriving *arriving = CONTAINER_OF(placer, struct arriving, placer);
    const struct opcode_info *info = &opcode_table[arriving->packet->opcode];
    uint32_t length = length_of(span);

    if (length && travels_in_completion(arriving, length) && (unpolled = malloc(sizeof *unpolled))) {
        keep(unpolled, arriving->qp, span, from, 0);
        return true;
    }
    if (!arriving->placement->out_of_order)
        return span_write_now(span, from, placing);
    if (placing & PLACE_END_LAST || (info->operation == OPERATION_SEND && info->traits & ENDS_MESSAGE))
        return place_end(arriving->placement, span, from, length);
    return !length || place_middle(arriving, span, from, length);
}

struct placement *placement_new(void)
{
    const char *scatters = getenv("MLX5_SCATTER_TO_CQE");
    struct placement habits = {.out_of_order = profile_get(PROFILE_PLACES_OUT_OF_ORDER)};

    if (!scatters || strcmp(scatters, "0") != 0)
        habits.max_polled = (uint32_t)profile_get(PROFILE_SCATTER_TO_CQE);
    struct placement *placement = habits.max_polled || habits.out_of_order ? malloc(sizeof *placement) : NULL;
    if (placement)
        *placement = habits;
    return placement;
}

void placement_begin(struct arriving *arriving)
{
    arriving->placer.place = place;
    memory_divert(&arriving->placer);
}

/* Bytes that no completion has taken belong to one that failed, or found no room. */
void placement_end(void)
{
    memory_divert(NULL);
    free(placement_take_unpolled());
}

struct late_bytes *placement_take_unpolled(void)
{
    struct late_bytes *late = unpolled;

    unpolled = NULL;
    return late;
}
