#include "diag/first_message.h"

#include <limits.h>
#include <stdlib.h>

#include "diag/loopback.h"
#include "diag/message.h"
#include "diag/peer_query.h"
#include "engine/timers.h"
#include "os/clock.h"
#include "os/log.h"

struct first_message {
    struct path path;
    uint32_t dest_qp;
};

/* A bit for each of this process's QP numbers that has been in use. The worker's lock covers it. */
static uint8_t used_numbers[(UINT16_MAX + 1) / CHAR_BIT];

void first_message_note_reset(const struct diag_qp *dqp)
{
    uint16_t index = (uint16_t)dqp->engine->qp.number;
    used_numbers[index / CHAR_BIT] |= 1 << index % CHAR_BIT;
}

static bool has_ever_existed(struct worker *worker, uint32_t number)
{
    uint16_t index = (uint16_t)number;
    return worker_find_qp(worker, number) || used_numbers[index / CHAR_BIT] & 1 << index % CHAR_BIT;
}

struct loss_message {
    struct message message;
    struct path path;
};

static bool finish_loss(struct message *message)
{
    const struct path *path = &CONTAINER_OF(message, struct loss_message, message)->path;

    if (!loopback_may_be_remote(path))
        return false;
    loopback_add_hint(&message->text, path);
    return true;
}

static void report_loss(const struct diag_qp *dqp, const struct first_message *lost)
{
    struct loss_message loss = {{.level = LOG_WARN, .finish = finish_loss}, lost->path};
    struct text *text = &loss.message.text;

    text_add(text, "QP 0x%x: its message to ", dqp->engine->qp.number);
    text_add_qp(text, lost->dest_qp, &lost->path.destination);
    text_add(text, " is lost: this host has no such QP. Check the QP number");
    message_post(&loss.message, sizeof loss);
}

void first_message_check(struct diag_qp *dqp, const struct path *path, uint32_t dest_qp)
{
    struct first_message message = {*path, dest_qp};

    /* A link that is full is offered the message again. */
    if (dqp->explain.first_message_checked)
        return;
    dqp->explain.first_message_checked = true;
    if (!log_enabled(LOG_WARN) || !loopback_leads_here(path) || dqp->engine->counters[COUNTER_RECEIVED_PACKETS])
        return;
    if (qpn_slot(dest_qp) != qpn_slot(dqp->engine->qp.number)) {
        if (!link_is_shared(&dqp->engine->route) && slot_is_free(qpn_slot(dest_qp)))
            report_loss(dqp, &message);
        return;
    }
    /* Our own QPs can be looked up only under the worker's lock, which the timers run under. */
    dqp->explain.first_message = malloc(sizeof message);
    if (!dqp->explain.first_message)
        return;
    *dqp->explain.first_message = message;
    timers_arm(dqp->engine, MIN(dqp->engine->armed_for, clock_now()));
}

void first_message_review(struct diag_qp *dqp)
{
    struct first_message *message = dqp->explain.first_message;

    if (message && !has_ever_existed(dqp->engine->worker, message->dest_qp))
        report_loss(dqp, message);
    free(message);
    dqp->explain.first_message = NULL;
}
