/*
 * rpc verbs|tcp block|epoll CONNECTIONS SECONDS [apart]
 *
 * A client and a server of one thread each, which both sleep when they have nothing to do. The client keeps one
 * request of 64 bytes under way on each connection, and both check every byte. Prints the mean and the 99th percentile
 * of the round trip in microseconds, and millions of requests a second.
 *
 * Left alone, the scheduler may put both on one core, where no core has to wake up. `apart` gives each process, with
 * all its threads, a core of its own.
 */
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>

#include "transport.h"

enum { MAX_SAMPLES = 1 << 26 };
enum kind { REQUEST, REPLY, GOODBYE, KINDS };
static const double WARM_UP_SECONDS = 0.05;

static const struct transport *transport;
static unsigned open_connections;
static struct {
    uint64_t exchanges;
    double sent_at;
} connections[MAX_CONNECTIONS];

/* The client times the requests that end between `start` and `end`. */
static double start, end;
static float *round_trips;
static size_t samples;

static uint64_t seed(unsigned connection, enum kind kind)
{
    return (connections[connection].exchanges * MAX_CONNECTIONS + connection) * KINDS + kind;
}

static void send_message(unsigned connection, enum kind kind)
{
    uint8_t message[MESSAGE_BYTES];

    pattern_fill(message, sizeof message, seed(connection, kind));
    transport->send(connection, message);
}

static void handle_request(unsigned connection, const void *message)
{
    if (pattern_match(message, MESSAGE_BYTES, seed(connection, REQUEST)) == MESSAGE_BYTES) {
        send_message(connection, REPLY);
        connections[connection].exchanges++;
        return;
    }
    CHECK_PATTERN(message, MESSAGE_BYTES, seed(connection, GOODBYE));
    open_connections--;
}

static void handle_reply(unsigned connection, const void *message)
{
    double time = now();

    CHECK_PATTERN(message, MESSAGE_BYTES, seed(connection, REPLY));
    connections[connection].exchanges++;
    if (time >= end) {
        send_message(connection, GOODBYE);
        open_connections--;
        return;
    }
    if (time >= start) {
        CHECK(samples < MAX_SAMPLES);
        round_trips[samples++] = (float)(time - connections[connection].sent_at);
    }
    connections[connection].sent_at = time;
    send_message(connection, REQUEST);
}

static int compare_floats(const void *a, const void *b)
{
    float difference = *(const float *)a - *(const float *)b;
    return difference < 0 ? -1 : difference > 0;
}

static void run_client(double seconds)
{
    double sum = 0;

    round_trips = map_memory(MAX_SAMPLES * sizeof *round_trips);
    start = now() + WARM_UP_SECONDS;
    end = start + seconds;
    for (unsigned i = 0; i < open_connections; i++) {
        connections[i].sent_at = now();
        send_message(i, REQUEST);
    }
    while (open_connections)
        transport->receive(handle_reply);

    CHECK(samples);
    qsort(round_trips, samples, sizeof *round_trips, compare_floats);
    for (size_t i = 0; i < samples; i++)
        sum += round_trips[i];
    printf("mean %.3f\np99 %.3f\nrate %.4f\n", sum / (double)samples * 1e6, round_trips[samples * 99 / 100] * 1e6,
           (double)samples / seconds / 1e6);
}

/* `index` counts only the cores that this process may use. */
static void keep_to_core(int index)
{
    cpu_set_t cores;

    CHECK_OK(sched_getaffinity(0, sizeof cores, &cores));
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &cores) && index--)
            CPU_CLR(core, &cores);
    CHECK_OK(sched_setaffinity(0, sizeof cores, &cores));
}

int main(int argc, char **argv)
{
    pid_t server;

    bool apart = argc == 6 && !strcmp(argv[5], "apart");
    if (argc != 5 && !apart)
        FAIL("usage: rpc verbs|tcp block|epoll CONNECTIONS SECONDS [apart]");
    bool uses_verbs = !strcmp(argv[1], "verbs"), uses_epoll = !strcmp(argv[2], "epoll");
    CHECK(uses_verbs || !strcmp(argv[1], "tcp"));
    CHECK(uses_epoll || !strcmp(argv[2], "block"));
    transport = uses_verbs ? &verbs_transport : &tcp_transport;
    open_connections = strtoul(argv[3], NULL, 10);
    CHECK(open_connections && open_connections <= (uses_epoll ? MAX_CONNECTIONS : 1));

    int peer = peer_fork(&server);
    if (!server)
        CHECK_OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
    if (apart)
        keep_to_core(!server);
    int epoll = uses_epoll ? epoll_create1(0) : -1;
    CHECK(epoll >= 0 || !uses_epoll);
    transport->connect(peer, !server, open_connections, epoll);
    peer_barrier(peer);
    if (server)
        run_client(strtod(argv[4], NULL));
    while (open_connections)
        transport->receive(handle_request);
    peer_barrier(peer);
    if (server)
        peer_join(server);
    return 0;
}
