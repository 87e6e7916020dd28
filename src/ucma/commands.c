/* The write() interface of rdma/rdma_user_cm.h: a header, a command, and a pointer to where its response goes. */
#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "os/wait.h"
#include "ucma/address.h"
#include "ucma/channel.h"
#include "ucma/manager.h"
#include "ucma/multicast.h"
#include "ucma/options.h"
#include "ucma/outgoing.h"
#include "ucma/qp_attributes.h"
#include "ucma/query.h"
#include "ucma/rdma_cm.h"
#include "ucma/route.h"
#include "ucma/unacknowledged.h"
#include "verbs/faults.h"

#include <infiniband/ib.h>

/* Bounds on what is taken for a command at all. Both leave room for later releases. */
enum { MAX_COMMAND_NUMBER = 63, MAX_COMMAND_SIZE = 1024 };

/* Newer than the headers that we may be built with. */
enum { COMMAND_WRITE_EVENT = 24 };

struct write_event {
    uint32_t id, reserved, event, status;
    uint64_t argument;
};

/* A command that is shorter than ours is padded with zeros. */
union command {
    struct rdma_ucm_create_id create;
    struct rdma_ucm_destroy_id destroy;
    struct rdma_ucm_bind_ip bind_ip;
    struct rdma_ucm_bind bind;
    struct rdma_ucm_resolve_ip resolve_ip;
    struct rdma_ucm_resolve_addr resolve;
    struct rdma_ucm_resolve_route route;
    struct rdma_ucm_query query;
    struct rdma_ucm_connect connect;
    struct rdma_ucm_listen listen;
    struct rdma_ucm_accept accept;
    struct rdma_ucm_reject reject;
    struct rdma_ucm_disconnect disconnect;
    struct rdma_ucm_init_qp_attr qp;
    struct rdma_ucm_notify notify;
    struct rdma_ucm_join_ip_mcast join_ip;
    struct rdma_ucm_join_mcast join;
    struct rdma_ucm_get_event event;
    struct rdma_ucm_set_option option;
    struct rdma_ucm_migrate_id migrate;
    struct write_event write;
};

/* Of a millisecond each. */
enum { MAX_READER_WAITS = 200 };

struct call {
    unsigned waits;
    bool is_counted, was_failed; /* by the faults */
    int fd;
    struct rdma_ucm_cmd_hdr header;
    union command in;
    struct cm_channel *channel;
    struct cm_id *id; /* for commands that name one */
};

static int respond(const struct call *call, uint64_t where, const void *response, size_t size)
{
    if (!where)
        return EFAULT;
    memcpy((void *)(uintptr_t)where, response, MIN(size, call->header.out));
    return 0;
}

static int respond_number(const struct call *call, uint64_t where, uint32_t number)
{
    return respond(call, where, &number, sizeof number);
}

static union address address_at(const void *bytes)
{
    union address given, address = {.ipv6 = {0}};
    memcpy(&given, bytes, sizeof given);
    memcpy(&address, &given, address_size(&given) ?: sizeof(sa_family_t));
    return address;
}

static int create_id(struct call *call)
{
    const struct rdma_ucm_create_id *command = &call->in.create;
    uint8_t qp_type = command->qp_type;

    if (command->ps == RDMA_PS_TCP)
        qp_type = IBV_QPT_RC;
    else if (command->ps == RDMA_PS_UDP || command->ps == RDMA_PS_IPOIB)
        qp_type = IBV_QPT_UD;
    else if (command->ps != RDMA_PS_IB)
        return EINVAL;
    struct cm_id *id = id_create(call->channel, command->ps, qp_type);
    if (!id)
        return ENOMEM;
    id->context = command->uid;
    return respond_number(call, command->response, id->handle);
}

/*
 * Another thread may have seen by poll that this ID's event waits, and would block for ever on finding it withdrawn, as
 * rping's does. Our peers answer a disconnect soon enough to make that likely, so that thread gets a moment to take it.
 */
