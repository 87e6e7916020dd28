#include "verbs/qp_profile.h"

#include <errno.h>

#include "diag/refuse.h"
#include "transport/qp.h"
#include "verbs/profile.h"

#define VERB "ibv_modify_qp"

struct read_depths read_depths_of_new_qp(void)
{
    if (profile_get(PROFILE_RD_ATOMIC_RULE) != RD_ATOMIC_ZERO_KEEPS)
        return (struct read_depths){0};
    return (struct read_depths){(uint8_t)profile_get(PROFILE_MAX_QP_INIT_RD_ATOM),
                                (uint8_t)profile_get(PROFILE_MAX_QP_RD_ATOM)};
}

static int settle_depth(const char *field, uint8_t *given, uint8_t *kept, enum property limit)
{
    enum rd_atomic_rule rule = profile_get(PROFILE_RD_ATOMIC_RULE);

    if (rule == RD_ATOMIC_INITIATOR_CAPPED && limit == PROFILE_MAX_QP_INIT_RD_ATOM)
        *given = (uint8_t)MIN(*given, profile_get(limit));
    if (profile_check_limit(VERB, field, *given, limit))
        return EINVAL;
    if (*given && rule == RD_ATOMIC_POWER_OF_TWO)
        *kept = (uint8_t)round_up_power_of_two(*given);
    else if (*given || rule != RD_ATOMIC_ZERO_KEEPS)
        *kept = *given;
    *given = (uint8_t)MIN(*kept, MAX_RD_ATOMIC);
    return 0;
}

int qp_profile_adjust(struct ibv_qp_attr *attr, int mask, struct read_depths *depths)
{
    if (mask & IBV_QP_STATE && attr->qp_state == IBV_QPS_SQD && !profile_get(PROFILE_SQD))
        return refuse(EINVAL, VERB, "%s cannot take a QP to SQD", profile_origin(PROFILE_SQD));
    if (mask & IBV_QP_ALT_PATH && profile_require(VERB, PROFILE_PATH_MIGRATION))
        return errno;
    if (mask & IBV_QP_STATE && attr->qp_state == IBV_QPS_RESET)
        *depths = read_depths_of_new_qp();
    /* librdmacm asks for this right on every adapter. */
    if (mask & IBV_QP_ACCESS_FLAGS && !profile_get(PROFILE_ATOMICS))
        attr->qp_access_flags &= ~(unsigned)IBV_ACCESS_REMOTE_ATOMIC;
    if (mask & IBV_QP_MAX_QP_RD_ATOMIC &&
        settle_depth("max_rd_atomic", &attr->max_rd_atomic, &depths->initiator, PROFILE_MAX_QP_INIT_RD_ATOM))
        return EINVAL;
    if (mask & IBV_QP_MAX_DEST_RD_ATOMIC)
        return settle_depth("max_dest_rd_atomic", &attr->max_dest_rd_atomic, &depths->responder,
                            PROFILE_MAX_QP_RD_ATOM);
    return 0;
}
