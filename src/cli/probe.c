#include "cli/probe.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/bytes.h"
#include "base/util.h"
#include "cli/command.h"
#include "cli/finding.h"
#include "os/clock.h"
#include "os/log.h"
#include "os/netdev.h"
#include "os/sys.h"
#include "wire/frame.h"

enum { MAX_PACKET = 2 * MAX_MTU };
enum { FIRST_TRIES = 8, FIRST_WAIT_MS = 250, SIZE_TRIES = 4, SIZE_WAIT_MS = 50, SMALL_PACKET = 100, MAX_SOCKETS = 256 };

/* An answer is the question with a few bytes changed, so it is never larger and is never answered itself. */
#define QUESTION "uroce doctor?"
#define ANSWER "uroce doctor!"

struct endpoint {
    struct gid address;
    uint8_t port[2];
};

/* Older probers send zeros after the text, and older listeners echo whatever is there. */
enum viewpoint { VIEW_NONE, VIEW_OF_PROBER, VIEW_OF_LISTENER };

/* How a probe starts. The two ends of a path through NAT see different endpoints. */
struct probe_head {
    char text[sizeof QUESTION];
    uint8_t viewpoint;
    struct endpoint prober, listener;
};

_Static_assert(sizeof(struct probe_head) <= SMALL_PACKET - GRH_SIZE - UDP_HEADER_SIZE, "every probe has a whole head");

struct prober {
    int fd;
    unsigned header_size; /* IP and UDP */
    int wait_ms;
    struct probe_head question, answer;
};

static struct endpoint endpoint_of(const struct sockaddr_storage *address)
{
    struct endpoint endpoint;
    put_be16(endpoint.port, gid_from_sockaddr(&endpoint.address, (const struct sockaddr *)address));
    return endpoint;
}

static struct endpoint local_endpoint(int fd)
{
    struct sockaddr_storage address = {0};
    getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    return endpoint_of(&address);
}