static int destroy_id(struct call *call)
{
    if (call->id->events.first && call->channel->reader && call->channel->reader != gettid()) {
        if (call->waits++ < MAX_READER_WAITS)
            return EAGAIN;
        call->channel->reader = 0;
    }
    uint32_t reported = call->id->events_reported;
    unacknowledged_destroying(call->id);
    id_destroy(call->id);
    channel_settle(call->channel, call->fd);
    return respond_number(call, call->in.destroy.response, reported);
}

static int bind_ip(struct call *call)
{
    union address address = address_at(&call->in.bind_ip.addr);
    return address_bind(call->id, &address);
}

static int bind_any(struct call *call)
{
    struct sockaddr_ib native;
    memcpy(&native, &call->in.bind.addr, sizeof native);

    /* librdmacm binds AF_IB's wildcard once, to learn whether it may use the newer commands. */
    if (native.sib_family == AF_IB && ib_addr_any(&native.sib_addr) &&
        !(uint16_t)be64toh(native.sib_sid & native.sib_sid_mask))
        return 0;
    union address address = address_at(&call->in.bind.addr);
    return address_bind(call->id, &address);
}

static int resolve_ip(struct call *call)
{
    union address source = address_at(&call->in.resolve_ip.src_addr);
    union address destination = address_at(&call->in.resolve_ip.dst_addr);
    return address_resolve(call->id, &source, &destination, call->in.resolve_ip.timeout_ms);
}

static int resolve_any(struct call *call)
{
    union address source = address_at(&call->in.resolve.src_addr);
    union address destination = address_at(&call->in.resolve.dst_addr);
    return address_resolve(call->id, &source, &destination, call->in.resolve.timeout_ms);
}

static int resolve_route(struct call *call)
{
    return route_resolve(call->id);
}

static int query_whole_route(struct call *call)
{
    struct rdma_ucm_query_route_resp response = {0};
    query_route(call->id, &response);
    return respond(call, call->in.query.response, &response, sizeof response);
}

static int query(struct call *call)
{
    struct rdma_ucm_query_addr_resp addresses = {0};
    struct path_response path = {0};

    switch (call->in.query.option) {
    case RDMA_USER_CM_QUERY_ADDR:
        query_address(call->id, &addresses);
        break;
    case RDMA_USER_CM_QUERY_GID:
        query_gid(call->id, &addresses);
        break;
    case RDMA_USER_CM_QUERY_PATH:
        query_path(call->id, &path);
        return respond(call, call->in.query.response, &path, sizeof path);
    default:
        return ENOSYS;
    }
    return respond(call, call->in.query.response, &addresses, sizeof addresses);
}

static int connect_id(struct call *call)
{
    return outgoing_connect(call->id, &call->in.connect);
}

static int listen_id(struct call *call)
{
    return address_listen(call->id, call->in.listen.backlog);
}

static int accept_id(struct call *call)
{
    return outgoing_accept(call->id, &call->in.accept);
}

static int reject_id(struct call *call)
{
    return outgoing_reject(call->id, &call->in.reject);
}

static int disconnect_id(struct call *call)
{
    return outgoing_disconnect(call->id);
}

static int notify(struct call *call)
{
    return outgoing_notify(call->id, call->in.notify.event);
}

static int init_qp_attr(struct call *call)
{
    struct ib_uverbs_qp_attr attr = {0};
    int error = id_qp_attributes(call->id, call->in.qp.qp_state, &attr);
    return error ?: respond(call, call->in.qp.response, &attr, sizeof attr);
}

/* EAGAIN sends the caller off to wait. */
static int get_event(struct call *call)
{
    struct rdma_ucm_event_resp response;
    const struct event *next = LIST_FIRST_ITEM(&call->channel->events, struct event, of_channel);
    if (next)
        next->id->last_event = next->response.event;
    bool found = event_take(call->channel, &response);
    call->channel->reader = gettid();
    channel_settle(call->channel, call->fd);
    return found ? respond(call, call->in.event.response, &response, sizeof response) : EAGAIN;
}

