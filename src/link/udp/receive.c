/* Reads datagrams, splits those that the kernel has merged, and checks each frame once. */
#include <errno.h>
#include <linux/sock_diag.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/udp.h>

#include "link/frame.h"
#include "link/udp/udp.h"
#include "os/control.h"
#include "os/log.h"
#include "os/netdev.h"
#include "os/sys.h"
#include "wire/run.h"

/* A socket is read by polling threads for this long after its last use. Otherwise they make no system call. */
#define POLLED_TIME MILLISECONDS(20)

/* Sockets that have not been found empty for this long hold a backlog. */
#define BACKLOG_TIME MILLISECONDS(10)

/* A drop counts for as long as all of a QP's retries may take. The kernel is not asked again for each QP. */
#define OVERFLOW_TIME MILLISECONDS(500)
#define DROPS_INTERVAL MILLISECONDS(10)

enum { LOOPBACK_INTERFACE = 1 };

/*
 * Fills in what the IP and UDP headers said, and returns the size of the datagram's frames. `interface` is set only if
 * the socket asks for it.
 */
static uint32_t read_headers(const struct rx_batch *rx, struct datagram *datagram, struct mmsghdr *message,
                             unsigned *interface)
{
    uint32_t frame_size = message->msg_len;

    *datagram = (struct datagram){.path.destination = rx->socket->address, .udp.destination_port = settings()->port};
    datagram->udp.source_port = gid_from_sockaddr(&datagram->path.source, message->msg_hdr.msg_name);
    for (struct cmsghdr *at = CMSG_FIRSTHDR(&message->msg_hdr); at; at = CMSG_NXTHDR(&message->msg_hdr, at)) {
        int value = *CMSG_DATA(at); /* IP_TOS alone comes as one byte */
        if (at->cmsg_len > CMSG_LEN(sizeof value)) {
            *interface = datagram_arrival_interface(at);
            continue;
        }
        if (at->cmsg_len == CMSG_LEN(sizeof value))
            memcpy(&value, CMSG_DATA(at), sizeof value);
        if (at->cmsg_level == SOL_UDP && value > 0)
            frame_size = (uint32_t)value;
        else if (at->cmsg_type == (at->cmsg_level == IPPROTO_IP ? IP_TOS : IPV6_TCLASS))
            datagram->path.traffic_class = (uint8_t)value;
        else
            datagram->path.hop_limit = (uint8_t)value;
    }
    return frame_size;
}

/* The control lock comes before the worker's lock, so we may not wait for it. The frame is lost then. */
static void pass_on(struct port *port, const struct datagram *datagram)
{
    if (!control_try_lock()) {
        port_count(port, COUNTER_DROPPED_PACKETS, 1);
        return;
    }
    fabric_pass_on(datagram);
    control_unlock();
}

/* An ACK that travels behind a reply was due before it, and programs count on that order of completions. */
static void take_trailing_ack(struct udp_link *udp, struct datagram ack, struct mmsghdr *message, uint32_t frame_size,
                              uint64_t now)
{
    const struct rx_batch *rx = &udp->rx;
    const uint8_t *first = ack.frame;
    struct path path = ack.path;
    struct packet reply, last;
    struct frame_layout layout;

    if (message->msg_len <= frame_size || message->msg_len - frame_size > MIN(frame_size, MAX_FRAME_HEAD))
        return;
    ack.frame = first + frame_size;
    ack.size = message->msg_len - frame_size;
    ack.udp.ip_id++;
    if (frame_parse(&last, &layout, &path, ack.frame, ack.size) != PARSE_OK ||
        opcode_table[last.opcode].operation != OPERATION_ACKNOWLEDGE || qpn_slot(last.dest_qp) != udp->slot)
        return;
    if (frame_parse(&reply, &layout, &path, first, frame_size) != PARSE_OK || opcode_has(reply.opcode, IS_RESPONSE))
        return;
    link_receive_frame(udp->link.links, rx->socket->port, &ack, now);
    message->msg_len = frame_size;
}

__attribute__((cold)) static void drop_stray(struct udp_link *udp, const struct path *path, unsigned interface,
                                             uint32_t frames)
{
    char name[IF_NAMESIZE];

    port_count(udp->rx.socket->port, COUNTER_DROPPED_PACKETS, frames);
    known_cause_report(udp->link.links, &path->source,
                       "packets from %s to %s are dropped because they come in by %s, and an adapter hears only its "
                       "own interface: check the sender's route and, if two interfaces share a network, arp_ignore",
                       gid_text(&path->source).text, gid_text(&path->destination).text,
                       if_indextoname(interface, name) ?: "another interface");
}

