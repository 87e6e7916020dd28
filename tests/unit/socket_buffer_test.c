/* What we assume of the kernel's accounting, tried on a socket that sends to itself. */
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include "link/udp/socket_buffer.h"
#include "script.h"
#include "wire/frame.h"

static int open_looped_socket(uint32_t *buffer_size)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_DGRAM, 0);

    assert_int_equal(setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &(int){212992}, sizeof(int)), 0);
    assert_int_equal(getsockopt(fd, SOL_SOCKET, SO_RCVBUF, buffer_size, &(socklen_t){sizeof *buffer_size}), 0);
    assert_int_equal(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){5, 0}, sizeof(struct timeval)), 0);
    assert_int_equal(bind(fd, (struct sockaddr *)&address, sizeof address), 0);
    assert_int_equal(getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}), 0);
    assert_int_equal(connect(fd, (struct sockaddr *)&address, sizeof address), 0);
    return fd;
}

static void a_window_that_is_kept_full_loses_nothing_at_any_mtu(void **state)
{
    static uint8_t frame[MAX_FRAME_SIZE];

    for (uint32_t mtu = 256; mtu <= MAX_MTU; mtu *= 2) {
        uint32_t buffer_size = 0, size = MAX_FRAME_HEAD + mtu;
        int fd = open_looped_socket(&buffer_size);
        uint32_t window = receive_buffer_window(buffer_size) / MAX(mtu, MIN_CHARGE_UNIT), total = 3 * window;

        assert_true(window >= 32);
        for (uint32_t step = 0; step < total + window; step++) {
            if (step >= window)
                assert_int_equal(recv(fd, frame, sizeof frame, 0), size);
            if (step < total)
                assert_int_equal(send(fd, frame, size, 0), size);
        }
        close(fd);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_window_that_is_kept_full_loses_nothing_at_any_mtu)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
