#include "diag/loopback.h"

#include <errno.h>
#include <netinet/in.h>
#include <pthread.h>

#include "link/known_cause.h"
#include "os/log.h"
#include "os/netdev.h"

/* That of 127.0.0.1. */
enum { LOOPBACK_LID = 1 };

/* The interfaces that could lead to another host. They are read once, because thousands of QPs may fail together. */
static struct {
    pthread_once_t once;
    unsigned count;
    char last_name[IF_NAMESIZE];
} interfaces = {.once = PTHREAD_ONCE_INIT};

static void read_interfaces(void)
{
    int saved_errno = errno, cancel_state;

    /* if_nameindex may be a cancellation point, which ibv_poll_cq is not. */
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    struct if_nameindex *all = if_nameindex();

    for (const struct if_nameindex *each = all; each && each->if_index; each++) {
        struct netdev netdev;
        if (netdev_query(each->if_name, &netdev) == 0 && netdev.up && !netdev.loopback && netdev.gid_count) {
            interfaces.count++;
            memcpy(interfaces.last_name, netdev.name, IF_NAMESIZE);
        }
    }
    if (all)
        if_freenameindex(all);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
}

bool loopback_add_remote_destination(struct text *text, const struct path *path)
{
    const struct gid *destination = &path->destination;
    struct route route;
    char name[IF_NAMESIZE];

    if (!gid_is_loopback(&path->source) || gid_is_loopback(destination) || gid_is_multicast(destination))
        return false;
    int error = netdev_route(destination, 0, &route);
    if (error ? error != ENETUNREACH && error != EHOSTUNREACH : route.local)
        return false;
    text_add(text, "%s is not on this host, and cannot be reached from the loopback GID %s. ",
             gid_text(destination).text, gid_text(&path->source).text);
    if (!error && !gid_is_link_local(destination) && if_indextoname(route.index, name))
        text_add(text, "Run this program with --netdev %s, and use that device", name);
    else
        text_add(text, "Check the address, and run this program with --netdev and an interface that leads there");
    return true;
}

void loopback_check_path(struct links *links, const struct path *path)
{
    struct text text = {0};

    if (log_enabled(LOG_WARN) && loopback_add_remote_destination(&text, path))
        known_cause_report(links, &path->destination, "%s", text.bytes);
}

/* On a device of the loopback interface every LID stands for a loopback address, and its own LID is always 1. */
static bool names_loopback(const struct path *path)
{
    const struct gid own = gid_from_ipv4(&(uint32_t){htonl(INADDR_LOOPBACK)});

    if (!path->global)
        return gid_is_loopback(&path->destination) || path->destination_lid == LOOPBACK_LID;
    if (gid_is_ipv4(&path->destination))
        return gid_equal(&path->destination, &own);
    return gid_is_loopback(&path->destination);
}

bool loopback_may_be_remote(const struct path *path)
{
    if (!names_loopback(path))
        return false;
    pthread_once(&interfaces.once, read_interfaces);
    return interfaces.count > 0;
}

bool loopback_leads_here(const struct path *path)
{
    return gid_is_loopback(&path->destination) || gid_equal(&path->destination, &path->source);
}

void loopback_add_hint(struct text *text, const struct path *path)
{
    if (path->global)
        text_add(text, ". If the peer is on another host, it gave its loopback GID %s, which leads to this host",
                 gid_text(&path->destination).text);
    else if (gid_is_loopback(&path->destination))
        text_add(text, ". If the peer is on another host, its LID %u does not lead there from a loopback device",
                 path->destination_lid);
    else
        text_add(text, ". If the peer is not at %s, it gave the LID of its loopback device",
                 gid_text(&path->destination).text);
    text_add(text, ": run both programs with --netdev");
    if (interfaces.count == 1)
        text_add(text, " (here --netdev %s)", interfaces.last_name);
}
