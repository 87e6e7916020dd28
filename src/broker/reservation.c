#include "broker/reservation.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "fabric/broker_message.h"
#include "os/control.h"
#include "os/descriptor.h"
#include "os/settings.h"
#include "os/sys.h"

/* The rest of the descriptors are for clients. */
enum { SHARE_OF_DESCRIPTORS = 8 };

static long count;
static bool was_reserved, last_was_watched;

static void end(struct watch *watch)
{
    watch_close(watch);
    free(watch);
    count--;
}

void reservation_add(int pidfd)
{
    struct watch *watch = count < sysconf(_SC_OPEN_MAX) / SHARE_OF_DESCRIPTORS ? malloc(sizeof *watch) : NULL;

    if (watch)
        *watch = (struct watch){pidfd, end};
    was_reserved = true;
    last_was_watched = watch && watch_add(watch) == 0;
    if (last_was_watched) {
        count++;
        return;
    }
    descriptor_close(pidfd);
    free(watch);
}

bool reservations_any(void)
{
    return count > 0;
}

bool reservations_are_over(void)
{
    return last_was_watched && count == 0;
}

static ino_t network_namespace(const char *process)
{
    char path[sizeof "/proc//ns/net" + NAME_MAX];
    struct stat status;

    snprintf(path, sizeof path, "/proc/%s/ns/net", process);
    return stat(path, &status) == 0 ? status.st_ino : 0;
}

static bool has_variable(const char *process, const char *assignment)
{
    char path[sizeof "/proc//environ" + NAME_MAX], *entry = NULL;
    size_t size = 0;
    bool found = false;

    snprintf(path, sizeof path, "/proc/%s/environ", process);
    FILE *environment = fopen(path, "re");
    if (!environment)
        return false;
    while (!found && getdelim(&entry, &size, '\0', environment) > 0)
        found = strcmp(entry, assignment) == 0;
    free(entry);
    fclose(environment);
    return found;
}

/* A process that has moved to another network namespace keeps its variables, but has no claim on the broker there. */
static char *own_assignment(void)
{
    static char assignment[sizeof RESERVATION_VARIABLE "=65535:18446744073709551615"];

    snprintf(assignment, sizeof assignment, RESERVATION_VARIABLE "=%u:%ju", settings()->port,
             (uintmax_t)network_namespace("self"));
    return assignment;
}

void reservation_mark_environment(void)
{
    putenv(own_assignment());
}

bool reservation_renew(void)
{
    const char *assignment = own_assignment();
    ino_t own_namespace = network_namespace("self");
    DIR *processes = was_reserved ? opendir("/proc") : NULL;
    pid_t found = 0;

    if (!processes)
        return false;
    for (const struct dirent *entry; !found && (entry = readdir(processes));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        /* A parent that has adopted the broker may be waiting for it to end. */
        if (pid && pid != getpid() && pid != getppid() && network_namespace(entry->d_name) == own_namespace &&
            has_variable(entry->d_name, assignment))
            found = pid;
    }
    closedir(processes);
    if (found)
        reservation_add((int)syscall(SYS_pidfd_open, found, 0));
    return found;
}
