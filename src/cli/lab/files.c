#include "cli/lab/files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/file.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/lab/refusal.h"

static void require_of(bool condition, const char *verb, const char *path)
{
    if (!condition)
        lab_require(false, format_text("%s %s for the lab", verb, path));
}

FILE *begin_file(const char *path, mode_t mode)
{
    FILE *file = fdopen(open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, mode), "w");
    require_of(file, "write", path);
    return file;
}

void end_file(FILE *file)
{
    lab_require(fclose(file) == 0, "write a file for the lab");
}

void write_file(const char *path, mode_t mode, const char *format, ...)
{
    FILE *file = begin_file(path, mode);
    va_list arguments;

    va_start(arguments, format);
    vfprintf(file, format, arguments);
    va_end(arguments);
    require_of(fclose(file) == 0, "write", path);
}

void make_folder(const char *path)
{
    require_of(mkdir(path, 0755) == 0 || errno == EEXIST, "make", path);
}

void bind_over(const char *source, const char *target)
{
    if (access(target, F_OK) == 0)
        require_of(mount(source, target, NULL, MS_BIND | MS_REC, NULL) == 0, "mount", target);
}

void mount_tmpfs(const char *target)
{
    require_of(mount("tmpfs", target, "tmpfs", MS_NOSUID | MS_NODEV, "mode=1777") == 0, "mount", target);
}

/* In a user namespace the new mount must be as restricted as the old, and keep times as it does. */
void mount_again(const char *type, const char *target)
{
    struct statvfs old;
    unsigned long flags = MS_NOSUID | MS_NODEV | MS_NOEXEC;

    require_of(statvfs(target, &old) == 0, "examine", target);
    flags |= old.f_flag & (ST_RDONLY | ST_NOATIME | ST_NODIRATIME); /* these equal their MS_ flags */
    if (!(old.f_flag & (ST_RELATIME | ST_NOATIME)))
        flags |= MS_STRICTATIME;
    require_of(mount(type, target, type, flags, NULL) == 0, "mount", target);
}

int lock_path(const char *path)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    require_of(fd >= 0 && flock(fd, LOCK_EX) == 0, "lock", path);
    return fd;
}
