/* librdmacm gives all its commands by writing to the device. A netlink request may be written too. */
#include "ucma/rdma_cm.h"

#include <string.h>

#include "preload/hook.h"
#include "preload/libfabric_port.h"
#include "preload/loader.h"
#include "preload/netlink/socket.h"

HOOK(ssize_t, write, int fd, const void *data, size_t size)
{
    if (rdma_cm_is_command(fd, data, size))
        return libfabric_port_write(fd, data, size);
    return netlink_after_send(NEXT(write)(fd, data, size), fd, data, size);
}

/*
 * When the device does not open, librdmacm watches /dev/char for udev to make it, which takes seconds and loses the
 * errno. So an injected failure also fails the watch, as a real lack of descriptors does.
 */
HOOK(int, inotify_init1, int flags)
{
    int error = rdma_cm_take_injected_error();

    if (error && strstr(loader_file_name(__builtin_return_address(0)), "librdmacm"))
        return hook_fail(error);
    return NEXT(inotify_init1)(flags);
}
