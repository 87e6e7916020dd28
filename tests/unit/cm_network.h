/* Two connection managers on a link in virtual time, for the cm_*_test programs. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "cm/answers.h"
#include "cm/cm.h"

enum { MAX_IN_FLIGHT = 4096, MAX_EVENTS = 8 };

struct flight {
    uint64_t due;
    struct path path;
    uint8_t mad[MAD_SIZE];
};

/* The owner of one connection. */
struct user {
    struct cm_connection *connection;
    enum cm_event events[MAX_EVENTS];
    unsigned event_count;
    struct cm_message message; /* of the last event that had one */
};

static struct network {
    struct cm active, passive;
    uint64_t now, random;
    unsigned loss, duplication; /* percentages */
    uint64_t longest_delay;
    struct flight flights[MAX_IN_FLIGHT];
    unsigned flight_count;
    struct cm_record last_record;
} net;

static const struct path forward = {.source = {{[10] = 0xff, 0xff, 10, 0, 0, 1}},
                                    .destination = {{[10] = 0xff, 0xff, 10, 0, 0, 2}}};

static inline bool chance(unsigned percent)
{
    return random_next(&net.random) % 100 < percent;
}

static inline void net_send(struct cm *cm, const struct path *path, const struct cm_message *message)
{
    for (int copies = chance(net.loss) ? 0 : 1 + chance(net.duplication); copies > 0; copies--) {
        assert_true(net.flight_count < MAX_IN_FLIGHT);
        struct flight *flight = &net.flights[net.flight_count++];
        flight->due = net.now + random_next(&net.random) % (net.longest_delay + 1);
        flight->path = *path;
        mad_build(flight->mad, message);
    }
}

static inline void net_report(struct cm_connection *connection, enum cm_event event, const struct cm_message *message)
{
    struct user *user = connection->owner;
    assert_true(user->event_count < MAX_EVENTS);
    user->events[user->event_count++] = event;
    if (message)
        user->message = *message;
}

static inline void net_set_record(struct cm *cm, const struct cm_record *record)
{
    assert_int_equal(cm_id_slot(record->local_id), cm->slot);
    net.last_record = *record;
}

static inline void net_start(uint64_t seed)
{
    static const struct cm_operations operations = {net_send, net_report, net_set_record};

    net.now = net.longest_delay = net.loss = net.duplication = net.flight_count = 0;
    net.random = seed;
    cm_init(&net.active, &operations, 1, random_next(&net.random));
    cm_init(&net.passive, &operations, 2, random_next(&net.random));
}

/* Takes a message off the link. */
static inline struct cm_message net_take(unsigned index, struct path *path)
{
    struct cm_message message;
    assert_true(index < net.flight_count);
    assert_true(mad_parse(&message, net.flights[index].mad));
    *path = net.flights[index].path;
    memmove(&net.flights[index], &net.flights[index + 1], (--net.flight_count - index) * sizeof(struct flight));
    return message;
}

/* Returns whether it is a new request. */
static inline bool net_deliver(const struct path *path, const struct cm_message *message)
{
    bool to_passive = gid_equal(&path->destination, &forward.destination);
    return cm_receive(to_passive ? &net.passive : &net.active, path, message, net.now);
}

static inline void user_connect(struct user *user, enum cm_type type, uint32_t qpn)
{
    struct cm_message request = {.type = type, .service_id = qpn, .guid = 1, .qpn = qpn, .ack_timeout = 17};
    *user = (struct user){.connection = cm_connect(&net.active, &forward, &request, user, net.now)};
    assert_non_null(user->connection);
}

static inline void user_admit(struct user *user, const struct cm_message *request)
{
    struct path back = cm_reverse_path(&forward);
    *user = (struct user){.connection = cm_admit(&net.passive, &back, request, user)};
    assert_non_null(user->connection);
}

static inline bool user_accept(struct user *user, uint32_t qpn)
{
    return cm_accept(user->connection, &(struct cm_message){.guid = 2, .qpn = qpn}, net.now);
}

static inline void user_release(struct user *user)
{
    cm_release(user->connection, net.now);
    user->connection = NULL;
}

static inline unsigned user_count(const struct user *user, enum cm_event event)
{
    unsigned count = 0;
    for (unsigned i = 0; i < user->event_count; i++)
        count += user->events[i] == event;
    return count;
}
