/*
 * The InfiniBand connection manager. It takes messages, calls and the time, and gives back messages, events and the
 * next deadline. It resends much sooner than the standard's timers, and gives up no sooner than they would.
 */
#pragma once

#include "base/heap.h"
#include "base/table.h"
#include "cm/record.h"

enum cm_state {
    CM_REQ_SENT,
    CM_REQ_RECEIVED,
    CM_REP_SENT,
    CM_REP_RECEIVED,
    CM_ESTABLISHED,
    CM_DREQ_SENT,
    CM_DREQ_RECEIVED,
    CM_SIDR_SENT,
    CM_SIDR_RECEIVED,
    CM_TIME_WAIT, /* over, but still answering repeated messages */
    CM_CLOSED,
};

enum cm_event {
    CM_EVENT_REPLY,    /* with the REP or SIDR_REP */
    CM_EVENT_REJECTED, /* with the REJ */
    CM_EVENT_UNREACHABLE,
    CM_EVENT_ESTABLISHED, /* on the passive side only */
    CM_EVENT_DISCONNECTED,
    CM_EVENT_DISCONNECT_UNANSWERED,
    CM_EVENT_TIME_WAIT_OVER,
};

/* The standard's timer codes and retry count, as Linux sets them. */
enum { CM_RESPONSE_TIMEOUT = 20, CM_SERVICE_TIMEOUT = 24, CM_MAX_RETRIES = 15 };

/* How many finished connections without an owner are remembered. */
enum { CM_MAX_REMEMBERED = 256 };

struct cm_connection {
    void *owner; /* NULL once released */
    enum cm_state state;
    bool passive;
    struct path path; /* towards the peer */
    uint32_t local_id, remote_id;
    struct cm_message request, reply; /* the REQ and the REP, or their SIDR forms, whoever sent them */
    bool peer_needs_time;             /* it has sent an MRA */

    /* The rest is private. */
    struct cm *cm;
    struct cm_message final_message; /* our REJ or SIDR_REP, to repeat; its type is 0 if there is none */
    uint64_t disconnect_transaction;
    bool disconnect_when_established, was_disconnected;
    struct heap_node timer;
    uint64_t resend_interval, give_up_at;
    struct table_node by_id, by_request, by_peer_qp;
    struct list_node node, remembered;
};

/* None of these may call back into the state machine. */
struct cm_operations {
    void (*send)(struct cm *cm, const struct path *path, const struct cm_message *message);
    /* Only for connections that have an owner. `message` may be NULL. */
    void (*report)(struct cm_connection *connection, enum cm_event event, const struct cm_message *message);
    /* Comes before the message that makes the change necessary. */
    void (*set_record)(struct cm *cm, const struct cm_record *record);
};

struct cm {
    const struct cm_operations *operations;
    uint8_t slot;
    uint64_t random;
    struct table ids, requests, peer_qps;
    struct heap timers;
    struct list connections, remembered;
    size_t connection_count, remembered_count;
};

/* Communication IDs get `slot` as their top byte. */
void cm_init(struct cm *cm, const struct cm_operations *operations, uint8_t slot, uint64_t seed);

/* Frees every connection, and tells nobody. */
void cm_destroy(struct cm *cm);

/* Sends a REQ or SIDR_REQ, after filling in its IDs and the CM's own timers. NULL if there is no memory. */
struct cm_connection *cm_connect(struct cm *cm, const struct path *path, const struct cm_message *request, void *owner,
                                 uint64_t now);

/*
 * Takes a message that came along `path`. Returns true if it is a new REQ or SIDR_REQ, which the caller may admit,
 * refuse (cm/answers.h), or ignore so that the peer tries again.
 */
bool cm_receive(struct cm *cm, const struct path *path, const struct cm_message *message, uint64_t now);

/* Makes a connection for a new request; `path` leads back to its sender. NULL if there is no memory. */
struct cm_connection *cm_admit(struct cm *cm, const struct path *path, const struct cm_message *request, void *owner);

/* These return false, and do nothing, in a state that does not allow them. */

/* Sends the REP or SIDR_REP, after filling in its type and IDs. */
bool cm_accept(struct cm_connection *connection, const struct cm_message *reply, uint64_t now);

/* Answers a REP with an RTU. */
bool cm_confirm(struct cm_connection *connection);

/* Refuses a REQ, REP or SIDR_REQ. `size` must fit the message. */
bool cm_reject(struct cm_connection *connection, enum reject_reason reason, const void *data, size_t size,
               uint64_t now);

/* A packet has reached the passive QP, which is as good as an RTU. */
bool cm_notify_established(struct cm_connection *connection, uint64_t now);

/* Sends a DREQ, or the DREP that is owed. Does nothing in other states. */
void cm_disconnect(struct cm_connection *connection, uint64_t now);

/* Gives the connection up. It is refused or disconnected as need be, and freed when the peer has been told. */
void cm_release(struct cm_connection *connection, uint64_t now);

/* Runs the timers that are due. */
void cm_expire(struct cm *cm, uint64_t now);
uint64_t cm_deadline(const struct cm *cm);

/* A connection whose REQ or SIDR_REQ to this address has had no answer at all, or NULL. It searches them all. */
const struct cm_connection *cm_find_unanswered(const struct cm *cm, const struct gid *address);

/* Repeats the record of every connection that is open. */
void cm_repeat_records(struct cm *cm);

/* The code of a QP's ACK timeout, from those of the path's round trip and of the responder's delay. */
uint8_t cm_ack_timeout(uint8_t round_trip, uint8_t ack_delay);

/* The QP that a REP offers. */
static inline uint32_t cm_reply_qpn(const struct cm_connection *connection)
{
    return connection->request.transport == CM_EXTENDED ? connection->reply.eec : connection->reply.qpn;
}

static inline uint32_t cm_local_qpn(const struct cm_connection *connection)
{
    return connection->passive ? cm_reply_qpn(connection) : connection->request.qpn;
}

static inline uint32_t cm_remote_qpn(const struct cm_connection *connection)
{
    return connection->passive ? connection->request.qpn : cm_reply_qpn(connection);
}
