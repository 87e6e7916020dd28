#include "cli/lab/environment.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/launch.h"
#include "cli/spec.h"

static void set_and_free(const char *name, char *value)
{
    setenv(name, value, true);
    free(value);
}

static void put_ssh_on_path(void)
{
    const char *path = getenv("PATH") ?: "/usr/local/bin:/usr/bin:/bin";
    if (!strstr(path, LAB_BIN))
        set_and_free("PATH", format_text(LAB_BIN ":%s", path));
}

/* What is under the machine's /dev/shm would be out of sight, or be written to a host's own and lost. */
static bool is_visible(const char *what, const char *path)
{
    char real[PATH_MAX];

    if (!path || !realpath(path, real) || strncmp(real, "/dev/shm/", strlen("/dev/shm/")) != 0)
        return true;
    return complain("%s cannot be in /dev/shm, because each host has its own; move %s", what, real);
}

bool environment_prepare(const struct lab *lab)
{
    char netdevs[LAB_MAX_RAILS * sizeof "rail0,"] = "";

    if (!launch_prepare() || !is_visible("uroce", "/proc/self/exe") || !launch_begin_capture() ||
        !is_visible("a capture", getenv("UROCE_PCAP")) || !is_visible("a report", getenv("UROCE_CHECK_REPORT")))
        return false;
    spec_choose_seed();
    for (unsigned rail = 0; rail < lab->rails; rail++)
        sprintf(strchr(netdevs, '\0'), "%srail%u", rail ? "," : "", rail);
    setenv("UROCE_NETDEV", netdevs, true);
    put_ssh_on_path();
    return true;
}

static bool gives_the_devices(const char *assignment)
{
    static const char *const starts[] = {"UROCE_", "ASAN_OPTIONS=", "TSAN_OPTIONS=", "PATH=", NULL};

    for (const char *const *start = starts; *start; start++)
        if (strncmp(assignment, *start, strlen(*start)) == 0)
            return true;
    return false;
}

static void take_environment(char **callers)
{
    char **labs = environ;
    const char *preload = getenv("LD_PRELOAD"), *library = strrchr(preload, ':') ? strrchr(preload, ':') + 1 : preload;
    const char *search_path = strchr(library, '/') ? NULL : getenv("LD_LIBRARY_PATH");

    /* Additions go to an array that libc owns, which must not be the lab's while that is being read. */
    size_t count = 0;
    while (labs[count])
        count++;
    char **copy = calloc(count + 1, sizeof *copy);
    require(copy, "copy the environment");
    memcpy(copy, labs, count * sizeof *copy);
    environ = callers;
    for (char **assignment = copy; *assignment; assignment++) {
        const char *equals = strchrnul(*assignment, '=');
        char *name = format_text("%.*s", (int)(equals - *assignment), *assignment);
        if (*equals && gives_the_devices(*assignment))
            setenv(name, equals + 1, false);
        free(name);
    }
    free(copy);
    preload = getenv("LD_PRELOAD") ?: "";
    if (!strstr(preload, library))
        set_and_free("LD_PRELOAD", format_text("%s%s%s", preload, *preload ? ":" : "", library));
    if (search_path)
        setenv("LD_LIBRARY_PATH", search_path, false);
}

void environment_for_host(char **callers, unsigned host)
{
    if (callers)
        take_environment(callers);
    const char *temporary = getenv("TMPDIR");
    if (!callers || !temporary || strncmp(temporary, LAB_FOLDER, strlen(LAB_FOLDER)) == 0)
        set_and_free("TMPDIR", format_text(LAB_FOLDER "/tmp/host%u", host));
    if (getenv("HOSTNAME"))
        set_and_free("HOSTNAME", format_text("host%u", host));
}
