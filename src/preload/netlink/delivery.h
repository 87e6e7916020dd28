/* Getting a reply into the queue of the socket that asked. */
#pragma once

#include "preload/netlink/message.h"

/* Does not wait for the program to read. Returns 0 or an errno. */
int reply_deliver(int fd, const struct reply *reply);