static struct endpoint remote_endpoint(int fd)
{
    struct sockaddr_storage address = {0};
    getpeername(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    return endpoint_of(&address);
}

static bool same_endpoints(const struct probe_head *a, const struct probe_head *b)
{
    return memcmp(&a->prober, &b->prober, sizeof a->prober) == 0 &&
           memcmp(&a->listener, &b->listener, sizeof a->listener) == 0;
}

static bool report_nat(const struct probe_head *sent, const struct probe_head *arrived)
{
    return finding(VERDICT_FAIL, "endpoints",
                   "a packet from %s port %u to %s port %u arrives from %s port %u to %s port %u; RoCE cannot cross "
                   "NAT, because its ICRC covers addresses and ports: route or bridge between the hosts without it",
                   gid_text(&sent->prober.address).text, get_be16(sent->prober.port),
                   gid_text(&sent->listener.address).text, get_be16(sent->listener.port),
                   gid_text(&arrived->prober.address).text, get_be16(arrived->prober.port),
                   gid_text(&arrived->listener.address).text, get_be16(arrived->listener.port));
}

/* The size of IP packet that the path must carry for this RDMA MTU. */
static unsigned packet_size_for(unsigned rdma_mtu)
{
    unsigned size = rdma_mtu;
    while (frame_largest_mtu(settings()->link, size) < rdma_mtu)
        size++;
    return size;
}

/* RoCE packets are never fragmented. PROBE also ignores what the kernel remembers of the path. */
static int open_socket(const struct gid *gid)
{
    bool ipv4 = gid_is_ipv4(gid);
    int fd = socket(ipv4 ? AF_INET : AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    setsockopt(fd, ipv4 ? IPPROTO_IP : IPPROTO_IPV6, ipv4 ? IP_MTU_DISCOVER : IPV6_MTU_DISCOVER,
               &(int){ipv4 ? IP_PMTUDISC_PROBE : IPV6_PMTUDISC_PROBE}, sizeof(int));
    return fd;
}

static int bind_to_port(int fd, const struct gid *gid, unsigned scope)
{
    struct sockaddr_storage address;
    socklen_t size = gid_to_sockaddr(&address, gid, settings()->port, scope);
    return bind(fd, (struct sockaddr *)&address, size);
}

/* Returns 0 once an IP packet of this size has gone there and back, or else an errno. */
static int echo(struct prober *prober, unsigned packet_size, int tries)
{
    char question[MAX_PACKET] = {0};
    ssize_t size = packet_size - prober->header_size;

    memcpy(question, &prober->question, sizeof prober->question);
    for (int try = 0; try < tries; try++) {
        /* EMSGSIZE may be a router's late word about an earlier, larger probe. */
        if (send(prober->fd, question, (size_t)size, 0) < 0 && errno != EMSGSIZE)
            return errno;
        uint64_t deadline = clock_now() + MILLISECONDS(prober->wait_ms);
        while (clock_now() < deadline && poll(&(struct pollfd){prober->fd, POLLIN, 0}, 1, prober->wait_ms) > 0) {
            struct probe_head answer;
            ssize_t received = recv(prober->fd, &answer, sizeof answer, MSG_TRUNC);
            if (received == size && memcmp(answer.text, ANSWER, sizeof ANSWER) == 0) {
                prober->answer = answer;
                return 0;
            }
            if (received < 0 && errno != EMSGSIZE && errno != EAGAIN)
                return errno;
        }
    }
    return ETIMEDOUT;
}

static bool check_port(struct prober *prober, const char *host)
{
    unsigned port = settings()->port;
    prober->wait_ms = FIRST_WAIT_MS;
    int error = echo(prober, SMALL_PACKET, FIRST_TRIES);
    if (error == ETIMEDOUT)
        return finding(VERDICT_FAIL, "port",
                       "no answer from %s: UDP port %u is blocked, if 'uroce doctor --listen' runs there; "
                       "open it in the firewalls, in both directions",
                       host, port);
    if (error == ECONNREFUSED)
        return finding(VERDICT_FAIL, "port",
                       "%s refuses UDP port %u; start 'uroce doctor --listen' there, "
                       "or if it runs, a firewall has blocked the port: open it",
                       host, port);
    if (error)
        return finding(VERDICT_FAIL, "port", "%s: %s; check that it is up, and that UDP port %u is not blocked", host,
                       strerror(error), port);

    uint64_t start = clock_now();
    echo(prober, SMALL_PACKET + 1, FIRST_TRIES);
    double round_trip_ms = (double)(clock_now() - start) / 1e6;
    prober->wait_ms = SIZE_WAIT_MS + (int)(2 * round_trip_ms);
    return finding(VERDICT_OK, "port", "%s answers on UDP port %u in %.2f ms", host, port, round_trip_ms);
}

/* Needs an answer. */
static bool check_nat(const struct prober *prober)
{
    if (prober->answer.viewpoint != VIEW_OF_LISTENER)
        return finding(VERDICT_NOTE, "endpoints",
                       "the listener is an older uroce, which cannot tell whether the path has NAT");
    if (!same_endpoints(&prober->question, &prober->answer))
        return report_nat(&prober->question, &prober->answer);
    return finding(VERDICT_OK, "endpoints", "addresses and ports arrive as they were sent");
}

static bool check_mtu(struct prober *prober, const struct netdev *netdev)
{
    unsigned rdma_mtu = frame_largest_mtu(settings()->link, netdev->mtu), passes = SMALL_PACKET,
             fails = packet_size_for(rdma_mtu);
    if (!rdma_mtu)
        return finding(VERDICT_FAIL, "MTU", "the MTU of %s is too small for any RDMA packet; raise it to 1500",
                       netdev->name);
    if (echo(prober, fails, FIRST_TRIES) == 0)
        return finding(VERDICT_OK, "MTU", "%u-byte packets pass both ways, enough for an RDMA MTU of %u", fails,
                       rdma_mtu);

    while (fails - passes > 1) {
        unsigned middle = (passes + fails) / 2;
        *(echo(prober, middle, SIZE_TRIES) == 0 ? &passes : &fails) = middle;
    }
    return finding(VERDICT_FAIL, "MTU",
                   "the path's MTU is too small: it carries %u bytes, but %s has MTU %u; "
                   "raise it along the path, or run 'ip link set %s mtu %u'",
                   passes, netdev->name, netdev->mtu, netdev->name, passes);
}

static bool check_path(struct prober *prober, const char *host, const struct netdev *netdev)
{
    prober->question =
        (struct probe_head){QUESTION, VIEW_OF_PROBER, local_endpoint(prober->fd), remote_endpoint(prober->fd)};
    if (!check_port(prober, host))
        return false;
    bool is_direct = check_nat(prober);
    return check_mtu(prober, netdev) && is_direct;
}

static bool resolve(const char *host, struct gid *gid, unsigned *scope)
{
    struct addrinfo *found;
    int error = getaddrinfo(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_DGRAM}, &found);
    if (error)
        return finding(VERDICT_FAIL, "route", "cannot resolve '%s': %s; give an IP address", host, gai_strerror(error));
    /* GID 0 is IPv4, so that is what programs will use. */
    const struct addrinfo *chosen = found;
    for (const struct addrinfo *other = found; other && chosen->ai_family != AF_INET; other = other->ai_next)
        if (other->ai_family == AF_INET)
            chosen = other;
    gid_from_sockaddr(gid, chosen->ai_addr);
    *scope = chosen->ai_family == AF_INET6 ? ((struct sockaddr_in6 *)(void *)chosen->ai_addr)->sin6_scope_id : 0;
    freeaddrinfo(found);
    return true;
}

bool probe_peer(const char *host)
{
    struct gid peer;
    unsigned scope = 0;
    if (!resolve(host, &peer, &scope))
        return false;
    struct route route;
    struct netdev netdev;
    char name[IF_NAMESIZE] = "";
    int error = netdev_route(&peer, scope, &route) ?: netdev_query(if_indextoname(route.index, name) ?: "", &netdev);
    if (error)
        return finding(VERDICT_FAIL, "route", "no route to %s: %s; check 'ip route'", host, strerror(error));
    finding(VERDICT_OK, "route", "to %s from %s; run programs with --netdev %s", gid_text(&peer).text,
            gid_text(&route.source).text, name);

    struct prober prober = {.fd = open_socket(&peer),
                            .header_size = UDP_HEADER_SIZE + (gid_is_ipv4(&peer) ? IPV4_HEADER_SIZE : GRH_SIZE)};
    /* Real answers come to the fabric's port too. If that is taken, another will do. */
    if (!route.local)
        (void)bind_to_port(prober.fd, &route.source, route.index);
    struct sockaddr_storage address;
    socklen_t size = gid_to_sockaddr(&address, &peer, settings()->port, route.index);
    bool passed = connect(prober.fd, (struct sockaddr *)&address, size) == 0
                      ? check_path(&prober, host, &netdev)
                      : finding(VERDICT_FAIL, "route", "cannot send to %s: %m", host);
    close(prober.fd);
    return passed;
}

struct listener {
    struct pollfd sockets[MAX_SOCKETS];
    nfds_t count;
    struct probe_head last_translated; /* as it was sent */
    struct log_limit limit;
};

static bool listen_on(struct listener *listener, const char *name)
{
    struct netdev netdev;
    int error = netdev_query(name, &netdev);
    if (error)
        return complain("cannot use interface '%s': %s; 'ip link' lists them", name, strerror(error));
    for (unsigned i = 0; i < netdev.gid_count && listener->count < MAX_SOCKETS; i++) {
        struct gid_text address = gid_text(&netdev.gids[i]);
        int fd = open_socket(&netdev.gids[i]);
        if (fd < 0 || bind_to_port(fd, &netdev.gids[i], netdev.index) < 0)
            return complain("cannot listen on UDP port %u of %s: %m; stop the programs that use it, or choose "
                            "another with --port or --netdev",
                            settings()->port, address.text);
        listener->sockets[listener->count++] = (struct pollfd){fd, POLLIN, 0};
        printf("%-15s %s\n", name, address.text);
    }
    return true;
}

static bool listen_everywhere(struct listener *listener)
{
    bool listening = true;
    if (setting_is_given("UROCE_NETDEV")) {
        for (unsigned i = 0; listening && i < settings()->netdev_count; i++)
            listening = listen_on(listener, settings()->netdevs[i]);
        return listening;
    }
    struct if_nameindex *all = if_nameindex();
    if (!all)
        return complain("cannot list the interfaces: %m");
    for (struct if_nameindex *one = all; listening && one->if_name; one++)
        listening = listen_on(listener, one->if_name);
    if_freenameindex(all);
    return listening;
}

/* Replaces the prober's view of the endpoints with ours. */
static void compare_endpoints(struct listener *listener, char *probe, struct endpoint sender, struct endpoint own)
{
    struct probe_head sent, arrived = {QUESTION, VIEW_OF_LISTENER, sender, own};

    memcpy(&sent, probe, sizeof sent);
    if (sent.viewpoint != VIEW_OF_PROBER)
        return;
    memcpy(probe, &arrived, sizeof arrived);
    if (same_endpoints(&sent, &arrived) || same_endpoints(&sent, &listener->last_translated) ||
        !log_limit_allows(&listener->limit))
        return;
    listener->last_translated = sent;
    report_nat(&sent, &arrived);
}

static void answer(struct listener *listener, int fd)
{
    char probe[MAX_PACKET];
    struct sockaddr_storage sender;
    socklen_t sender_size = sizeof sender;
    ssize_t size = recvfrom(fd, probe, sizeof probe, 0, (struct sockaddr *)&sender, &sender_size);
    if (size < (ssize_t)sizeof QUESTION || memcmp(probe, QUESTION, sizeof QUESTION) != 0)
        return;
    if (size >= (ssize_t)sizeof(struct probe_head))
        compare_endpoints(listener, probe, endpoint_of(&sender), local_endpoint(fd));
    memcpy(probe, ANSWER, sizeof ANSWER);
    sendto(fd, probe, (size_t)size, 0, (struct sockaddr *)&sender, sender_size);
}

void probe_listen(void)
{
    struct listener listener = {0};
    if (!listen_everywhere(&listener))
        return;
    if (!listener.count) {
        complain("there is no address to listen on; bring an interface up and give it one");
        return;
    }
    printf("Listening on UDP port %u. Run 'uroce doctor ADDRESS' on the other host; Ctrl-C ends this.\n",
           settings()->port);
    fflush(stdout);
    while (poll(listener.sockets, listener.count, -1) >= 0 || errno == EINTR)
        for (nfds_t i = 0; i < listener.count; i++)
            if (listener.sockets[i].revents)
                answer(&listener, listener.sockets[i].fd);
    complain("cannot wait for probes: %m");
}
