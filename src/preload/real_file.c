#include "preload/real_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "os/sys.h"

bool real_file_exists(const char *format, ...)
{
    char path[SYSFS_PATH_SIZE];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path, sizeof path, format, arguments);
    va_end(arguments);

    int saved_errno = errno;
    bool exists = length < (int)sizeof path && syscall(SYS_faccessat, AT_FDCWD, path, F_OK) == 0;
    errno = saved_errno;
    return exists;
}

bool real_path_of_descriptor(int fd, char path[SYSFS_PATH_SIZE])
{
    char link[40] = "/proc/thread-self/cwd";
    if (fd != AT_FDCWD)
        snprintf(link, sizeof link, "/proc/thread-self/fd/%d", fd);
    int saved_errno = errno;
    long length = syscall(SYS_readlinkat, AT_FDCWD, link, path, SYSFS_PATH_SIZE);
    errno = saved_errno;
    if (length < 0 || length == SYSFS_PATH_SIZE)
        return false;
    path[length] = '\0';
    return true;
}

void real_path_resolve(char path[SYSFS_PATH_SIZE])
{
    char resolved[SYSFS_PATH_SIZE];
    int saved_errno = errno;
    int fd = (int)syscall(SYS_openat, AT_FDCWD, path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (fd >= 0) {
        if (real_path_of_descriptor(fd, resolved))
            strcpy(path, resolved);
        sys_close(fd);
    }
    errno = saved_errno;
}
