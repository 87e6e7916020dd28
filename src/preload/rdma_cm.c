/* librdmacm gives all its commands by writing to the device. A netlink request may be written too. */
#include "ucma/rdma_cm.h"
#include "preload/hook.h"
#include "preload/libfabric_port.h"
#include "preload/netlink/socket.h"

HOOK(ssize_t, write, int fd, const void *data, size_t size)
{
    if (rdma_cm_is_command(fd, data, size))
        return libfabric_port_write(fd, data, size);
    return netlink_after_send(NEXT(write)(fd, data, size), fd, data, size);
}
