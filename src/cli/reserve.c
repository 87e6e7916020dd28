#include "cli/reserve.h"

#include <errno.h>
#include <fcntl.h>

#include "broker/broker.h"
#include "os/broker_connection.h"
#include "os/control.h"
#include "os/descriptor.h"
#include "os/sys.h"

/*
 * Process 1 adopts every orphan, and may wait for all its children while the broker waits for it. wait ignores a child
 * that has no exit signal, as long as that child does not exec.
 */
static int start_hidden_child(int listener, uint16_t port, enum log_level level)
{
    long child = syscall(SYS_clone, 0L, 0L, 0L, 0L, 0L);
    if (child != 0)
        return child < 0 ? errno : 0;
    setsid();
    dup2(listener, STDIN_FILENO);
    _exit(broker_main());
}

static void send_reservation(int connection, int fd)
{
    if (fd >= 0)
        broker_send(connection, &(struct broker_message){.request = BROKER_RESERVE}, fd);
    descriptor_close(fd);
}

bool reserve_broker(void)
{
    CONTROL_SCOPE();
    int connection = broker_connect_ahead(getpid() == 1 ? start_hidden_child : broker_start), ends[2];
    if (connection < 0)
        return connection != -EACCES;

    /* The pidfd covers a program that closes its descriptors, and the pipe one that becomes a daemon. */
    send_reservation(connection, (int)syscall(SYS_pidfd_open, getpid(), 0));
    if (pipe2(ends, O_CLOEXEC) == 0) {
        send_reservation(connection, ends[0]);
        fcntl(descriptor_adopt(ends[1]), F_SETFD, 0);
    }
    descriptor_close(connection);
    return true;
}
