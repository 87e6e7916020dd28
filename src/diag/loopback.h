/*
 * Without --netdev a device has only loopback addresses. Two hosts can still exchange them, and then each sends to
 * itself or cannot send at all.
 */
#pragma once

#include "diag/text.h"

struct links;

/* The first three ask the kernel, so they are not for the data path. */

/* Warns of a path that is being set up from a loopback address to another host. */
void loopback_check_path(struct links *links, const struct path *path);

/* Adds the cause and the cure, if the path is such a one. */
bool loopback_add_remote_destination(struct text *text, const struct path *path);

/* Whether the destination may be the loopback address of a program on another host. */
bool loopback_may_be_remote(const struct path *path);

/* Whether such a destination is known to be this host. */
bool loopback_leads_here(const struct path *path);

/* Adds a sentence that names this possibility, with the cure. */
void loopback_add_hint(struct text *text, const struct path *path);
