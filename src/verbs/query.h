/* The queries that programs reach through the context's operation table. */
#pragma once

#include <infiniband/verbs.h>

int device_query_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
                    struct ibv_device_attr_ex *attr, size_t size);
int device_query_clock(struct ibv_context *context, struct ibv_values_ex *values);

/* The caller's structure may be older and shorter than ours, or newer and longer. */
void copy_out(void *to, size_t to_size, const void *from, size_t from_size);

/* Returns 0, or refuses a port that the device does not have. */
int check_port(uint32_t port, const char *verb);
