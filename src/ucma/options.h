/* rdma_set_option. */
#pragma once

#include "ucma/id.h"

/* Returns 0 or an errno. */
int id_set_option(struct cm_id *id, uint32_t level, uint32_t name, const void *value, size_t size);
