#include "engine/multicast.h"

#include <errno.h>
#include <stdlib.h>

bool multicast_group_has(const struct multicast_group *group, const struct port *port, const struct gid *address)
{
    for (unsigned i = 0; i < group->address_count; i++)
        if (group->port == port && gid_equal(&group->addresses[i], address))
            return true;
    return false;
}

/* Two GIDs may stand for one IPv4 group. */
static bool is_joined(struct worker *worker, const struct port *port, const struct gid *address)
{
    LIST_EACH (struct multicast_group, group, &worker->groups, node)
        if (multicast_group_has(group, port, address))
            return true;
    return false;
}

static struct multicast_group *find_group(const struct engine_qp *eqp, const struct gid *gid)
{
    LIST_EACH (struct multicast_group, group, &eqp->worker->groups, node)
        if (group->port == eqp->port && gid_equal(&group->gid, gid))
            return group;
    return NULL;
}

static int join(struct worker *worker, struct multicast_group *group, const struct gid *address, unsigned scope)
{
    int error = 0;

    if (!is_joined(worker, group->port, address))
        error = link_join_group(&worker->links, group->port, address, scope);
    if (!error)
        group->addresses[group->address_count++] = *address;
    return error;
}

static int add_group(struct engine_qp *eqp, const struct gid *gid, unsigned scope)
{
    struct worker *worker = eqp->worker;
    struct gid ipv4 = gid_ipv4_group(gid);

    if (worker->group_count == MAX_MULTICAST_GROUPS)
        return EUSERS;
    struct multicast_group *group = calloc(1, sizeof *group);
    if (!group)
        return ENOMEM;
    group->port = eqp->port;
    group->gid = *gid;

    int error = join(worker, group, &ipv4, scope);
    if (!gid_is_ipv4(gid))
        join(worker, group, gid, scope);
    if (group->address_count == 0) {
        free(group);
        return error;
    }
    list_append(&worker->groups, &group->node);
    worker->group_count++;
    return 0;
}

static void remove_group(struct worker *worker, struct multicast_group *group)
{
    list_remove(&worker->groups, &group->node);
    worker->group_count--;
    for (unsigned i = 0; i < group->address_count; i++)
        if (!is_joined(worker, group->port, &group->addresses[i]))
            link_leave_group(&worker->links, group->port, &group->addresses[i]);
    free(group);
}

static int member_index(const struct multicast_group *group, const struct engine_qp *eqp)
{
    for (unsigned i = 0; i < group->member_count; i++)
        if (group->members[i] == eqp)
            return (int)i;
    return -1;
}

int multicast_attach(struct engine_qp *eqp, const struct gid *gid, unsigned scope)
{
    assert(worker_is_locked(eqp->worker));
    int error = find_group(eqp, gid) ? 0 : add_group(eqp, gid, scope);
    if (error)
        return error;

    struct multicast_group *group = find_group(eqp, gid);
    if (member_index(group, eqp) >= 0)
        return 0;
    if (group->member_count == MAX_MULTICAST_QPS)
        return EUSERS;
    group->members[group->member_count++] = eqp;
    eqp->groups++;
    return 0;
}

static bool detach(struct multicast_group *group, struct engine_qp *eqp)
{
    int index = member_index(group, eqp);

    assert(worker_is_locked(eqp->worker));
    if (index < 0)
        return false;
    group->members[index] = group->members[--group->member_count];
    eqp->groups--;
    if (group->member_count == 0)
        remove_group(eqp->worker, group);
    return true;
}

bool multicast_detach(struct engine_qp *eqp, const struct gid *gid)
{
    struct multicast_group *group = find_group(eqp, gid);
    return group && detach(group, eqp);
}

void multicast_detach_all(struct engine_qp *eqp)
{
    LIST_EACH (struct multicast_group, group, &eqp->worker->groups, node)
        detach(group, eqp);
}
