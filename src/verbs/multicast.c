#include "verbs/multicast.h"

#include <stdlib.h>

#include "engine/engine.h"
#include "verbs/ah.h"

struct group {
    struct list_node node;
    struct device *device;
    struct gid gid;
    /* A GID that is not an IPv4 group is reached over both IP versions. */
    struct gid addresses[2];
    unsigned address_count;
    struct verbs_qp *members[LIMIT_GROUP_QPS];
    unsigned member_count;
};

static struct list groups;
static unsigned group_count;

static bool group_has(const struct group *group, unsigned device, const struct gid *address)
{
    for (unsigned i = 0; i < group->address_count; i++)
        if (group->device->index == device && gid_equal(&group->addresses[i], address))
            return true;
    return false;
}

static bool is_joined(unsigned device, const struct gid *address)
{
    LIST_EACH (struct group, group, &groups, node)
        if (group_has(group, device, address))
            return true;
    return false;
}

void multicast_each(unsigned device, const struct gid *address, void (*visit)(struct verbs_qp *vqp, void *argument),
                    void *argument)
{
    LIST_EACH (struct group, group, &groups, node) {
        if (!group_has(group, device, address))
            continue;
        for (unsigned i = 0; i < group->member_count; i++)
            visit(group->members[i], argument);
    }
}

static struct group *find_group(const struct device *device, const void *gid)
{
    LIST_EACH (struct group, group, &groups, node)
        if (group->device == device && gid_equal(&group->gid, gid))
            return group;
    return NULL;
}

static int join(struct group *group, const struct gid *address)
{
    const struct device *device = group->device;
    int error = is_joined(device->index, address) ? 0 : link_join_group(device->index, address, device->netdev.index);
    if (!error)
        group->addresses[group->address_count++] = *address;
    return error;
}

static struct group *add_group(struct device *device, const struct gid *gid)
{
    if (group_count == LIMIT_GROUPS)
        return REFUSE_NULL(ENOMEM, "ibv_attach_mcast", "the process has reached the limit of %d groups", LIMIT_GROUPS);
    struct group *group = calloc(1, sizeof *group);
    if (!group)
        return NULL;
    group->device = device;
    group->gid = *gid;

    struct gid ipv4 = gid_ipv4_group(gid);
    int error = join(group, &ipv4);
    if (!gid_is_ipv4(gid))
        join(group, gid);
    if (group->address_count == 0) {
        free(group);
        errno = error;
        return NULL;
    }
    list_append(&groups, &group->node);
    group_count++;
    return group;
}

static void remove_group(struct group *group)
{
    list_remove(&groups, &group->node);
    group_count--;
    for (unsigned i = 0; i < group->address_count; i++)
        if (!is_joined(group->device->index, &group->addresses[i]))
            link_leave_group(group->device->index, &group->addresses[i]);
    free(group);
}

static int member_index(const struct group *group, const struct verbs_qp *vqp)
{
    for (unsigned i = 0; i < group->member_count; i++)
        if (group->members[i] == vqp)
            return (int)i;
    return -1;
}

static int attach(struct verbs_qp *vqp, const struct gid *gid)
{
    struct group *group = find_group(vqp->device, gid);
    if (!group && !(group = add_group(vqp->device, gid)))
        return errno;
    if (member_index(group, vqp) >= 0)
        return 0;
    if (group->member_count == LIMIT_GROUP_QPS)
        return refuse(ENOMEM, "ibv_attach_mcast", "the group has reached the limit of %d QPs", LIMIT_GROUP_QPS);
    group->members[group->member_count++] = vqp;
    vqp->groups++;
    return 0;
}

static bool detach(struct group *group, struct verbs_qp *vqp)
{
    int index = group ? member_index(group, vqp) : -1;
    if (index < 0)
        return false;
    group->members[index] = group->members[--group->member_count];
    vqp->groups--;
    if (group->member_count == 0)
        remove_group(group);
    return true;
}

int device_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    CONTROL_SCOPE();
    const struct gid *group = (const struct gid *)gid;

    if (object_check(qp, OBJECT_QP, "ibv_attach_mcast"))
        return errno;
    if (qp->qp_type != IBV_QPT_UD || !gid_is_multicast(group) || verbs_qp_of(qp)->inherited)
        return refuse(EINVAL, "ibv_attach_mcast", "it needs a UD QP and a multicast GID");
    engine_lock();
    int error = attach(verbs_qp_of(qp), group);
    engine_unlock_and_wake();
    return error;
}

int device_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    CONTROL_SCOPE();
    if (object_check(qp, OBJECT_QP, "ibv_detach_mcast"))
        return errno;
    struct verbs_qp *vqp = verbs_qp_resolve(qp);

    engine_lock();
    bool detached = detach(find_group(vqp->device, gid), vqp);
    engine_unlock_and_wake();
    return detached || vqp->inherited ? 0 : refuse(EINVAL, "ibv_detach_mcast", "the QP is not attached to that group");
}

void multicast_detach_all(struct verbs_qp *vqp)
{
    engine_lock();
    LIST_EACH (struct group, group, &groups, node)
        detach(group, vqp);
    engine_unlock_and_wake();
}

void multicast_after_fork(void)
{
    LIST_EACH (struct group, group, &groups, node)
        free(group);
    groups = (struct list){0};
    group_count = 0;
}
