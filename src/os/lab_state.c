#include "os/lab_state.h"

#include <fcntl.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/bytes.h"
#include "os/sys.h"

/* Any user can make a folder of that name in the machine's /dev/shm, but only in a lab is it a mount. */
int lab_open_state(void)
{
    struct stat folder = {0}, parent = {0};

    if (syscall(SYS_newfstatat, AT_FDCWD, LAB_FOLDER, &folder, AT_SYMLINK_NOFOLLOW) < 0 ||
        syscall(SYS_newfstatat, AT_FDCWD, "/dev/shm", &parent, 0) < 0 || folder.st_dev == parent.st_dev)
        return -1;
    return (int)syscall(SYS_openat, AT_FDCWD, LAB_STATE, O_RDONLY | O_CLOEXEC);
}

bool lab_locate(const struct gid *address, unsigned *host, unsigned *rail)
{
    *rail = address->raw[14];
    *host = address->raw[15];
    return gid_is_ipv4(address) && get_be16(address->raw + 12) == LAB_SUBNET && *rail < LAB_MAX_RAILS &&
           *host <= LAB_MAX_HOSTS;
}

/* The whole state is too large for the stack of a program's thread. */
static bool is_set(int fd, size_t offset)
{
    uint8_t flag = 0;
    syscall(SYS_pread64, fd, &flag, sizeof flag, offset);
    return flag;
}

bool lab_explain_silence(const struct gid *source, const struct gid *destination, char text[LAB_CAUSE_SIZE])
{
    unsigned host, peer, rail;

    if (!lab_locate(source, &host, &rail) || !lab_locate(destination, &peer, &rail))
        return false;
    int fd = lab_open_state();
    if (fd < 0)
        return false;
    bool cut = is_set(fd, offsetof(struct lab_state, cut[host][peer]));
    bool down = is_set(fd, offsetof(struct lab_state, down[peer][rail]));
    sys_close(fd);
    if (cut)
        snprintf(text, LAB_CAUSE_SIZE, "a partition separates host%u from host%u. 'uroce fault heal' ends it", host,
                 peer);
    else if (down)
        snprintf(text, LAB_CAUSE_SIZE, "the port of host%u on rail%u is down. 'uroce fault host%u port up' restores it",
                 peer, rail, peer);
    return cut || down;
}
