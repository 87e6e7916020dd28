#include "os/interfaces.h"

#include <errno.h>
#include <stdio.h>

#include "os/netdev.h"

static bool fail(struct settings *settings, const char *reason)
{
    snprintf(settings->error, sizeof settings->error, "%s", reason);
    return false;
}

static bool fail_to_ask(struct settings *settings, int error)
{
    snprintf(settings->error, sizeof settings->error,
             "cannot ask the kernel for its interfaces: %s; allow netlink sockets", strerror(error));
    return false;
}

/* An interface that is both named and found gets one device. */
static bool add(struct settings *settings, const char *name)
{
    for (unsigned i = 0; i < settings->netdev_count; i++)
        if (strcmp(settings->netdevs[i], name) == 0)
            return true;
    if (settings->netdev_count == MAX_DEVICES)
        return fail(settings, "--netdev finds more than 8 interfaces, which is the limit; name those to use");
    snprintf(settings->netdevs[settings->netdev_count++], IF_NAMESIZE, "%.*s", IF_NAMESIZE - 1, name);
    return true;
}

static bool add_default(struct settings *settings)
{
    struct netdev netdev;
    unsigned index;

    int error = netdev_find_default(&index);
    if (!error && !index)
        return fail(settings, "--netdev auto finds no default route; name an interface, or use --netdev all");
    if (error || (error = netdev_query_index(index, &netdev)))
        return fail_to_ask(settings, error);
    return add(settings, netdev.name);
}

/* The loopback interface comes last, since programs take the first device and other hosts must reach it. */
static bool add_all(struct settings *settings)
{
    struct netdev netdev, loopback = {0};
    unsigned index = 0;
    int error;

    while (!(error = netdev_find_next(&index)) && index) {
        if (netdev_query_index(index, &netdev) || !netdev.up)
            continue;
        if (netdev.loopback)
            loopback = netdev;
        else if (!add(settings, netdev.name))
            return false;
    }
    if (error)
        return fail_to_ask(settings, error);
    if (loopback.up)
        return add(settings, loopback.name);
    return settings->netdev_count || fail(settings, "--netdev all finds no interface that is up and has an address");
}

/* An interface that has such a name keeps it. */
static bool is_keyword(const char *name, const char *keyword)
{
    return strcasecmp(name, keyword) == 0 && netdev_query(name, &(struct netdev){0}) != 0;
}

static bool repeat_loopback(struct settings *settings)
{
    if (settings->netdev_count > 1 || strcmp(settings->netdevs[0], "lo") != 0)
        return fail(settings,
                    "--devices (UROCE_DEVICES) is for loopback, so it cannot go with --netdev (UROCE_NETDEV), "
                    "which gives a device for each interface");
    while (settings->netdev_count < settings->loopback_devices)
        strcpy(settings->netdevs[settings->netdev_count++], "lo");
    return true;
}

bool interfaces_choose(struct settings *settings)
{
    char given[MAX_DEVICES][IF_NAMESIZE];
    unsigned count = settings->netdev_count;
    int saved_errno = errno;
    bool good = true;

    if (settings->loopback_devices)
        return repeat_loopback(settings);
    memcpy(given, settings->netdevs, sizeof given);
    settings->netdev_count = 0;
    for (unsigned i = 0; good && i < count; i++) {
        if (is_keyword(given[i], "auto"))
            good = add_default(settings);
        else
            good = is_keyword(given[i], "all") ? add_all(settings) : add(settings, given[i]);
    }
    errno = saved_errno;
    return good;
}
