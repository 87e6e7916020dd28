#include "ucma/options.h"

#include <errno.h>

#include "ucma/route.h"
#include "verbs/profile.h"

enum { MAX_TIMEOUT_CODE = 31 };

static int set_byte(struct cm_id *id, uint32_t name, uint8_t value)
{
    if (name == RDMA_OPTION_ID_TOS) {
        /* Linux reads it when it resolves the route, and never again. */
        if (!id->mtu || !profile_is_on())
            id->type_of_service = value;
        return 0;
    }
    if (value > MAX_TIMEOUT_CODE || (id->qp_type != IBV_QPT_RC && id->qp_type != IBV_QPT_XRC_SEND))
        return EINVAL;
    id->ack_timeout = value;
    id->has_ack_timeout = true;
    return 0;
}

/* On an ID that is bound already, these take effect when it listens. */
static int set_flag(struct cm_id *id, uint32_t name, bool value)
{
    if (name == RDMA_OPTION_ID_REUSEADDR) {
        if (id->state != ID_IDLE && (!value || id->state == ID_LISTENING))
            return EINVAL;
        id->reuse_address = value;
        return 0;
    }
    if (id->state != ID_IDLE && id->state != ID_BOUND)
        return EINVAL;
    id->one_family = value;
    id->has_one_family = true;
    return 0;
}

static int set_path(struct cm_id *id, const uint8_t *paths, size_t size)
{
    struct ibv_path_data data;

    if (size % sizeof data)
        return EINVAL;
    for (size_t at = 0; at < size; at += sizeof data) {
        memcpy(&data, paths + at, sizeof data);
        if (data.flags == (IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL))
            return route_set(id, &data.path);
    }
    return EINVAL;
}

int id_set_option(struct cm_id *id, uint32_t level, uint32_t name, const void *value, size_t size)
{
    if (size && !value)
        return EFAULT;
    if (level == RDMA_OPTION_IB && name == RDMA_OPTION_IB_PATH)
        return set_path(id, value, size);
    if (level != RDMA_OPTION_ID || name > RDMA_OPTION_ID_ACK_TIMEOUT)
        return ENOSYS;
    if (name == RDMA_OPTION_ID_TOS || name == RDMA_OPTION_ID_ACK_TIMEOUT)
        return size == sizeof(uint8_t) ? set_byte(id, name, *(const uint8_t *)value) : EINVAL;

    int flag;
    if (size != sizeof flag)
        return EINVAL;
    memcpy(&flag, value, sizeof flag);
    return set_flag(id, name, flag != 0);
}
