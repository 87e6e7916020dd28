#include "ucma/unanswered.h"

#include "diag/loopback.h"
#include "link/known_cause.h"
#include "os/clock.h"
#include "os/lab_state.h"
#include "os/log.h"
#include "verbs/adapter.h"
#include "verbs/device.h"

/* By then a REQ has been sent seven times and a SIDR_REQ four times. */
#define WARNING_DELAY MILLISECONDS(1800)

enum { MAX_WATCHED = 16 };

/* An address that has been sent a request, and has sent nothing since. */
static struct watched {
    struct gid address;
    uint64_t since; /* 0 in a free entry */
    bool warned;
} watched[MAX_WATCHED];

static struct watched *find(const struct gid *address)
{
    for (struct watched *entry = watched; entry < watched + MAX_WATCHED; entry++)
        if (entry->since && gid_equal(&entry->address, address))
            return entry;
    return NULL;
}

/* A free entry, or else the oldest that has been reported. An address that finds none tries again with its resend. */
static struct watched *find_room(void)
{
    struct watched *oldest = NULL;

    for (struct watched *entry = watched; entry < watched + MAX_WATCHED; entry++) {
        if (!entry->since)
            return entry;
        if (entry->warned && (!oldest || entry->since < oldest->since))
            oldest = entry;
    }
    return oldest;
}

void unanswered_sent(const struct path *path, uint64_t now)
{
    struct watched *room = find(&path->destination) ? NULL : find_room();
    if (room)
        *room = (struct watched){.address = path->destination, .since = now};
}

void unanswered_heard(const struct gid *address)
{
    struct watched *entry = find(address);
    if (entry)
        entry->since = 0;
}

uint64_t unanswered_deadline(void)
{
    uint64_t deadline = NEVER;

    for (const struct watched *entry = watched; entry < watched + MAX_WATCHED; entry++)
        if (entry->since && !entry->warned)
            deadline = MIN(deadline, entry->since + WARNING_DELAY);
    return deadline;
}

static bool is_local(const struct cm_connection *connection)
{
    return device_with_gid(&connection->path.destination, NULL);
}

static void add_likely_causes(struct text *text, const struct cm_connection *connection)
{
    struct gid_text peer = gid_text(&connection->path.destination);

    if (is_local(connection))
        text_add(text,
                 "the address is this host's. Check that the listener is not stopped and takes its events, and that "
                 "no firewall drops UDP port %u",
                 settings()->port);
    else
        text_add(text,
                 "check that the server is running there, with --netdev and the same --port, and that UDP port %u is "
                 "open both ways and crosses no NAT; `uroce doctor %s` tests the path",
                 settings()->port, peer.text);
    if (connection->request.type == CM_SIDR_REQ)
        text_add(text, ". A UD listener is also silent until it calls rdma_accept");
    if (settings()->fault)
        text_add(text, "; or else --fault is the cause");
}

static void add_cause(struct text *text, const struct cm_connection *connection)
{
    const struct watched *entry = find(&connection->path.destination);
    const struct device *device = device_with_gid(&connection->path.source, NULL);
    struct known_cause known;
    char in_lab[LAB_CAUSE_SIZE];

    if (device && device->port.down)
        text_add(text, "the port of %s is down. Bring it up", device->ibv.name);
    else if (lab_explain_silence(&connection->path.source, &connection->path.destination, in_lab))
        text_add(text, "%s", in_lab);
    else if (entry && known_cause_find(&adapter_worker()->links, &entry->address, 0, entry->since, &known))
        text_add(text, "%s", known.text);
    else if (!loopback_add_remote_destination(text, &connection->path))
        add_likely_causes(text, connection);
}

static void explain_wait(const struct cm_connection *connection, uint64_t waited)
{
    static struct log_limit limit;
    struct text text = {0};

    /* On this host a request without a listener is refused, so a SIDR_REQ is only waiting for rdma_accept. */
    bool is_slow_listener = connection->request.type == CM_SIDR_REQ && is_local(connection) && !settings()->fault;
    enum log_level level = is_slow_listener ? LOG_INFO : LOG_WARN;
    if (!log_enabled(level) || !log_limit_allows(&limit))
        return;
    add_cause(&text, connection);
    log_print(level, "rdma_connect to port %u of %s has had no answer for %.0f s: %s.",
              (uint16_t)connection->request.service_id, gid_text(&connection->path.destination).text,
              (double)waited / 1e9, text.bytes);
}

void unanswered_review(const struct cm *cm, uint64_t now)
{
    for (struct watched *entry = watched; entry < watched + MAX_WATCHED; entry++) {
        if (!entry->since || entry->warned || now < entry->since + WARNING_DELAY)
            continue;
        const struct cm_connection *connection = cm_find_unanswered(cm, &entry->address);
        if (connection) {
            entry->warned = true;
            explain_wait(connection, now - entry->since);
        } else {
            entry->since = 0;
        }
    }
}

void unanswered_explain_timeout(const struct cm_connection *connection)
{
    static struct log_limit limit;
    struct text text = {0};

    if (!log_enabled(LOG_WARN) || !log_limit_allows(&limit))
        return;
    if (connection->passive)
        text_add(&text, "its request came, but it never confirmed our reply. Check that it is still running, and that "
                        "packets can reach it");
    else if (connection->peer_needs_time)
        text_add(&text, "it has the request, but never called rdma_accept or rdma_reject");
    else
        add_cause(&text, connection);
    log_print(LOG_WARN, "the connection manager of %s does not answer: %s.",
              gid_text(&connection->path.destination).text, text.bytes);
}

void unanswered_forget(void)
{
    memset(watched, 0, sizeof watched);
}
