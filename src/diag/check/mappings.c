#include "diag/check/mappings.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "os/sys.h"

/* A line begins "START-END rwxp OFFSET MAJOR:MINOR INODE". */
static struct mapping parse(char *line)
{
    struct mapping mapping = {.start = strtoull(line, &line, 16)};

    mapping.end = strtoull(line + 1, &line, 16);
    mapping.readable = line[1] == 'r';
    mapping.writable = line[2] == 'w';
    mapping.shared = line[4] == 's';
    mapping.offset = strtoull(line + 5, &line, 16);
    mapping.inode = strtoull(strchrnul(line + 1, ' '), NULL, 10);
    return mapping;
}

bool mappings_each(uintptr_t start, uintptr_t end, bool (*visit)(const struct mapping *mapping, void *data), void *data)
{
    int fd = (int)syscall(SYS_openat, AT_FDCWD, "/proc/thread-self/maps", O_RDONLY | O_CLOEXEC);
    char bytes[2048], line[128] = "";
    size_t length = 0;
    bool stopped = false, passed = false;

    if (fd < 0)
        return false;
    for (ssize_t size; !stopped && !passed && (size = sys_read(fd, bytes, sizeof bytes)) > 0;) {
        for (ssize_t i = 0; i < size && !stopped && !passed; i++) {
            if (bytes[i] != '\n') {
                if (length < sizeof line - 1)
                    line[length++] = bytes[i];
                continue;
            }
            line[length] = '\0';
            length = 0;
            struct mapping mapping = parse(line);
            passed = mapping.start >= end;
            stopped = !passed && mapping.end > start && visit(&mapping, data);
        }
    }
    sys_close(fd);
    return stopped;
}
