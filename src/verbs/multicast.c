/* ibv_attach_mcast and ibv_detach_mcast. */
#include "engine/multicast.h"

#include "verbs/qp.h"

int device_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    CONTROL_SCOPE();
    const struct gid *group = (const struct gid *)gid;

    if (object_check(qp, OBJECT_QP, "ibv_attach_mcast"))
        return errno;
    struct verbs_qp *vqp = verbs_qp_resolve(qp);
    if (qp->qp_type != IBV_QPT_UD || !gid_is_multicast(group) || vqp->inherited)
        return refuse(EINVAL, "ibv_attach_mcast", "it needs a UD QP and a multicast GID");

    worker_lock(vqp->engine.worker);
    int error = multicast_attach(&vqp->engine, group, vqp->device->netdev.index);
    worker_unlock_and_wake(vqp->engine.worker);
    if (error == EUSERS)
        return refuse(ENOMEM, "ibv_attach_mcast",
                      "the process has reached the limit of %d groups, or the group that of %d QPs",
                      MAX_MULTICAST_GROUPS, MAX_MULTICAST_QPS);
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
