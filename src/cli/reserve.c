#include "cli/reserve.h"

#include <errno.h>
#include <string.h>

#include "broker/broker.h"
#include "broker/reservation.h"
#include "fabric/broker_connection.h"
#include "os/control.h"
#include "os/descriptor.h"
#include "os/sys.h"

static char **command_line;

/*
 * Process 1 adopts every orphan, and may wait for all its children while the broker waits for it. wait ignores a child
 * that has no exit signal, as long as that child does not exec.
 */
static int start_hidden_child(int listener, uint16_t port, enum log_level level)
{
    long child = syscall(SYS_clone, 0L, 0L, 0L, 0L, 0L);
    if (child != 0)
        return child < 0 ? errno : 0;
    /* Otherwise `pkill -f` would take the broker for the program. */
    for (char **word = command_line; *word; word++)
        memset(*word, 0, strlen(*word));
    setsid();
    dup2(listener, STDIN_FILENO);
    _exit(broker_main());
}

bool reserve_broker(char **arguments)
{
    CONTROL_SCOPE();
    command_line = arguments;
    int connection = broker_connect_ahead(getpid() == 1 ? start_hidden_child : broker_start);
    if (connection < 0)
        return connection != -EACCES;

    int pidfd = (int)syscall(SYS_pidfd_open, getpid(), 0);
    broker_send(connection, &(struct broker_message){.request = BROKER_RESERVE}, pidfd);
    descriptor_close(pidfd);
    descriptor_close(connection);
    reservation_mark_environment();
    return true;
}
