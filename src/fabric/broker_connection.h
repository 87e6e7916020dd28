/* A client's end of its connection to the broker. Every wait is bounded. Needs the control lock. */
#pragma once

#include "fabric/broker_message.h"
#include "fabric/broker_start.h"

/*
 * Connects to the broker, starting one if need be, and makes `hello` the first call. Returns the connection, or a
 * negative errno after logging it at `level`.
 */
int broker_connect(struct broker_message *hello, int *passed, enum log_level level);

/* The same without joining, for a program that has yet to run. Only a refusal (-EACCES) is logged. */
int broker_connect_ahead(broker_starter *start);

/* Sends a request that has no answer. `passed` may be -1. Returns 0 or an errno, which is EPIPE for a dead broker. */
int broker_send(int connection, struct broker_message *message, int passed);

/*
 * Sends a request and replaces it with the reply. `passed` is NULL unless the reply carries a descriptor. Returns 0,
 * the broker's errno, EPIPE for a dead broker, ETIMEDOUT for a silent one, or EPROTO for one of another version.
 */
int broker_call(int connection, struct broker_message *message, int *passed);
