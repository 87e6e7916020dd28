#include "cm/connection.h"

#include <stdlib.h>

#define FIRST_RESEND MILLISECONDS(25)
/* Linux takes a SIDR_REQ that crosses its answer for a new request, so those are repeated less eagerly. */
#define FIRST_SIDR_RESEND MILLISECONDS(200)
/* The peer has the message, so a resend can only recover a lost answer. */
#define RESEND_AFTER_MRA MILLISECONDS(400)
/* As long as a peer with the usual timers goes on asking. */
#define FINAL_MESSAGE_TIME MILLISECONDS(80000)

static uint64_t duration_of(uint8_t code)
{
    return 4096ULL << code;
}

void cm_init(struct cm *cm, const struct cm_operations *operations, uint8_t slot, uint64_t seed)
{
    *cm = (struct cm){.operations = operations, .slot = slot, .random = seed};
    cm->requests.seed = random_next(&cm->random);
    cm->peer_qps.seed = random_next(&cm->random);
}

void cm_destroy(struct cm *cm)
{
    LIST_EACH (struct cm_connection, connection, &cm->connections, node)
        connection_free(connection);
}

struct cm_connection *connection_create(struct cm *cm, const struct path *path, const struct cm_message *request,
                                        void *owner)
{
    struct cm_connection *connection = malloc(sizeof *connection);
    if (!connection || !heap_reserve(&cm->timers, cm->connection_count + 1)) {
        free(connection);
        return NULL;
    }
    *connection =
        (struct cm_connection){.owner = owner, .state = CM_CLOSED, .path = *path, .request = *request, .cm = cm};
    do
        connection->local_id = (uint32_t)cm->slot << 24 | (uint32_t)(random_next(&cm->random) >> 40);
    while (table_find(&cm->ids, connection->local_id));
    table_insert(&cm->ids, &connection->by_id, connection->local_id);
    list_append(&cm->connections, &connection->node);
    cm->connection_count++;
    return connection;
}

void connection_free(struct cm_connection *connection)
{
    struct cm *cm = connection->cm;

    heap_remove(&cm->timers, &connection->timer);
    table_remove(&cm->ids, &connection->by_id);
    table_remove(&cm->requests, &connection->by_request);
    table_remove(&cm->peer_qps, &connection->by_peer_qp);
    cm->remembered_count -= connection->remembered.linked;
    list_remove(&cm->remembered, &connection->remembered);
    list_remove(&cm->connections, &connection->node);
    heap_reserve(&cm->timers, --cm->connection_count);
    free(connection);
}

static uint32_t flags_in(enum cm_state state)
{
    switch (state) {
    case CM_REQ_SENT:
    case CM_REQ_RECEIVED:
    case CM_REP_RECEIVED:
        return RECORD_REJECT;
    case CM_REP_SENT: /* the peer may or may not have the REP */
        return RECORD_DISCONNECT | RECORD_REJECT;
    case CM_ESTABLISHED:
    case CM_DREQ_SENT:
    case CM_DREQ_RECEIVED:
        return RECORD_DISCONNECT;
    default:
        return 0;
    }
}

static void send_record(const struct cm_connection *connection)
{
    struct cm_record record = {.path = connection->path,
                               .guid = connection->request.guid,
                               .local_id = connection->local_id,
                               .remote_id = connection->remote_id,
                               .local_qpn = cm_local_qpn(connection),
                               .remote_qpn = cm_remote_qpn(connection),
                               .flags = flags_in(connection->state) | (connection->passive ? RECORD_PASSIVE : 0)};
    connection->cm->operations->set_record(connection->cm, &record);
}

void cm_repeat_records(struct cm *cm)
{
    LIST_EACH (struct cm_connection, connection, &cm->connections, node)
        if (flags_in(connection->state))
            send_record(connection);
}

void connection_enter(struct cm_connection *connection, enum cm_state state)
{
    bool flags_change = flags_in(state) != flags_in(connection->state) || state == CM_REP_RECEIVED;

    connection->state = state;
    heap_remove(&connection->cm->timers, &connection->timer);
    if (state > CM_ESTABLISHED)
        table_remove(&connection->cm->peer_qps, &connection->by_peer_qp);
    if (flags_change)
        send_record(connection);
}

struct cm_message connection_message(const struct cm_connection *connection, enum cm_type type)
{
    bool disconnecting = type == CM_DREQ || type == CM_DREP;
    return (struct cm_message){
        .type = type,
        .transaction_id = disconnecting ? connection->disconnect_transaction : connection->request.transaction_id,
        .local_id = connection->local_id,
        .remote_id = connection->remote_id,
        .qpn = type == CM_DREQ ? cm_remote_qpn(connection) : 0,
        .subject = connection->passive ? SUBJECT_REQ : SUBJECT_REP,
        .service_timeout = CM_SERVICE_TIMEOUT,
    };
}

void connection_send(const struct cm_connection *connection, const struct cm_message *message)
{
    connection->cm->operations->send(connection->cm, &connection->path, message);
}

void connection_send_plain(const struct cm_connection *connection, enum cm_type type)
{
    struct cm_message message = connection_message(connection, type);
    connection_send(connection, &message);
}

void connection_report(struct cm_connection *connection, enum cm_event event, const struct cm_message *message)
{
    if (connection->owner)
        connection->cm->operations->report(connection, event, message);
}

