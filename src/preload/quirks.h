#pragma once

#include <infiniband/verbs.h>

/* Gives a new context what the library that opened it, from the code at `caller`, assumes of Mellanox's adapters. */
void quirks_apply(struct ibv_context *context, const void *caller);
