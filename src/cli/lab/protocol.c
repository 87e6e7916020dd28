#include "cli/lab/protocol.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/un.h>
#include <unistd.h>

#include "cli/command.h"
#include "fabric/local.h"

int lab_connect(void)
{
    const struct sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = LAB_SOCKET};
    int first = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    /* It must not pass for a standard stream that is closed. */
    int fd = fcntl(first, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);

    close(first);
    require(connect(fd, (const struct sockaddr *)&address, sizeof address) == 0,
            "reach the lab, which serves only the user who started it");
    return fd;
}

void lab_ask(int connection, const struct lab_request *request)
{
    lab_send(connection, request, sizeof *request, fcntl(STDERR_FILENO, F_GETFD) == 0 ? STDERR_FILENO : -1);
}

void lab_send(int connection, const void *message, size_t size, int passed)
{
    errno = local_send(connection, message, size, passed);
    if (errno == EPIPE || errno == ECONNRESET)
        exit(EXIT_LAB_FAILED);
    require(!errno, "talk to the lab");
}

void lab_receive(int connection, void *message, size_t size, int *passed)
{
    if (local_receive(connection, message, size, passed) != (ssize_t)size)
        exit(EXIT_LAB_FAILED);
}
