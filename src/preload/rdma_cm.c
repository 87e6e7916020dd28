/* librdmacm gives all its commands by writing to the device. */
#include "device/cm/rdma_cm.h"
#include "preload/hook.h"
#include "preload/libfabric_port.h"

HOOK(ssize_t, write, int fd, const void *data, size_t size)
{
    return rdma_cm_is_command(fd, data, size) ? libfabric_port_write(fd, data, size) : NEXT(write)(fd, data, size);
}