/* How long the standard waits for each answer. */
static uint64_t standard_timeout(const struct cm_connection *connection)
{
    const struct cm_message *request = &connection->request;

    if (request->type == CM_SIDR_REQ)
        return duration_of(CM_RESPONSE_TIMEOUT);
    if (connection->passive)
        return MAX(duration_of(request->local_response_timeout), FIRST_RESEND);
    return duration_of(request->remote_response_timeout) + duration_of(request->ack_timeout);
}

static uint64_t attempts(const struct cm_connection *connection)
{
    return connection->request.max_retries + 1U;
}

static void schedule_resend(struct cm_connection *connection, uint64_t now)
{
    /* The jitter spreads out the resends of a burst that overran a queue. */
    uint64_t interval = connection->resend_interval;
    uint64_t due = now + interval - random_next(&connection->cm->random) % (interval / 4);

    heap_set(&connection->cm->timers, &connection->timer, MIN(due, connection->give_up_at));
    connection->resend_interval = MIN(2 * interval, standard_timeout(connection));
}

static void send_question(struct cm_connection *connection, uint64_t now)
{
    schedule_resend(connection, now);
    if (connection->state == CM_DREQ_SENT)
        connection_send_plain(connection, CM_DREQ);
    else
        connection_send(connection, connection->passive ? &connection->reply : &connection->request);
}

void connection_ask(struct cm_connection *connection, enum cm_state state, uint64_t now)
{
    connection_enter(connection, state);
    connection->resend_interval = state == CM_SIDR_SENT ? FIRST_SIDR_RESEND : FIRST_RESEND;
    connection->give_up_at = now + attempts(connection) * standard_timeout(connection);
    send_question(connection, now);
}

void connection_wait_longer(struct cm_connection *connection, uint8_t service_timeout, uint64_t now)
{
    if (connection->peer_needs_time)
        return;
    uint64_t timeout = duration_of(service_timeout) + duration_of(connection->request.ack_timeout);
    connection->peer_needs_time = true;
    connection->give_up_at = MAX(connection->give_up_at, now + attempts(connection) * timeout);
    connection->resend_interval = MAX(connection->resend_interval, RESEND_AFTER_MRA);
    schedule_resend(connection, now);
}

const struct cm_connection *cm_find_unanswered(const struct cm *cm, const struct gid *address)
{
    LIST_EACH (struct cm_connection, connection, &cm->connections, node) {
        bool is_asking = connection->state == CM_REQ_SENT || connection->state == CM_SIDR_SENT;
        if (is_asking && !connection->peer_needs_time && gid_equal(&connection->path.destination, address))
            return connection;
    }
    return NULL;
}

void connection_remember(struct cm_connection *connection)
{
    struct cm *cm = connection->cm;

    if (cm->remembered_count == CM_MAX_REMEMBERED)
        connection_free(LIST_FIRST_ITEM(&cm->remembered, struct cm_connection, remembered));
    list_append(&cm->remembered, &connection->remembered);
    cm->remembered_count++;
}

void connection_finish(struct cm_connection *connection, uint64_t now)
{
    uint64_t time = connection->final_message.type ? FINAL_MESSAGE_TIME : duration_of(connection->request.ack_timeout);

    connection_enter(connection, CM_TIME_WAIT);
    heap_set(&connection->cm->timers, &connection->timer, now + time);
    if (!connection->owner)
        connection_remember(connection);
}

void connection_establish(struct cm_connection *connection, uint64_t now)
{
    connection_enter(connection, CM_ESTABLISHED);
    connection_report(connection, CM_EVENT_ESTABLISHED, NULL);
    if (connection->disconnect_when_established)
        cm_disconnect(connection, now);
}

static void end_time_wait(struct cm_connection *connection)
{
    connection_enter(connection, CM_CLOSED);
    table_remove(&connection->cm->requests, &connection->by_request);
    if (connection->was_disconnected)
        connection_report(connection, CM_EVENT_TIME_WAIT_OVER, NULL);
    if (!connection->owner)
        connection_free(connection);
}

static void give_up(struct cm_connection *connection, uint64_t now)
{
    connection->was_disconnected = connection->state == CM_DREQ_SENT;
    connection_finish(connection, now);
    connection_report(connection, connection->was_disconnected ? CM_EVENT_DISCONNECT_UNANSWERED : CM_EVENT_UNREACHABLE,
                      NULL);
}

static void resend(struct cm_connection *connection, uint64_t now)
{
    /* Time that this process spent stopped does not count against the peer. */
    connection->give_up_at += now - connection->timer.due;
    send_question(connection, now);
}

void cm_expire(struct cm *cm, uint64_t now)
{
    for (struct heap_node *timer; (timer = heap_first(&cm->timers)) && timer->due <= now;) {
        struct cm_connection *connection = CONTAINER_OF(timer, struct cm_connection, timer);
        if (connection->state == CM_TIME_WAIT)
            end_time_wait(connection);
        else if (timer->due >= connection->give_up_at)
            give_up(connection, now);
        else
            resend(connection, now);
    }
}

uint64_t cm_deadline(const struct cm *cm)
{
    const struct heap_node *timer = heap_first(&cm->timers);
    return timer ? timer->due : NEVER;
}

uint8_t cm_ack_timeout(uint8_t round_trip, uint8_t ack_delay)
{
    /* The codes are logarithms, so the smaller one matters only when it is close. */
    int code = MAX(round_trip, ack_delay) + (abs(round_trip - ack_delay) <= 1);
    return (uint8_t)MIN(code, 31);
}
