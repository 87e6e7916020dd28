#include "diag/first_message.h"

#include <limits.h>
#include <stdlib.h>

#include "diag/inquiry.h"
#include "diag/loopback.h"
#include "engine/timers.h"
#include "os/clock.h"
#include "os/log.h"
#include "verbs/adapter.h"
#include "verbs/qp.h"

struct first_message {
    struct path path;
    uint32_t dest_qp;
};

/* A bit for each of this process's QP numbers that has been in use. The worker's lock covers it. */
static uint8_t used_numbers[(UINT16_MAX + 1) / CHAR_BIT];

void first_message_note_reset(const struct verbs_qp *vqp)
{
    uint16_t index = (uint16_t)vqp->engine.qp.number;
    used_numbers[index / CHAR_BIT] |= 1 << index % CHAR_BIT;
}

static bool has_ever_existed(uint32_t number)
{
    uint16_t index = (uint16_t)number;
    return verbs_qp_find(number) || used_numbers[index / CHAR_BIT] & 1 << index % CHAR_BIT;
}

static void report_loss(const struct verbs_qp *vqp, const struct first_message *message)
{
    static struct log_limit limit;
    struct text text = {0};

    if (!loopback_may_be_remote(&message->path) || !log_limit_allows(&limit))
        return;
    text_add(&text, "QP 0x%x: its message to ", vqp->engine.qp.number);
    text_add_qp(&text, message->dest_qp, &message->path.destination);
    text_add(&text, " is lost: this host has no such QP. Check the QP number");
    loopback_add_hint(&text, &message->path);
    log_print(LOG_WARN, "%s.", text.bytes);
}

void first_message_check(struct verbs_qp *vqp, const struct path *path, uint32_t dest_qp)
{
    struct first_message message = {*path, dest_qp};

    /* A link that is full is offered the message again. */
    if (vqp->trouble.first_message_checked)
        return;
    vqp->trouble.first_message_checked = true;
    if (!log_enabled(LOG_WARN) || !loopback_leads_here(path) || vqp->engine.counters[COUNTER_RECEIVED_PACKETS])
        return;
    if (qpn_slot(dest_qp) != qpn_slot(vqp->engine.qp.number)) {
        if (!link_is_shared(&vqp->engine.route) && inquiry_slot_is_free(qpn_slot(dest_qp)))
            report_loss(vqp, &message);
        return;
    }
    /* Our own QPs can be looked up only under the worker's lock, which the timers run under. */
    vqp->trouble.first_message = malloc(sizeof message);
    if (!vqp->trouble.first_message)
        return;
    *vqp->trouble.first_message = message;
    timers_arm(&vqp->engine, MIN(vqp->engine.armed_for, clock_now()));
}

void first_message_review(struct verbs_qp *vqp)
{
    struct first_message *message = vqp->trouble.first_message;

    if (message && !has_ever_existed(message->dest_qp))
        report_loss(vqp, message);
    free(message);
    vqp->trouble.first_message = NULL;
}