static int write_event(struct call *call)
{
    const struct write_event *command = &call->in.write;

    if (command->event != EVENT_USER && command->event != EVENT_INTERNAL)
        return EINVAL;
    struct event *event = event_post(call->id, command->event, (int)command->status);
    if (!event)
        return ENOMEM;
    memcpy(&event->response.param, &command->argument, sizeof command->argument);
    return 0;
}

static int set_option(struct call *call)
{
    const struct rdma_ucm_set_option *command = &call->in.option;
    return id_set_option(call->id, command->level, command->optname, (const void *)(uintptr_t)command->optval,
                         command->optlen);
}

static int join(struct call *call, const void *group, uint64_t context, uint64_t response)
{
    union address address = address_at(group);
    uint32_t handle;
    int error = multicast_join(call->id, &address, context, &handle);
    if (error)
        return error;
    multicast_find(handle)->context = context;
    return respond_number(call, response, handle);
}

static int join_ip(struct call *call)
{
    return join(call, &call->in.join_ip.addr, call->in.join_ip.uid, call->in.join_ip.response);
}

/* A send-only member differs only in that librdmacm does not attach its QP. */
static int join_any(struct call *call)
{
    if (call->in.join.join_flags >= RDMA_MC_JOIN_FLAG_RESERVED)
        return EINVAL;
    return join(call, &call->in.join.addr, call->in.join.uid, call->in.join.response);
}

static int leave(struct call *call)
{
    struct membership *membership = multicast_find(call->in.destroy.id);
    if (!membership || membership->id->channel != call->channel)
        return ENOENT;
    uint32_t reported = membership->events_reported;
    unacknowledged_leaving(membership);
    multicast_leave(membership);
    channel_settle(call->channel, call->fd);
    return respond_number(call, call->in.destroy.response, reported);
}

/* This is written to the new channel, and names the old one. */
static int migrate_id(struct call *call)
{
    const struct rdma_ucm_migrate_id *command = &call->in.migrate;
    struct cm_id *id = id_find(command->id);
    struct cm_channel *old;

    if (channel_behind((int)command->fd, &old) || !id || id->channel != old || id->is_unread)
        return ENOENT;
    unacknowledged_migrating(id);
    id_migrate(id, call->channel);
    channel_settle(old, (int)command->fd);
    return respond_number(call, command->response, id->events_reported);
}

#define ON_ID(member) offsetof(union command, member.id)
#define ON_CHANNEL SIZE_MAX
#define NO_VERB VERB_COUNT

