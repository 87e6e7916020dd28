/* ibv_attach_mcast and ibv_detach_mcast. */
#include "engine/multicast.h"

#include "verbs/profile.h"
#include "verbs/qp.h"

/* Whether the group has no room for this QP. Its members change only under the control lock. */
static bool is_full_for(const struct engine_qp *eqp, const struct gid *gid)
{
    LIST_EACH (struct multicast_group, group, &eqp->worker->groups, node) {
        if (group->port != eqp->port || !gid_equal(&group->gid, gid))
            continue;
        for (unsigned i = 0; i < group->member_count; i++)
            if (group->members[i] == eqp)
                return false;
        return group->member_count >= profile_get(PROFILE_MAX_MCAST_QP_ATTACH);
    }
    return false;
}

int device_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    CONTROL_SCOPE();
    const struct gid *group = (const struct gid *)gid;

    if (object_check(qp, OBJECT_QP, "ibv_attach_mcast") || profile_require("ibv_attach_mcast", PROFILE_MULTICAST))
        return errno;
    struct verbs_qp *vqp = verbs_qp_resolve(qp);
    if (qp->qp_type != IBV_QPT_UD || !gid_is_multicast(group) || vqp->inherited)
        return refuse(EINVAL, "ibv_attach_mcast", "it needs a UD QP and a multicast GID");
    if (is_full_for(&vqp->engine, group))
        return refuse(ENOMEM, "ibv_attach_mcast", "the group has reached %s's limit of %u QPs",
                      profile_origin(PROFILE_MAX_MCAST_QP_ATTACH), (unsigned)profile_get(PROFILE_MAX_MCAST_QP_ATTACH));

    worker_lock(vqp->engine.worker);
    int error = multicast_attach(&vqp->engine, group, vqp->device->netdev.index);
    worker_unlock_and_wake(vqp->engine.worker);
    if (error == EUSERS)
        return refuse(ENOMEM, "ibv_attach_mcast", "the process has reached the limit of %d groups",
                      MAX_MULTICAST_GROUPS);
    if (error)
        errno = error;
    return error;
}

int device_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    CONTROL_SCOPE();
    if (object_check(qp, OBJECT_QP, "ibv_detach_mcast"))
        return errno;
    struct verbs_qp *vqp = verbs_qp_resolve(qp);

    worker_lock(vqp->engine.worker);
    bool detached = multicast_detach(&vqp->engine, (const struct gid *)gid);
    worker_unlock_and_wake(vqp->engine.worker);
    if (!detached && !vqp->inherited)
        return refuse(EINVAL, "ibv_detach_mcast", "the QP is not attached to that group");
    return 0;
}
