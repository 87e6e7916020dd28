/*
 * Two connection managers, with the input in charge of their users, the clock and the link. Messages are delivered,
 * dropped, repeated or damaged. In the end every connection must run out by itself.
 */
#include "cm/answers.h"
#include "cm/cm.h"
#include "input.h"

enum { USERS = 8, HISTORY = 64, MAX_STEPS = 300 };

static struct cm managers[2];
static struct cm_connection *users[USERS];
static uint64_t now;
static unsigned sent, delivered;
static struct flight {
    struct cm *from;
    uint8_t mad[MAD_SIZE];
} flights[HISTORY];

static struct path path_from(const struct cm *cm)
{
    return (struct path){.source = gid_from_ipv4((uint8_t[]){10, 0, 0, cm->slot}),
                         .destination = gid_from_ipv4((uint8_t[]){10, 0, 0, 3 - cm->slot})};
}

static void send_message(struct cm *cm, const struct path *path, const struct cm_message *message)
{
    struct flight *flight = &flights[sent++ % HISTORY];
    flight->from = cm;
    mad_build(flight->mad, message);
    REQUIRE(mad_parse(&(struct cm_message){0}, flight->mad));
}

static void report(struct cm_connection *connection, enum cm_event event, const struct cm_message *message)
{
    REQUIRE(*(struct cm_connection **)connection->owner == connection);
}

static void set_record(struct cm *cm, const struct cm_record *record)
{
    REQUIRE(cm_id_slot(record->local_id) == cm->slot);
}

static void deliver(struct flight flight)
{
    struct cm *to = &managers[flight.from == managers];
    struct path path = path_from(flight.from), back = cm_reverse_path(&path);
    struct cm_message message;

    if (!mad_parse(&message, flight.mad) || !cm_receive(to, &path, &message, now))
        return;
    cm_ip_header_parse(&(struct cm_ip_header){0}, message.private_data);
    struct cm_connection **user = &users[take(USERS)];
    if (*user) {
        struct cm_message refusal = cm_refusal(&message, REJECT_NO_RESOURCES);
        send_message(to, &back, &refusal);
    } else {
        *user = cm_admit(to, &back, &message, user);
    }
}

static void tamper(void)
{
    struct flight flight = flights[(sent - 1 - take(MIN(sent, HISTORY))) % HISTORY];
    uint32_t how = take(4);

    /* The type's low byte; then the IDs and the other fields. */
    if (how & 1)
        flight.mad[17] = (uint8_t)(CM_REQ + take(CM_SIDR_REP - CM_REQ + 1));
    if (how & 2)
        take_damage(flight.mad, MAD_SIZE);
    deliver(flight);
}

static void act(struct cm_connection **user)
{
    struct cm_message message = {.guid = 1, .qpn = take(4), .ack_timeout = 14};
    uint32_t action = take(6);

    if (!*user) {
        struct cm *cm = &managers[action & 1];
        struct path path = path_from(cm);
        message.type = action < 4 ? CM_REQ : CM_SIDR_REQ;
        *user = cm_connect(cm, &path, &message, user, now);
    } else if (action == 0) {
        cm_accept(*user, &message, now);
    } else if (action == 1) {
        cm_confirm(*user);
    } else if (action == 2) {
        cm_reject(*user, REJECT_CONSUMER, "no", 2, now);
    } else if (action == 3) {
        cm_notify_established(*user, now);
    } else if (action == 4) {
        cm_disconnect(*user, now);
    } else {
        cm_release(*user, now);
        *user = NULL;
    }
}

static void step(uint32_t action)
{
    if (action < 3) {
        act(&users[take(USERS)]);
    } else if (action < 6) {
        if (delivered != sent)
            deliver(flights[delivered++ % HISTORY]);
    } else if (action == 6) {
        delivered = sent;
    } else if (action < 9) {
        if (sent)
            tamper();
    } else {
        now += MILLISECONDS(1) << take(20);
        for (struct cm *cm = managers; cm < managers + 2; cm++) {
            cm_expire(cm, now);
            cm_repeat_records(cm);
        }
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct cm_operations operations = {send_message, report, set_record};

    input = (struct input){data, size};
    now = sent = delivered = 0;
    for (uint8_t i = 0; i < 2; i++)
        cm_init(&managers[i], &operations, 1 + i, i);
    for (int steps = 0; steps < MAX_STEPS && input.left; steps++)
        step(take(10));

    for (struct cm_connection **user = users; user < users + USERS; *user++ = NULL)
        if (*user)
            cm_release(*user, now);
    for (struct cm *cm = managers; cm < managers + 2; cm++) {
        for (int rounds = 0; cm_deadline(cm) != NEVER; rounds++) {
            REQUIRE(rounds < 10000);
            now = MAX(now * 9 / 8, cm_deadline(cm));
            cm_expire(cm, now);
        }
        REQUIRE(cm->connection_count == 0);
        cm_destroy(cm);
    }
    return 0;
}
