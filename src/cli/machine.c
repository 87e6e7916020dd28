#include "cli/machine.h"

#include <errno.h>
#include <pwd.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "fabric/broker_connection.h"
#include "fabric/fabric.h"
#include "fabric/local.h"
#include "os/descriptor.h"
#include "os/log.h"

enum { HANDOVER_CHECKS = 25, HANDOVER_MICROSECONDS = 20000 };

__attribute__((format(printf, 2, 3))) static bool fail(problem_text problem, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem, sizeof(problem_text), format, arguments);
    va_end(arguments);
    return false;
}

static bool fail_with_interface_list(const char *name, problem_text problem)
{
    fail(problem, "there is no interface '%s'; give --netdev one of:", name);
    struct if_nameindex *all = if_nameindex();
    for (struct if_nameindex *one = all; one && one->if_name; one++) {
        size_t used = strlen(problem);
        snprintf(problem + used, sizeof(problem_text) - used, " %s", one->if_name);
    }
    if (all)
        if_freenameindex(all);
    return false;
}

bool machine_has_interface(const char *name, struct netdev *netdev, problem_text problem)
{
    int error = netdev_query(name, netdev);
    if (error == ENODEV)
        return fail_with_interface_list(name, problem);
    if (error)
        return fail(problem, "cannot ask the kernel about %s: %s; allow netlink sockets", name, strerror(error));
    if (settings()->link == LINK_ROCE || netdev_lid(netdev, &netdev->gids[0]))
        return true;
    if (!gid_is_ipv4(&netdev->gids[0]))
        return fail(problem, "%s has no IPv4 address to take a LID from; give it one, or use --link roce", name);
    return fail(problem, "%s/%u on %s cannot have a LID: its host part must be 1 to %u; change it, or use --link roce",
                gid_text(&netdev->gids[0]).text, netdev->prefix_lengths[0], name, LID_MAX_UNICAST);
}

bool machine_interface_is_ready(const struct netdev *netdev, problem_text problem)
{
    const char *name = netdev->name;
    if (!netdev->up)
        return fail(problem, "%s is down or has no carrier; try 'ip link set %s up'", name, name);
    if (!netdev->gid_count)
        return fail(problem, "%s has no usable address; add one with 'ip address add ADDRESS/LENGTH dev %s'", name,
                    name);
    return true;
}

static bool table_lists_port(const char *path)
{
    FILE *table = fopen(path, "re");
    if (!table)
        return false;
    bool listed = false;
    for (char line[256]; !listed && fgets(line, sizeof line, table);) {
        char port[5];
        listed = sscanf(line, "%*s %*[0-9A-F]:%4s", port) == 1 && strtoul(port, NULL, 16) == settings()->port;
    }
    fclose(table);
    return listed;
}

/* The error from binding the port on this address, or 0. */
static int try_binding(const struct netdev *netdev, const struct gid *gid)
{
    struct sockaddr_storage address;
    socklen_t size = gid_to_sockaddr(&address, gid, settings()->port, netdev->index);
    int fd = socket(address.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    int error = fd < 0 || bind(fd, (struct sockaddr *)&address, size) < 0 ? errno : 0;
    if (fd >= 0)
        close(fd);
    return error;
}

/* Binding a free port, however briefly, could make a starting broker fail. So look before trying. */
static const struct gid *find_busy_address(const struct netdev *netdev)
{
    if (!table_lists_port("/proc/net/udp") && !table_lists_port("/proc/net/udp6"))
        return NULL;
    for (unsigned i = 0; i < netdev->gid_count; i++)
        if (try_binding(netdev, &netdev->gids[i]) == EADDRINUSE)
            return &netdev->gids[i];
    return NULL;
}

static bool fail_with_owner(uid_t owner, problem_text problem)
{
    const struct passwd *user = getpwuid(owner);
    return fail(problem,
                "port %u is in use by the uroce programs of user %s (uid %u); choose another with --port, or give both "
                "users' programs the same --group",
                settings()->port, user ? user->pw_name : "unknown", owner);
}

bool machine_find_broker(struct ucred *broker)
{
    *broker = (struct ucred){.uid = geteuid()};
    int fd = local_connect(settings()->port, BROKER_NAME, broker);
    /* An idle broker would leave for another user who said nothing. */
    if (fd >= 0)
        broker_send(fd, &(struct broker_message){.request = BROKER_SYNC}, -1);
    descriptor_close(fd);
    return fd >= 0;
}

/* The clients of a killed broker keep its sockets open, and their slots' names. */
static bool fabric_has_members(void)
{
    FILE *table = fopen("/proc/net/unix", "re");
    if (!table)
        return false;
    char prefix[32];
    bool listed = false;
    snprintf(prefix, sizeof prefix, "@uroce/%u/slot.", settings()->port);
    for (char line[256]; !listed && fgets(line, sizeof line, table);)
        listed = strstr(line, prefix);
    fclose(table);
    return listed;
}

bool machine_port_is_usable(const struct netdev *netdev, problem_text problem)
{
    /* While one broker leaves or its successor starts, the port is held and nobody answers. */
    for (int check = 1;; check++) {
        struct ucred broker;
        if (machine_find_broker(&broker))
            return true;
        bool is_strangers = broker.uid != geteuid();
        const struct gid *busy = errno == ECONNREFUSED ? find_busy_address(netdev) : NULL;
        if (!is_strangers && (!busy || fabric_has_members()))
            return true;
        /* Another user's broker makes way if it is idle. */
        if (check == HANDOVER_CHECKS && is_strangers)
            return fail_with_owner(broker.uid, problem);
        if (check == HANDOVER_CHECKS)
            return fail(problem, "cannot use UDP port %u on %s: %s", settings()->port, gid_text(busy).text,
                        fabric_port_conflict());
        usleep(HANDOVER_MICROSECONDS);
    }
}
