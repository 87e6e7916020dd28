/* Binding, listening and address resolution. Functions that return int give 0 or an errno. */
#pragma once

#include "ucma/id.h"

/* The size of an address of this family, or 0 if it is not an IP one. */
size_t address_size(const union address *address);

union address address_from_gid(const struct gid *gid, uint16_t port, const struct device *device);

int address_bind(struct cm_id *id, const union address *address);
void address_unbind(struct cm_id *id);

/* Gives the ID's port back to a new broker. */
void address_restore(struct cm_id *id);

int address_listen(struct cm_id *id, uint32_t backlog);

/* `source` may be of no family. The outcome is an event. */
int address_resolve(struct cm_id *id, const union address *source, const union address *destination,
                    uint32_t timeout_ms);