static void take_frame(struct udp_link *udp, struct datagram *datagram, uint64_t now)
{
    struct links *links = udp->link.links;
    struct arrival arrival;

    if (!link_check_frame(links, udp->rx.socket->port, datagram, &arrival))
        return;
    if (opcode_is_credit(arrival.packet.opcode))
        udp_receive_credit(udp->rx.socket, &arrival, now);
    else
        links->receiver(links, &arrival, now);
}

/* Takes a frame, and perhaps more of the `size` bytes that start with it. Returns how many frames. */
static uint32_t take_frames(struct udp_link *udp, struct datagram *datagram, uint32_t size, uint64_t now)
{
    if (datagram->size > BTH_SIZE && datagram->frame[FRAME_SLOT_OFFSET] != udp->slot &&
        !gid_is_multicast(&datagram->path.destination)) {
        pass_on(udp->rx.socket->port, datagram);
        return 1;
    }
    uint32_t count = size > datagram->size && datagram->size > MIN_MTU ? udp_receive_run(udp, datagram, size, now) : 0;
    if (count)
        return count;
    take_frame(udp, datagram, now);
    return 1;
}

/* Returns how many frames there were. */
static unsigned deliver_batch(struct udp_link *udp, uint64_t now)
{
    struct rx_batch *rx = &udp->rx;
    unsigned taken = 0;

    for (unsigned i = 0; i < rx->count; i++) {
        struct mmsghdr *message = &rx->messages[i];
        struct datagram datagram;
        unsigned interface = 0;
        uint32_t frame_size = read_headers(rx, &datagram, message, &interface);

        if (interface > LOOPBACK_INTERFACE && interface != rx->socket->scope && frame_size) {
            drop_stray(udp, &datagram.path, interface, DIV_ROUND_UP(message->msg_len, frame_size));
            continue;
        }
        datagram.frame = rx->bytes[i];
        take_trailing_ack(udp, datagram, message, frame_size, now);
        for (uint32_t offset = 0, count; offset < message->msg_len; offset += count * frame_size) {
            datagram.frame = rx->bytes[i] + offset;
            datagram.size = MIN(frame_size, message->msg_len - offset);
            count = take_frames(udp, &datagram, message->msg_len - offset, now);
            datagram.udp.ip_id += count;
            taken += count;
        }
    }
    return taken;
}

/* As recvmmsg, which a sandbox may refuse, and which costs more than recvmsg for one. */
static long receive_some(int fd, struct mmsghdr *messages, unsigned wanted)
{
    long count;

    if (wanted > 1) {
        count = syscall(SYS_recvmmsg, fd, messages, wanted, MSG_DONTWAIT, NULL);
        if (count >= 0 || (errno != ENOSYS && errno != EPERM))
            return count;
    }
    for (count = 0; count < wanted; count++) {
        ssize_t size = sys_recvmsg(fd, &messages[count].msg_hdr, MSG_DONTWAIT);
        if (size < 0)
            break;
        messages[count].msg_len = (unsigned)size;
    }
    return count;
}

static bool read_batch(struct rx_batch *rx, struct udp_socket *socket)
{
    /* After a silence one datagram is likely, and looking for a second would only delay it. */
    unsigned wanted = rx->count ? RX_DATAGRAMS : 1;

    for (unsigned i = 0; i < wanted; i++) {
        rx->storage[i].bytes = (struct iovec){rx->bytes[i], RX_DATAGRAM_SIZE};
        rx->messages[i].msg_hdr = (struct msghdr){.msg_name = &rx->storage[i].source,
                                                  .msg_namelen = sizeof rx->storage[i].source,
                                                  .msg_iov = &rx->storage[i].bytes,
                                                  .msg_iovlen = 1,
                                                  .msg_control = rx->storage[i].control,
                                                  .msg_controllen = sizeof rx->storage[i].control};
    }
    int saved_errno = errno;
    long count = receive_some(socket->fd, rx->messages, wanted);
    errno = saved_errno;
    rx->socket = socket;
    rx->count = count > 0 ? (unsigned)count : 0;
    return count > 0;
}

unsigned udp_receive(struct link *link, uint64_t now)
{
    struct udp_link *udp = udp_of(link);
    struct udp_socket *sockets = udp->sockets;
    struct rx_batch *rx = &udp->rx;
    unsigned count = udp_socket_count(udp), taken = 0;
    bool more = false;

    for (struct udp_socket *socket = sockets; socket < sockets + count; socket++) {
        bool has_sent = atomic_load_explicit(&socket->has_sent, memory_order_relaxed);
        if (has_sent)
            atomic_store_explicit(&socket->has_sent, false, memory_order_relaxed);
        if (socket->fd < 0 || !socket->receives || !(has_sent || now < socket->polled_until))
            continue;
        if (read_batch(rx, socket) || has_sent)
            socket->polled_until = now + POLLED_TIME;
        more |= rx->count == RX_DATAGRAMS;
        taken += deliver_batch(udp, now);
    }
    if (!more) {
        udp->unread_since = 0;
        liveness_answer_deferred(udp, now);
    } else if (!udp->unread_since) {
        udp->unread_since = now;
    }
    return taken;
}

