/* The verbs that the headers inline, which programs reach through their context. */
#pragma once

#include <infiniband/verbs.h>

extern const struct verbs_context context_operations;
