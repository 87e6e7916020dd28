#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/launch.h"
#include "cli/reserve.h"
#include "cli/spec.h"
#include "os/log.h"

/* As env(1) and the shells use them. */
enum { EXIT_NOT_PREPARED = 125, EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127 };

extern const struct command run_command;

static bool is_executable(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode) && access(path, X_OK) == 0;
}

/* The file that execvp will choose. */
static bool find_program(const char *name, char path[PATH_MAX])
{
    if (strchr(name, '/'))
        return snprintf(path, PATH_MAX, "%s", name) < PATH_MAX && is_executable(path);
    for (const char *folder = getenv("PATH") ?: "/bin:/usr/bin";; folder++) {
        int length = (int)strcspn(folder, ":");
        if (snprintf(path, PATH_MAX, "%.*s%s%s", length, folder, length ? "/" : "", name) < PATH_MAX &&
            is_executable(path))
            return true;
        if (!*(folder += length))
            return false;
    }
}

static bool lacks_interpreter(int fd)
{
    Elf64_Ehdr header;
    if (read(fd, &header, sizeof header) != sizeof header || memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 ||
        header.e_ident[EI_CLASS] != ELFCLASS64)
        return false;
    for (unsigned i = 0; i < header.e_phnum; i++) {
        Elf64_Phdr segment;
        if (pread(fd, &segment, sizeof segment, (off_t)(header.e_phoff + i * sizeof segment)) != sizeof segment ||
            segment.p_type == PT_INTERP)
            return false;
    }
    return true;
}

static bool is_static(const char *path)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    /* The loader has no interpreter either, and does preload. */
    bool lacks = lacks_interpreter(fd) && !strstr(path, "/ld-linux") && !strstr(path, "/ld.so");
    close(fd);
    return lacks;
}

static bool gains_privilege(const char *path)
{
    struct stat status;
    if (stat(path, &status) < 0)
        return false;
    return ((status.st_mode & S_ISUID) && status.st_uid != getuid()) ||
           ((status.st_mode & S_ISGID) && status.st_gid != getgid()) ||
           (getuid() != 0 && getxattr(path, "security.capability", NULL, 0) > 0);
}

static void warn_if_not_preloadable(const char *path)
{
    if (gains_privilege(path))
        log_print(LOG_WARN,
                  "warning: %s is setuid, setgid or has capabilities, so it will not see the device; "
                  "run a plain copy, or put 'uroce run' after sudo",
                  path);
    else if (is_static(path))
        log_print(LOG_WARN, "warning: %s is statically linked, so it will not see the device; link it dynamically",
                  path);
}

/* In `--check strict PROGRAM` the value is taken for the program, since the option needs none. */
static void refuse_detached_value(const char *option, const char *word)
{
    const struct setting *setting = strncmp(option, "--", 2) == 0 ? setting_of_option(option + 2) : NULL;

    if (setting && setting_apply(setting, option, word, &(struct settings){0}))
        command_usage_error(&run_command, "write %s=%s, because there is no program called '%s'", option, word, word);
}

static int run(int argc, char **argv)
{
    char path[PATH_MAX];

    command_next_option(&run_command, argc, argv);
    char **program = argv + optind;
    if (!*program)
        command_usage_error(&run_command, "name a program to run");
    bool found = find_program(*program, path);
    if (!found && **program)
        refuse_detached_value(program[-1], *program);
    /* In `--pcap PROGRAM ARGUMENT` the file's name has been forgotten, and the program must not be emptied. */
    if (!launch_prepare() || (found && !(reserve_broker(argv) && launch_begin_capture())))
        return EXIT_NOT_PREPARED;
    if (found) {
        spec_choose_seed();
        warn_if_not_preloadable(path);
    }

    execvp(*program, program);
    int error = errno;
    if (error == ENOENT && !strchr(*program, '/'))
        complain("%s: command not found; install it, or give its path", *program);
    else
        complain("cannot run %s: %s", *program, strerror(error));
    return error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}

const struct command run_command = {
    .name = "run",
    .arguments = "[OPTIONS] [--] PROGRAM [ARGS...]",
    .summary = "Run a program with the device present",
    .help = "\nEach option sets a variable, such as UROCE_PORT, that the program's children inherit.\n",
    .settings = ALL_SETTINGS,
    .takes_program = true,
    .main = run,
};
