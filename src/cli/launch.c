#include "cli/launch.h"

#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/machine.h"
#include "cli/spec.h"
#include "diag/check/suppress.h"
#include "link/capture/pcapng.h"
#include "os/log.h"

#define LIBRARY "liburoce.so"

static bool found_through_search_path;

static bool find_self(char path[PATH_MAX])
{
    return realpath("/proc/self/exe", path) || complain("cannot read /proc/self/exe: %m; mount /proc");
}

static bool is_our_library(const char *entry)
{
    const char *slash = strrchr(entry, '/');
    return strcmp(slash ? slash + 1 : entry, LIBRARY) == 0;
}

/* Ours goes last, because a sanitizer's runtime must stay first. It replaces any other copy of uroce. */
static void add_to_preload(const char *library)
{
    char *others = format_text("%s", getenv("LD_PRELOAD") ?: ""), *list = format_text("%s", library), *rest;
    size_t kept = 0;
    for (char *entry = strtok_r(others, ": ", &rest); entry; entry = strtok_r(NULL, ": ", &rest)) {
        if (is_our_library(entry))
            continue;
        char *longer = format_text("%.*s%s:%s", (int)kept, list, entry, library);
        kept += strlen(entry) + 1;
        free(list);
        list = longer;
    }
    setenv("LD_PRELOAD", list, true);
    free(list);
    free(others);
}

/* Puts `item` at the front of a colon-separated variable, unless it is there already. */
static void prepend_once(const char *variable, const char *item)
{
    const char *old = getenv(variable) ?: "";
    size_t length = strlen(item);
    if (strncmp(old, item, length) == 0 && (old[length] == ':' || !old[length]))
        return;
    char *value = format_text("%s%s%s", item, *old ? ":" : "", old);
    setenv(variable, value, true);
    free(value);
}

/* These go first, so that the user's own options win. */
static void set_sanitizer_options(const char *folder)
{
    /* gcc's AddressSanitizer otherwise refuses to start behind a preloaded library. */
    prepend_once("ASAN_OPTIONS", "verify_asan_link_order=0");
    char quote = strchr(folder, '"') ? '\'' : '"';
    char *suppressions = format_text("suppressions=%c%s/tsan.supp%c", quote, folder, quote);
    prepend_once("TSAN_OPTIONS", suppressions);
    free(suppressions);
}

static bool preload_library(void)
{
    char self[PATH_MAX], library[PATH_MAX + sizeof "/lib/uroce/" LIBRARY];
    if (!find_self(self))
        return false;
    const char *prefix = dirname(dirname(self));
    snprintf(library, sizeof library, "%s/lib/uroce/" LIBRARY, strcmp(prefix, "/") == 0 ? "" : prefix);
    if (access(library, R_OK) < 0)
        return complain("cannot read %s: %m; %s", library,
                        errno == ENOENT ? "keep bin/ and lib/ together, or link to the command instead of copying it"
                                        : "make it readable, or install uroce where this user can read it");

    /* The loader splits LD_PRELOAD at spaces and colons, and LD_LIBRARY_PATH at colons and semicolons. */
    found_through_search_path = strchr(library, ' ');
    if (strpbrk(library, found_through_search_path ? ":;" : ":"))
        return complain("the loader cannot preload %s; move uroce to a path with no colon or semicolon", library);
    add_to_preload(found_through_search_path ? LIBRARY : library);
    const char *folder = dirname(library);
    if (found_through_search_path)
        prepend_once("LD_LIBRARY_PATH", folder);
    set_sanitizer_options(folder);
    return true;
}

/* Children may change directory. */
static bool make_path_absolute(const char *option, const char *path)
{
    if (path[0] == '/')
        return true;
    char directory[PATH_MAX];
    if (!getcwd(directory, sizeof directory))
        return complain("cannot find the current directory: %m; give --%s an absolute path", option);
    if (strlen(directory) + strlen(path) + 1 >= PATH_MAX)
        return complain("the whole path for --%s would be too long; use another folder", option);
    char *absolute = format_text("%s/%s", directory, path);
    setenv(setting_of_option(option)->variable, absolute, true);
    free(absolute);
    return true;
}

static bool check_interface(const char *name)
{
    struct netdev netdev;
    problem_text problem;
    if (!machine_has_interface(name, &netdev, problem) || !machine_port_is_usable(&netdev, problem))
        return complain("%s", problem);
    /* Only a warning, because the port follows the interface when that comes up. */
    if (!machine_interface_is_ready(&netdev, problem))
        log_print(LOG_WARN, "warning: %s", problem);
    return true;
}

