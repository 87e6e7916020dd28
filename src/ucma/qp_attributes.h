/* The attributes with which librdmacm moves an ID's QP from state to state. */
#pragma once

#include "ucma/id.h"

/* Fills in a zeroed `attr` and its mask. Returns 0 or an errno. */
int id_qp_attributes(const struct cm_id *id, uint32_t qp_state, struct ib_uverbs_qp_attr *attr);