/* Linux charges each datagram its length and more than this, and lets one datagram overfill the buffer. */
enum { LEAST_DATAGRAM_OVERHEAD = 256 };

static unsigned drain_socket(struct udp_link *udp, struct udp_socket *socket, uint64_t now)
{
    struct rx_batch *rx = &udp->rx;
    unsigned taken = 0;

    for (uint64_t charged = 0; charged <= socket->buffer_size && read_batch(rx, socket);) {
        for (unsigned i = 0; i < rx->count; i++)
            charged += rx->messages[i].msg_len + LEAST_DATAGRAM_OVERHEAD;
        socket->polled_until = now + POLLED_TIME;
        taken += deliver_batch(udp, now);
    }
    return taken;
}

unsigned udp_drain(struct link *link, uint64_t now)
{
    struct udp_link *udp = udp_of(link);
    unsigned count = udp_socket_count(udp), taken = 0;

    for (struct udp_socket *socket = udp->sockets; socket < udp->sockets + count; socket++)
        if (socket->fd >= 0 && socket->receives)
            taken += drain_socket(udp, socket, now);
    return taken;
}

bool udp_is_polled(struct link *link, uint64_t now)
{
    const struct udp_link *udp = udp_of(link);

    for (const struct udp_socket *socket = udp->sockets; socket < udp->sockets + udp_socket_count(udp); socket++)
        if (now < socket->polled_until || atomic_load_explicit(&socket->has_sent, memory_order_relaxed))
            return true;
    return udp->liveness.deferred_count;
}

bool udp_has_backlog(const struct udp_link *udp, uint64_t now)
{
    return udp->unread_since && now >= udp->unread_since + BACKLOG_TIME;
}

static uint32_t count_drops(const struct udp_link *udp)
{
    uint32_t drops = 0;

    for (unsigned i = 0; i < udp->socket_count; i++) {
        uint32_t info[SK_MEMINFO_VARS] = {0};
        syscall(SYS_getsockopt, (int)udp->sockets[i].fd, SOL_SOCKET, SO_MEMINFO, info, &(socklen_t){sizeof info});
        drops += info[SK_MEMINFO_DROPS];
    }
    return drops;
}

bool udp_has_overflowed(struct udp_link *udp, uint64_t now)
{
    if (now >= udp->drops.read_at + DROPS_INTERVAL) {
        uint32_t count = count_drops(udp);
        if (count != udp->drops.count)
            udp->drops.rose_at = now;
        udp->drops.count = count;
        udp->drops.read_at = now;
    }
    return udp->drops.rose_at && now < udp->drops.rose_at + OVERFLOW_TIME;
}

/* Without `listening`, it lists only the sockets that udp_receive will have stopped reading by `until`. */
int udp_prepare_sleep(struct link *link, struct pollfd *fds, bool listening, uint64_t until)
{
    const struct udp_link *udp = udp_of(link);
    const struct udp_socket *sockets = udp->sockets;
    unsigned count = udp_socket_count(udp);

    /* A probe waits for the next round, which nothing else may bring about. */
    if (listening && udp->liveness.deferred_count)
        return -1;
    /* Entries keep their places, and poll skips those that are negative. */
    for (unsigned i = 0; i < count; i++) {
        bool is_watched = sockets[i].receives && (listening || sockets[i].polled_until <= until);
        fds[i] = (struct pollfd){.fd = is_watched ? sockets[i].fd : -1, .events = POLLIN};
    }
    return (int)count;
}

void udp_wake(struct link *link, const struct pollfd *fds, int count, uint64_t now)
{
    struct udp_socket *sockets = udp_of(link)->sockets;

    for (int i = 0; i < count; i++) {
        if (!fds[i].revents || fds[i].fd != sockets[i].fd)
            continue;
        sockets[i].polled_until = now + POLLED_TIME;
        if (fds[i].revents & POLLNVAL && !gid_is_multicast(&sockets[i].address)) {
            log_print(LOG_ERROR, "the program closed the device's socket for %s", gid_text(&sockets[i].address).text);
            sockets[i].fd = -1;
        }
    }
}