/* By its first bytes, since some file systems call every file executable. */
static bool is_program(const char *path)
{
    char start[SELFMAG] = {0};
    int fd = open(path, O_RDONLY | O_CLOEXEC);

    if (fd < 0)
        return false;
    bool whole = read(fd, start, sizeof start) == sizeof start;
    close(fd);
    return whole && (memcmp(start, ELFMAG, SELFMAG) == 0 || memcmp(start, "#!", 2) == 0);
}

/* The program and its children inherit the file, so the capture is seen to be live for as long as any of them is. */
bool launch_begin_capture(void)
{
    const char *path = settings()->pcap;
    struct pcapng file;
    struct stat status = {0};

    if (!path)
        return true;
    if (strcmp(path, "-") == 0)
        return complain("--pcap cannot use standard output, which is the program's; name a file or a pipe");
    if (stat(path, &status) == 0 && S_ISFIFO(status.st_mode))
        log_print(LOG_INFO, "waiting for a reader on %s", path);
    if (S_ISREG(status.st_mode) && is_program(path))
        return complain("--pcap would overwrite the program %s; put a name for the capture before it", path);
    errno = pcapng_open(&file, path, PCAPNG_BEGIN);
    if (errno == ENOSPC || errno == EDQUOT || errno == EFBIG || errno == EPIPE) {
        log_print(LOG_WARN, "cannot write the capture %s: %m; going on without it", path);
        unsetenv("UROCE_PCAP");
        return true;
    }
    if (errno)
        return complain("--pcap: cannot write %s: %m", path);
    fcntl(file.fd, F_SETFD, 0);
    return make_path_absolute("pcap", path);
}

static bool check_filters(void)
{
    struct suppressions suppressions = {0};
    struct text problem = {0};
    const char *path = settings()->check_suppress;

    if (settings()->check_skip && !finding_kinds_parse(settings()->check_skip, &(uint32_t){0}, &problem))
        return complain("--check-skip: %s", problem.bytes);
    if (path && !suppressions_read(&suppressions, path, &problem))
        return complain("--check-suppress: %s", problem.bytes);
    suppressions_free(&suppressions);
    return !path || make_path_absolute("check-suppress", path);
}

/* The file is never emptied, because the other end of a test, or another rank, may be a run of its own. */
static bool begin_report(const char *path)
{
    struct stat status = {0};

    if (strcmp(path, "-") == 0)
        return complain("--check-report cannot use standard output, which is the program's; name a file");
    if (stat(path, &status) == 0 && S_ISREG(status.st_mode) && is_program(path))
        return complain("--check-report would write into the program %s; put a name for the report before it", path);
    /* Opening and closing a pipe would end its reader. */
    if (!S_ISFIFO(status.st_mode)) {
        int fd = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
        if (fd < 0)
            return complain("--check-report: cannot write %s: %m", path);
        close(fd);
    }
    return make_path_absolute("check-report", path);
}

static bool prepare_check(void)
{
    const struct settings *given = settings();

    if (!check_filters())
        exit(EXIT_USAGE);
    if (!setting_is_given("UROCE_CHECK") && (given->check_skip || given->check_suppress || given->check_report))
        setenv("UROCE_CHECK", "on", true);
    return !given->check_report || begin_report(given->check_report);
}

bool launch_prepare(void)
{
    if (settings()->fault && !spec_check("--fault", settings()->fault, &(struct fault_spec){0}))
        exit(EXIT_USAGE);
    for (unsigned i = 0; i < settings()->netdev_count; i++)
        if (!check_interface(settings()->netdevs[i]))
            return false;
    return prepare_check() && preload_library();
}

void launch_each_variable(void (*visit)(const char *name, const char *value))
{
    for (const struct setting *setting = setting_table; setting->variable; setting++)
        if (getenv(setting->variable))
            visit(setting->variable, getenv(setting->variable));
    visit("ASAN_OPTIONS", getenv("ASAN_OPTIONS"));
    visit("TSAN_OPTIONS", getenv("TSAN_OPTIONS"));
    if (found_through_search_path)
        visit("LD_LIBRARY_PATH", getenv("LD_LIBRARY_PATH"));
    visit("LD_PRELOAD", getenv("LD_PRELOAD"));
}

void launch_self(const char *command)
{
    char self[PATH_MAX];
    if (!launch_prepare() || !launch_begin_capture() || !find_self(self))
        return;
    fflush(stdout);
    execl(self, self, command, NULL);
    complain("cannot start %s: %m", self);
}
