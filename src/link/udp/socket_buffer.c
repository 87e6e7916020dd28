#include "link/udp/socket_buffer.h"

#include <errno.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>

#include "os/sys.h"
#include "transport/congestion.h"
#include "wire/frame.h"

/* Linux puts a frame, the headers below it and a skb_shared_info in a block whose size is a power of two. */
enum { BLOCK_OVERHEAD = 448, SK_BUFF_SIZE = 256 };

uint32_t frame_truesize(uint32_t frame_size)
{
    return (2U << (31 - __builtin_clz(frame_size + BLOCK_OVERHEAD))) + SK_BUFF_SIZE;
}

/* UDP gives back the memory of what has been read only when a quarter of the buffer has gathered. */
uint32_t receive_buffer_room(uint32_t buffer_size)
{
    return buffer_size / 4 * 3;
}

/* Of all packets, one of the window's smallest unit costs the most for what the window counts. */
uint32_t receive_buffer_window(uint32_t buffer_size)
{
    uint32_t packets = receive_buffer_room(buffer_size) / frame_truesize(MAX_FRAME_HEAD + MIN_CHARGE_UNIT);
    return packets * MIN_CHARGE_UNIT;
}

/* 0 if the kernel will not say. A full buffer then loses packets, as a congested link would. */
static uint32_t unsent_bytes(int fd)
{
    int bytes = 0, saved_errno = errno;

    if (fd >= 0)
        syscall(SYS_ioctl, fd, SIOCOUTQ, &bytes);
    errno = saved_errno;
    return (uint32_t)bytes;
}

/* Even a tiny buffer takes something when it is empty. */
static bool fits(const struct send_buffer *buffer, uint32_t bytes, uint32_t limit)
{
    uint64_t left_kernel = buffer->left_kernel;
    uint64_t used = buffer->reserved - left_kernel;
    return used == 0 || used + bytes <= limit;
}

bool send_buffer_has_room(struct send_buffer *buffer, uint32_t bytes, bool is_data, int fd, int other_fd)
{
    uint32_t limit = is_data ? buffer->size / 4 * 3 : buffer->size;

    if (fits(buffer, bytes, limit))
        return true;
    /* Read first, so that what another thread sends meanwhile counts twice rather than not at all. */
    uint64_t released = buffer->released;
    buffer->left_kernel = released - unsent_bytes(fd) - unsent_bytes(other_fd);
    return fits(buffer, bytes, limit);
}
