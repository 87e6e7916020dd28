/* Which interface each device has. */
#pragma once

#include "os/settings.h"

/* Applies --devices to `netdevs`, and replaces `auto` and `all` in it. Returns false if `error` was filled in. */
bool interfaces_choose(struct settings *settings);
