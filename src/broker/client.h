/* The processes that are connected to the broker. */
#pragma once

#include "fabric/broker_message.h"
#include "os/control.h"

struct client {
    struct watch connection;
    struct watch channel; /* -1 until it has been asked for */
    uint8_t slot;         /* 0 until it has joined */
    int capture;          /* the file that it records packets in, or -1 */
    int acks;             /* its file of owed ACKs, or -1 */
    struct list bindings, records;
    struct {
        uint64_t service; /* of the listener that it closed last, or 0 */
        uint64_t until;   /* 0 before the first request */
    } closed;
    unsigned record_count; /* of both */
    bool uses_cm;          /* it has had one */
    bool checks_icrc;
    bool is_refused; /* it does not share our group or version, as far as we know */
};

/* Returns 0 or an errno. */
int clients_listen(int listener);

/* Serves an adopted connection, or closes it and returns NULL. */
struct client *client_add(int connection);

/* Gives the client's end of a new datagram channel in `far_end`. Returns 0 or an errno. */
int client_open_channel(struct client *client, int *far_end);

/* Drops the datagram if the client is not keeping up. */
void client_deliver(const struct client *client, const struct broker_datagram *datagram, size_t frame_size);

/* Whether so much lies unread in its channel that datagrams may have been dropped. */
bool client_is_behind(const struct client *client);

/* Whether it has hung up, even if that has not been dealt with yet. */
bool client_is_gone(const struct client *client);

/* Counts one more binding or record, unless the client has too many. */
bool client_charge(struct client *client);

bool clients_any(void);

/* Whether another user, group or version has been turned away since the last call. */
bool clients_take_refusal(void);

/* Returns the next deadline. */
uint64_t clients_tick(uint64_t now);
