#include "fabric/broker_connection.h"

#include <errno.h>

#include "fabric/local.h"
#include "fabric/trust.h"
#include "os/descriptor.h"
#include "os/log.h"
#include "os/wait.h"

#define BROKER_TIMEOUT MILLISECONDS(15000)
/* A broker that has no clients makes way for another user or version, and this is how long it gets. */
#define MAKE_WAY_TIME MILLISECONDS(500)
/* A program that has yet to run may need no broker, so a stopped one delays it only this long. */
#define AHEAD_TIMEOUT MILLISECONDS(1000)
#define RETRY_PAUSE MILLISECONDS(5)

enum { MAX_STARTS = 5 };

int broker_send(int connection, struct broker_message *message, int passed)
{
    static uint32_t sequence;
    uint64_t deadline = clock_now() + BROKER_TIMEOUT;
    int error;

    message->version = BROKER_VERSION;
    message->sequence = ++sequence;
    if (message->request == BROKER_JOIN || message->request == BROKER_REJOIN || message->request == BROKER_SYNC) {
        message->group = trust_group() + 1;
        message->checks_icrc = true;
    }
    while ((error = local_send(connection, message, sizeof *message, passed)) == EAGAIN)
        if (!wait_for(connection, POLLOUT, deadline))
            return ETIMEDOUT;
    return error == ECONNRESET ? EPIPE : error;
}

static int await_reply(int connection, struct broker_message *message, int *passed, uint64_t timeout)
{
    static struct log_limit limit;
    uint64_t deadline = clock_now() + timeout;

    while (wait_for(connection, POLLIN, deadline)) {
        struct broker_message reply = {0};
        int fd;
        ssize_t size = local_receive(connection, &reply, sizeof reply, &fd);
        if (size < 0 && errno == EAGAIN)
            continue;
        if (size <= 0)
            return EPIPE;
        bool understood = size == sizeof reply && reply.version == BROKER_VERSION;
        bool current = understood && reply.sequence == message->sequence;
        if (current && !reply.error) {
            *message = reply;
            if (passed)
                *passed = fd;
            return passed && fd < 0 ? EMFILE : 0;
        }
        descriptor_close(fd);
        if (current && (reply.error == EMFILE || reply.error == ETOOMANYREFS) && log_limit_allows(&limit))
            log_print(
                LOG_ERROR,
                "the broker of port %u is out of descriptors; it has the hard ulimit -n of the program that started it",
                settings()->port);
        if (current || !understood)
            return understood ? reply.error : EPROTO;
    }
    return ETIMEDOUT;
}

static int call_within(int connection, struct broker_message *message, int *passed, uint64_t timeout)
{
    /* Only the pauses are counted: time that the process spends in a debugger is not the broker's. */
    for (uint64_t paused = 0; paused < timeout; paused += RETRY_PAUSE) {
        int error = broker_send(connection, message, -1);
        if (!error)
            error = await_reply(connection, message, passed, timeout);
        if (error != EAGAIN)
            return error;
        wait_idly(RETRY_PAUSE);
    }
    return ETIMEDOUT;
}

int broker_call(int connection, struct broker_message *message, int *passed)
{
    return call_within(connection, message, passed, BROKER_TIMEOUT);
}

static void explain(enum log_level level, int error, const struct ucred *broker)
{
    uint16_t port = settings()->port;

    if (error == EACCES)
        log_print(level,
                  "port %u belongs to user %u (process %d); run as that user, give both users' programs the same "
                  "--group, or choose another with --port",
                  port, broker->uid, broker->pid);
    else if (error == BROKER_OTHER_GROUP)
        log_print(level,
                  "port %u is used by programs that differ in --group (process %d); give them all the same, or choose "
                  "another with --port",
                  port, broker->pid);
    else if (error == EPROTO)
        log_print(level,
                  "port %u is used by another version of uroce (process %d); end its programs, or choose another "
                  "with --port",
                  port, broker->pid);
    else if (error == EUSERS)
        log_print(level, "port %u already has %d processes, which is the limit; choose another with --port", port,
                  LAST_SLOT);
    else if (error == ETIMEDOUT)
        log_print(level, "the broker of port %u does not answer; end it, or choose another port with --port", port);
    else
        log_print(level, "cannot join the fabric on port %u: %s%s", port, strerror(error),
                  error == EMFILE || error == ETOOMANYREFS ? "; raise ulimit -n" : "");
}

struct handshake {
    struct broker_message *hello;
    int *passed;
    broker_starter *start;
    enum log_level level;
    bool is_ahead; /* a refusal is an error at any level, and a slow broker will still read what is queued for it */
};

/* Returns the connection, or closes it and returns minus an errno. */
static int send_hello(int connection, const struct handshake *handshake, const struct ucred *broker)
{
    int error = call_within(connection, handshake->hello, handshake->passed,
                            handshake->is_ahead ? AHEAD_TIMEOUT : BROKER_TIMEOUT);
    if (!error || (error == ETIMEDOUT && handshake->is_ahead))
        return connection;
    descriptor_close(connection);
    /* We may trust a broker that does not trust us. It hangs up. */
    return error == EPIPE && broker->uid != geteuid() ? -EACCES : -error;
}

static bool is_refusal(int error)
{
    return error == EACCES || error == BROKER_OTHER_GROUP;
}

static bool worth_retrying(int error, uint64_t waited)
{
    if (is_refusal(error) || error == EPROTO)
        return waited < MAKE_WAY_TIME;
    return (error == ECONNREFUSED || error == EPIPE || error == EAGAIN) && waited < BROKER_TIMEOUT;
}

static int connect_with_hello(const struct handshake *handshake)
{
    uint64_t start = clock_now();
    struct ucred broker = {0};

    for (unsigned starts = 0;; wait_idly(RETRY_PAUSE)) {
        /*
         * Whoever gets the name starts the broker, and all wait in the listener's queue. The starter gets in there
         * first: if it were slow to come afterwards, the broker would have left for want of clients.
         */
        int listener = local_listen(settings()->port, BROKER_NAME);
        int connection = local_connect(settings()->port, BROKER_NAME, &broker);
        int refusal = errno, error = 0;
        if (listener >= 0 && connection >= 0) {
            error = handshake->start(listener, settings()->port, handshake->level);
            starts++;
        }
        descriptor_close(listener);
        if (error) {
            descriptor_close(connection);
            return error == EACCES ? -EPERM : -error;
        }
        int result = connection < 0 ? -refusal : send_hello(connection, handshake, &broker);
        if (result >= 0)
            return result;
        if (starts == MAX_STARTS || !worth_retrying(-result, clock_now() - start)) {
            explain(is_refusal(-result) && handshake->is_ahead ? LOG_ERROR : handshake->level, -result, &broker);
            return is_refusal(-result) ? -EACCES : result;
        }
    }
}

int broker_connect(struct broker_message *hello, int *passed, enum log_level level)
{
    if (!trust_problem())
        return connect_with_hello(&(struct handshake){hello, passed, broker_start, level, false});
    log_print(level, "%s", trust_problem());
    return -EINVAL;
}

int broker_connect_ahead(broker_starter *start)
{
    struct broker_message hello = {.request = BROKER_SYNC};
    return connect_with_hello(&(struct handshake){&hello, NULL, start, LOG_DEBUG, true});
}