static const struct handler {
    int (*run)(struct call *call);
    size_t id_offset;
    enum verb verb; /* the call of librdmacm's that it stands for */
} handlers[] = {
    [RDMA_USER_CM_CMD_CREATE_ID] = {create_id, ON_CHANNEL, VERB_CREATE_ID},
    [RDMA_USER_CM_CMD_DESTROY_ID] = {destroy_id, ON_ID(destroy), VERB_DESTROY_ID},
    [RDMA_USER_CM_CMD_BIND_IP] = {bind_ip, ON_ID(bind_ip), VERB_BIND_ADDR},
    [RDMA_USER_CM_CMD_RESOLVE_IP] = {resolve_ip, ON_ID(resolve_ip), VERB_RESOLVE_ADDR},
    [RDMA_USER_CM_CMD_RESOLVE_ROUTE] = {resolve_route, ON_ID(route), VERB_RESOLVE_ROUTE},
    [RDMA_USER_CM_CMD_QUERY_ROUTE] = {query_whole_route, ON_ID(query), NO_VERB},
    [RDMA_USER_CM_CMD_CONNECT] = {connect_id, ON_ID(connect), VERB_CONNECT},
    [RDMA_USER_CM_CMD_LISTEN] = {listen_id, ON_ID(listen), VERB_LISTEN},
    [RDMA_USER_CM_CMD_ACCEPT] = {accept_id, ON_ID(accept), VERB_ACCEPT},
    [RDMA_USER_CM_CMD_REJECT] = {reject_id, ON_ID(reject), VERB_REJECT},
    [RDMA_USER_CM_CMD_DISCONNECT] = {disconnect_id, ON_ID(disconnect), VERB_DISCONNECT},
    [RDMA_USER_CM_CMD_INIT_QP_ATTR] = {init_qp_attr, ON_ID(qp), VERB_INIT_QP_ATTR},
    [RDMA_USER_CM_CMD_GET_EVENT] = {get_event, ON_CHANNEL, VERB_GET_CM_EVENT},
    [RDMA_USER_CM_CMD_SET_OPTION] = {set_option, ON_ID(option), VERB_SET_OPTION},
    [RDMA_USER_CM_CMD_NOTIFY] = {notify, ON_ID(notify), VERB_NOTIFY},
    [RDMA_USER_CM_CMD_JOIN_IP_MCAST] = {join_ip, ON_ID(join_ip), VERB_JOIN_MULTICAST},
    [RDMA_USER_CM_CMD_LEAVE_MCAST] = {leave, ON_CHANNEL, VERB_LEAVE_MULTICAST},
    [RDMA_USER_CM_CMD_MIGRATE_ID] = {migrate_id, ON_CHANNEL, VERB_MIGRATE_ID},
    [RDMA_USER_CM_CMD_QUERY] = {query, ON_ID(query), NO_VERB},
    [RDMA_USER_CM_CMD_BIND] = {bind_any, ON_ID(bind), VERB_BIND_ADDR},
    [RDMA_USER_CM_CMD_RESOLVE_ADDR] = {resolve_any, ON_ID(resolve), VERB_RESOLVE_ADDR},
    [RDMA_USER_CM_CMD_JOIN_MCAST] = {join_any, ON_ID(join), VERB_JOIN_MULTICAST},
    [COMMAND_WRITE_EVENT] = {write_event, ON_ID(write), VERB_WRITE_CM_EVENT},
};

/* The addresses that a command is about to give its ID, where the ID has none yet. */
static void find_ends(const struct call *call, const struct device **device, struct gid *peer)
{
    union address source = {.ipv6 = {0}}, destination = {.ipv6 = {0}};

    if (call->header.cmd == RDMA_USER_CM_CMD_BIND_IP) {
        source = address_at(&call->in.bind_ip.addr);
    } else if (call->header.cmd == RDMA_USER_CM_CMD_BIND) {
        source = address_at(&call->in.bind.addr);
    } else if (call->header.cmd == RDMA_USER_CM_CMD_RESOLVE_IP) {
        source = address_at(&call->in.resolve_ip.src_addr);
        destination = address_at(&call->in.resolve_ip.dst_addr);
    } else if (call->header.cmd == RDMA_USER_CM_CMD_RESOLVE_ADDR) {
        source = address_at(&call->in.resolve.src_addr);
        destination = address_at(&call->in.resolve.dst_addr);
    }

    struct gid own = {0};
    struct route route;
    if (address_size(&source))
        gid_from_sockaddr(&own, &source.any);
    if (address_size(&destination))
        gid_from_sockaddr(peer, &destination.any);
    if (address_size(&destination) && gid_is_wildcard(&own) && netdev_route(peer, 0, &route) == 0)
        own = route.local ? *peer : route.source;
    *device = *device ?: device_with_gid(&own, NULL);
}

/* The ID that a command acts on, which two of them name in ways of their own. May be NULL. */
static const struct cm_id *subject_of(const struct call *call)
{
    if (call->header.cmd == RDMA_USER_CM_CMD_MIGRATE_ID)
        return id_find(call->in.migrate.id);
    if (call->header.cmd != RDMA_USER_CM_CMD_LEAVE_MCAST)
        return call->id;
    const struct membership *membership = multicast_find(call->in.destroy.id);
    return membership ? membership->id : NULL;
}

