/*
 * What programs ask of a lab's process 1, over a SOCK_SEQPACKET connection. Every request brings the asker's standard
 * error along, where the worker says what went wrong before it hangs up.
 */
#pragma once

#include <signal.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "cli/lab/lab.h"
#include "fabric/listeners.h"

enum lab_operation {
    LAB_RUN,       /* followed by a job; see job.h */
    LAB_PORT,      /* takes `rails` of `host` down or up; answered by a byte */
    LAB_PARTITION, /* parts the hosts whose `side` is 1 from those whose is 2; answered by a byte */
    LAB_HEAL,      /* answered by a byte */
    LAB_LIST,      /* answered by each struct listener of `host`, and then one with the port 0 */
    LAB_CONNECT,   /* to `listener` on `host`; answered by a struct lab_connected, with the descriptor */
};

struct lab_request {
    enum lab_operation operation;
    unsigned host;
    unsigned rails; /* a bit for each */
    bool down;
    uint8_t side[LAB_MAX_HOSTS + 1];
    struct listener listener;
};

struct lab_connected {
    int error;
    struct ucred owner;
};

/* These exit if they fail. */
int lab_connect(void);
void lab_ask(int connection, const struct lab_request *request);
void lab_send(int connection, const void *message, size_t size, int passed);

/* Exits silently if the other end has hung up. `passed` may be NULL. */
void lab_receive(int connection, void *message, size_t size, int *passed);
