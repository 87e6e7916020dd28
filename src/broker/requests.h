/* What the broker does for each of fabric/broker_message.h's requests. */
#pragma once

#include "broker/client.h"

/* Takes over `passed`, which may be -1. Nothing in the message is trusted. */
void request_serve(struct client *client, struct broker_message *message, int passed);
