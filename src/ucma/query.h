/* What librdmacm reads back about an ID. Each function fills in a zeroed response. */
#pragma once

#include "ucma/id.h"

/* The kernel's rdma_ucm_query_path_resp, with room for our one path. */
struct path_response {
    uint32_t count, reserved;
    struct ib_path_rec_data path;
};

void query_address(const struct cm_id *id, struct rdma_ucm_query_addr_resp *response);
void query_gid(const struct cm_id *id, struct rdma_ucm_query_addr_resp *response);
void query_path(const struct cm_id *id, struct path_response *response);
void query_route(const struct cm_id *id, struct rdma_ucm_query_route_resp *response);
