#include "fabric/trust.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "os/settings.h"
#include "os/sys.h"

enum { FIRST_ENTRY_SIZE = 4096, MAX_ENTRY_SIZE = 64 << 20 };

static gid_t trusted_group = NO_GROUP;
static char problem[256];

/*
 * A user namespace shows all the users and groups that it does not map under one id. The owner of /proc, who is root
 * outside, gives that id away.
 */
static struct ucred unmapped_ids(void)
{
    struct stat proc = {0};
    syscall(SYS_newfstatat, AT_FDCWD, "/proc", &proc, 0);
    return (struct ucred){.uid = proc.st_uid, .gid = proc.st_gid};
}

/* An entry holds the names of all the members, so its size has no fixed bound. */
static gid_t look_up_name(const char *name)
{
    struct group entry, *found = NULL;
    int error = ERANGE;

    for (size_t size = FIRST_ENTRY_SIZE; error == ERANGE && size <= MAX_ENTRY_SIZE; size *= 4) {
        char *strings = malloc(size);
        error = strings ? getgrnam_r(name, &entry, strings, size, &found) : ENOMEM;
        free(strings);
    }
    return found ? entry.gr_gid : NO_GROUP;
}

static gid_t look_up(const char *text)
{
    char *end;
    unsigned long long number = strtoull(text, &end, 10);
    return *text >= '0' && *text <= '9' && !*end && number < NO_GROUP ? (gid_t)number : look_up_name(text);
}

static void find_group(void)
{
    const char *name = settings()->group;
    if (!name)
        return;

    gid_t group = look_up(name);
    if (group == NO_GROUP)
        snprintf(problem, sizeof problem, "--group: there is no group '%.100s'; give a name or a number", name);
    else if (geteuid() != 0 && getegid() != group && !group_member(group))
        snprintf(problem, sizeof problem,
                 "--group: this process is not in group %.100s; add user %u to it, and log in again", name, geteuid());
    else if (group != 0 && group == unmapped_ids().gid)
        snprintf(problem, sizeof problem,
                 "--group: this user namespace shows every group that it does not map as %.100s; choose a mapped one",
                 name);
    else
        trusted_group = group;
}

gid_t trust_group(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_group);
    return trusted_group;
}

const char *trust_problem(void)
{
    trust_group();
    return problem[0] ? problem : NULL;
}

/* Our own id may be the one for unmapped users. The right to send a signal goes by the true ids. */
static bool is_own_user(const struct ucred *peer)
{
    if (peer->uid != geteuid())
        return false;
    if (!peer->uid || !peer->pid || peer->uid != unmapped_ids().uid)
        return true;
    return syscall(SYS_kill, peer->pid, 0) == 0 || errno != EPERM;
}

static bool has_supplementary_group(int fd, gid_t group)
{
    socklen_t size = 0;
    bool found = false;

    /* With no room, the call fails and gives the size. */
    syscall(SYS_getsockopt, fd, SOL_SOCKET, SO_PEERGROUPS, NULL, &size);
    gid_t *groups = size ? malloc(size) : NULL;
    if (groups && syscall(SYS_getsockopt, fd, SOL_SOCKET, SO_PEERGROUPS, groups, &size) == 0)
        for (size_t i = 0; i < size / sizeof *groups; i++)
            found |= groups[i] == group;
    free(groups);
    return found;
}

bool trust_peer(int fd, const struct ucred *peer)
{
    if (is_own_user(peer))
        return true;
    gid_t group = trust_group();
    return group != NO_GROUP && (peer->uid == 0 || peer->gid == group || has_supplementary_group(fd, group));
}
