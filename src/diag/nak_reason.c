#include "diag/nak_reason.h"

#include <stdio.h>
#include <stdlib.h>

#include "diag/check/check.h"
#include "diag/peer_query.h"
#include "fabric/control_socket.h"
#include "os/control.h"
#include "os/descriptor.h"

/* A reason whose NAK never comes stays until this many newer ones have. */
enum { MAX_KEPT = 1024 };

/* Passes between processes. */
struct notice {
    uint32_t responder, requester;
    char reason[FAILURE_TEXT_SIZE];
};

struct kept_notice {
    struct list_node node;
    struct notice notice;
};

static struct kept_notices {
    struct lock lock; /* a leaf, after the control socket's */
    struct list notices;
    unsigned count;
} kept;

static void discard(struct kept_notice *entry)
{
    list_remove(&kept.notices, &entry->node);
    kept.count--;
    free(entry);
}

static void keep(const void *body, size_t size)
{
    struct kept_notice *entry = size == sizeof entry->notice ? malloc(sizeof *entry) : NULL;
    if (!entry)
        return;
    memcpy(&entry->notice, body, size);
    entry->notice.reason[sizeof entry->notice.reason - 1] = '\0';

    lock_take(&kept.lock);
    if (kept.count == MAX_KEPT)
        discard(LIST_FIRST_ITEM(&kept.notices, struct kept_notice, node));
    list_append(&kept.notices, &entry->node);
    kept.count++;
    lock_give(&kept.lock);
}

static void take_notice(const void *body, size_t size)
{
    keep(body, size);
    check_take_notice(body, size);
}

static void forget_notices(void)
{
    kept = (struct kept_notices){0};
    check_forget_notices();
}

void nak_reasons_start(void)
{
    static struct fork_handler on_fork = {.child = forget_notices};

    control_on_fork(&on_fork);
    control_socket_handle_notices(take_notice);
}

void nak_reason_send(const struct diag_qp *responder, const struct text *reason)
{
    const struct qp *qp = &responder->engine->qp;
    struct notice notice = {.responder = qp->number, .requester = qp->attr.dest_qp_num};

    if (!peer_is_local(responder))
        return;
    int fd = control_socket_connect(qpn_slot(notice.requester), CONTROL_NOTICE);
    if (fd < 0)
        return;
    snprintf(notice.reason, sizeof notice.reason, "%.*s", (int)sizeof notice.reason - 1, reason->bytes);
    control_socket_send(fd, CONTROL_NOTICE, &notice, sizeof notice, -1);
    descriptor_close(fd);
}

bool nak_reason_add(struct text *text, const struct diag_qp *requester)
{
    const struct qp *qp = &requester->engine->qp;
    struct notice latest = {0};

    if (!peer_is_local(requester))
        return false;
    control_socket_read_notices();
    lock_take(&kept.lock);
    LIST_EACH (struct kept_notice, entry, &kept.notices, node) {
        if (entry->notice.requester == qp->number && entry->notice.responder == qp->attr.dest_qp_num) {
            latest = entry->notice;
            discard(entry);
        }
    }
    lock_give(&kept.lock);
    if (latest.reason[0])
        text_add(text, "at the peer, %s", latest.reason);
    return latest.reason[0];
}
