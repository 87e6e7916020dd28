/* How much a UDP socket's buffers hold. Sizes are as the kernel accounts them. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* The most that Linux charges for a frame, which it does when the frame travels alone. */
uint32_t frame_truesize(uint32_t frame_size);

/* How much of a receive buffer unread frames are sure to have. */
uint32_t receive_buffer_room(uint32_t buffer_size);

/* The congestion window whose packets fit a receive buffer, however they arrive. */
uint32_t receive_buffer_window(uint32_t buffer_size);

/*
 * A batch is sent after the transport has been told that its packets were taken, and must not meet a full buffer
 * then. So room is reserved first. `reserved` and `released` are totals that only grow. Any thread may use them.
 */
struct send_buffer {
    uint32_t size;
    _Atomic uint64_t reserved, released;
    _Atomic uint64_t left_kernel; /* how much of `released` had left the buffer when the kernel was last asked */
};

/*
 * Whether `bytes` more fit. Data leaves part of the buffer to the ACKs that other senders are waiting for.
 * `other_fd` is a second socket to count, or -1.
 */
bool send_buffer_has_room(struct send_buffer *buffer, uint32_t bytes, bool is_data, int fd, int other_fd);

static inline void send_buffer_reserve(struct send_buffer *buffer, uint32_t bytes)
{
    atomic_fetch_add(&buffer->reserved, bytes);
}

/* Call it once the kernel has the frames, and counts them itself. */
static inline void send_buffer_release(struct send_buffer *buffer, uint32_t bytes)
{
    atomic_fetch_add(&buffer->released, bytes);
}