/* A command that waits is executed several times, and counts once. */
static int inject_fault(struct call *call, const struct cm_id *id, enum verb verb)
{
    const struct device *device = id ? id->device : NULL;
    struct gid peer = id ? id->destination_gid : (struct gid){0};

    if (call->is_counted || call->channel->is_probe || verb == NO_VERB)
        return 0;
    call->is_counted = true;
    if (verb == VERB_ACCEPT && !call->in.accept.conn_param.valid)
        verb = VERB_ESTABLISH;
    if (faults_strike(adapter_worker(), FAULT_FAIL))
        find_ends(call, &device, &peer);
    int error = fault_on_device(verb, device, gid_is_wildcard(&peer) ? NULL : &peer);
    call->was_failed = error;
    return error;
}

static int execute(struct call *call)
{
    CONTROL_SCOPE();
    int error = channel_behind(call->fd, &call->channel);
    if (error)
        return error;
    if (call->header.cmd >= ARRAY_SIZE(handlers) || !handlers[call->header.cmd].run)
        return EOPNOTSUPP;

    const struct handler *handler = &handlers[call->header.cmd];
    if (handler->id_offset != ON_CHANNEL) {
        uint32_t handle;
        memcpy(&handle, (const char *)&call->in + handler->id_offset, sizeof handle);
        call->id = id_find(handle);
        if (!call->id || call->id->is_unread)
            return ENOENT;
        if (call->id->channel != call->channel)
            return EINVAL;
    }
    const struct cm_id *subject = subject_of(call);
    if (subject && subject->state == ID_REMOVED && handler->verb != VERB_DESTROY_ID)
        return ENXIO;
    error = inject_fault(call, subject, handler->verb);
    if (error)
        return error;
    error = handler->run(call);
    manager_schedule();
    return error;
}

bool rdma_cm_is_command(int fd, const void *buffer, size_t size)
{
    struct rdma_ucm_cmd_hdr header;

    if (size <= sizeof header || size > MAX_COMMAND_SIZE || !buffer || !channels_ever_opened())
        return false;
    memcpy(&header, buffer, sizeof header);
    return header.cmd <= MAX_COMMAND_NUMBER && sizeof header + header.in == size && rdma_cm_is_channel(fd);
}

static int await_event(struct call *call)
{
    long flags = syscall(SYS_fcntl, call->fd, F_GETFL);
    int error;

    while ((error = execute(call)) == EAGAIN && !call->was_failed) {
        /* libc's read gives cancellation, EINTR, SA_RESTART and O_NONBLOCK their usual meanings. */
        ssize_t result = read(call->fd, &(char){0}, 1);
        if (result <= 0) {
            error = result < 0 ? errno : ENODEV;
            break;
        }
    }
    /* On Linux a call that has begun keeps the file open, so a close by another thread leaves it with no event. */
    if (error == EBADF && flags >= 0 && !call->was_failed)
        return flags & O_NONBLOCK ? EAGAIN : (pause(), EINTR);
    return error;
}

/* Waiting is done here, outside the control lock. */
static int see_through(struct call *call)
{
    int error;

    if (call->header.cmd == RDMA_USER_CM_CMD_GET_EVENT)
        return await_event(call);
    while ((error = execute(call)) == EAGAIN && call->header.cmd == RDMA_USER_CM_CMD_DESTROY_ID && !call->was_failed)
        wait_idly(MILLISECONDS(1));
    return error;
}

ssize_t rdma_cm_write(int fd, const void *buffer, size_t size)
{
    struct call call = {.fd = fd};
    int saved_errno = errno;

    memcpy(&call.header, buffer, sizeof call.header);
    memset(&call.in, 0, sizeof call.in);
    memcpy(&call.in, (const char *)buffer + sizeof call.header, MIN(call.header.in, sizeof call.in));
    int error = see_through(&call);
    errno = error ?: saved_errno;
    return error ? -1 : (ssize_t)size;
}
