/* Reads datagrams, splits those that the kernel has merged, and checks each frame once. */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/udp.h>

#include "link/capture/recorder.h"
#include "link/counters.h"
#include "link/udp/nat.h"
#include "link/udp/udp.h"
#include "os/control.h"
#include "os/log.h"
#include "os/netdev.h"
#include "os/sys.h"

enum { BATCH = 4, DATAGRAM_SIZE = 1 << 16 };

/* A socket is read by polling threads for this long after its last use. Otherwise they make no system call. */
#define POLLED_TIME MILLISECONDS(20)

/* Sockets that have not been found empty for this long hold a backlog. */
#define BACKLOG_TIME MILLISECONDS(10)

static uint8_t own_slot;
static uint64_t unread_since; /* 0 if the last round left the sockets empty */
static link_receiver *receive;

/* What the last system call brought. It outlasts a call only while the receiver holds a packet back. */
static struct {
    const struct udp_socket *socket;
    unsigned count, next;
    uint32_t offset; /* of the next frame in datagram `next` */
    struct mmsghdr messages[BATCH];
    struct {
        struct sockaddr_in6 source;
        struct iovec bytes;
        _Alignas(struct cmsghdr) char control[3 * CMSG_SPACE(sizeof(int))];
    } envelopes[BATCH];
    _Alignas(64) uint8_t bytes[BATCH][DATAGRAM_SIZE];
} inbox;

void udp_start(uint8_t slot, link_receiver *receiver)
{
    own_slot = slot;
    receive = receiver;
    unread_since = inbox.count = inbox.next = inbox.offset = 0;
}

/* False if the receiver holds the frame back. `datagram->udp` is left with the frame's true IP ID. */
static bool take_frame(struct datagram *datagram, unsigned device, uint64_t now)
{
    struct arrival arrival;
    struct frame_layout layout;

    arrival.path = datagram->path;
    arrival.device = device;
    arrival.datagram = datagram;
    enum parse_result result = frame_parse(&arrival.packet, &layout, &arrival.path, datagram->frame, datagram->size);
    arrival.known_opcode = result == PARSE_OK;
    if (result != PARSE_OK && result != PARSE_UNKNOWN_OPCODE) {
        recorder_received(datagram);
        counter_add(device, COUNTER_DROPPED_PACKETS, 1);
        return true;
    }
    if (!icrc_check(&arrival.path, &datagram->udp, datagram->frame, &layout)) {
        recorder_received(datagram);
        counter_add(device, COUNTER_BAD_ICRC, 1);
        if (arrival.path.format == LINK_ROCE)
            nat_examine(datagram, &layout, arrival.packet.dest_qp);
        return true;
    }
    return receive(&arrival, now);
}

void link_receive_datagram(const struct datagram *datagram, uint64_t now)
{
    const struct udp_socket *socket = udp_find(&datagram->path.destination);
    struct datagram copy = *datagram;
    if (socket)
        take_frame(&copy, socket->device, now);
}

/* Fills in what the IP and UDP headers said, and returns the size of the datagram's frames. */
static uint32_t read_envelope(struct datagram *datagram, struct mmsghdr *message)
{
    uint32_t frame_size = message->msg_len;

    *datagram = (struct datagram){.path.destination = inbox.socket->address, .udp.destination_port = settings()->port};
    datagram->udp.source_port = gid_from_sockaddr(&datagram->path.source, message->msg_hdr.msg_name);
    for (struct cmsghdr *at = CMSG_FIRSTHDR(&message->msg_hdr); at; at = CMSG_NXTHDR(&message->msg_hdr, at)) {
        int value = *CMSG_DATA(at); /* IP_TOS alone comes as one byte */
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

/* The control lock comes before the right to receive, so we may not wait for it. The frame is lost then. */
static void pass_on(const struct datagram *datagram)
{
    if (!control_try_lock()) {
        counter_add(inbox.socket->device, COUNTER_DROPPED_PACKETS, 1);
        return;
    }
    fabric_pass_on(datagram);
    control_unlock();
}

/* An ACK that travels behind a reply was due before it, and programs count on that order of completions. */
static void take_trailing_ack(struct datagram ack, struct mmsghdr *message, uint32_t frame_size, uint64_t now)
{
    const uint8_t *first = inbox.bytes[inbox.next];
    struct path path = ack.path;
    struct packet reply, last;
    struct frame_layout layout;

    if (message->msg_len <= frame_size || message->msg_len - frame_size > MIN(frame_size, MAX_FRAME_HEAD))
        return;
    ack.frame = first + frame_size;
    ack.size = message->msg_len - frame_size;
    ack.udp.ip_id++;
    if (frame_parse(&last, &layout, &path, ack.frame, ack.size) != PARSE_OK ||
        opcode_table[last.opcode].operation != OPERATION_ACKNOWLEDGE || qpn_slot(last.dest_qp) != own_slot ||
        frame_parse(&reply, &layout, &path, first, frame_size) != PARSE_OK || opcode_has(reply.opcode, IS_RESPONSE))
        return;
    take_frame(&ack, inbox.socket->device, now);
    message->msg_len = frame_size;
}

/* Adds the frames taken to `*taken`. False if the receiver holds one back. */
static bool empty_inbox(unsigned *taken, uint64_t now)
{
    for (; inbox.next < inbox.count; inbox.next++, inbox.offset = 0) {
        struct mmsghdr *message = &inbox.messages[inbox.next];
        struct datagram datagram;
        uint32_t frame_size = read_envelope(&datagram, message);
        bool for_group = gid_is_multicast(&datagram.path.destination);

        take_trailing_ack(datagram, message, frame_size, now);
        for (; inbox.offset < message->msg_len; inbox.offset += frame_size, datagram.udp.ip_id++, ++*taken) {
            datagram.frame = inbox.bytes[inbox.next] + inbox.offset;
            datagram.size = MIN(frame_size, message->msg_len - inbox.offset);
            if (datagram.size > BTH_SIZE && datagram.frame[FRAME_SLOT_OFFSET] != own_slot && !for_group)
                pass_on(&datagram);
            else if (!take_frame(&datagram, inbox.socket->device, now))
                return false;
        }
    }
    return true;
}

/* As recvmmsg, which a sandbox may refuse. */
static long receive_some(int fd, struct mmsghdr *messages, unsigned wanted)
{
    long count = syscall(SYS_recvmmsg, fd, messages, wanted, MSG_DONTWAIT, NULL);
    if (count >= 0 || (errno != ENOSYS && errno != EPERM))
        return count;
    for (count = 0; count < wanted; count++) {
        ssize_t size = sys_recvmsg(fd, &messages[count].msg_hdr, MSG_DONTWAIT);
        if (size < 0)
            break;
        messages[count].msg_len = (unsigned)size;
    }
    return count;
}

static bool fill_inbox(const struct udp_socket *socket)
{
    /* After a silence one datagram is likely, and looking for a second would only delay it. */
    unsigned wanted = inbox.count ? BATCH : 1;

    for (unsigned i = 0; i < wanted; i++) {
        inbox.envelopes[i].bytes = (struct iovec){inbox.bytes[i], DATAGRAM_SIZE};
        inbox.messages[i].msg_hdr = (struct msghdr){.msg_name = &inbox.envelopes[i].source,
                                                    .msg_namelen = sizeof inbox.envelopes[i].source,
                                                    .msg_iov = &inbox.envelopes[i].bytes,
                                                    .msg_iovlen = 1,
                                                    .msg_control = inbox.envelopes[i].control,
                                                    .msg_controllen = sizeof inbox.envelopes[i].control};
    }
    int saved_errno = errno;
    long count = receive_some(socket->fd, inbox.messages, wanted);
    errno = saved_errno;
    inbox.socket = socket;
    inbox.count = count > 0 ? (unsigned)count : 0;
    inbox.next = 0;
    return count > 0;
}

unsigned udp_receive(uint64_t now)
{
    unsigned count, taken = 0;
    struct udp_socket *sockets = udp_sockets(&count);
    bool more = false;

    for (struct udp_socket *socket = sockets; empty_inbox(&taken, now) && socket < sockets + count; socket++) {
        bool has_sent = atomic_load_explicit(&socket->has_sent, memory_order_relaxed);
        if (has_sent)
            atomic_store_explicit(&socket->has_sent, false, memory_order_relaxed);
        if (socket->fd < 0 || !socket->receives || !(has_sent || now < socket->polled_until))
            continue;
        if (fill_inbox(socket) || has_sent)
            socket->polled_until = now + POLLED_TIME;
        more |= inbox.count == BATCH;
    }
    if (!more)
        unread_since = 0;
    else if (!unread_since)
        unread_since = now;
    return taken;
}

bool udp_has_backlog(uint64_t now)
{
    return unread_since && now >= unread_since + BACKLOG_TIME;
}

int udp_list_descriptors(struct pollfd *fds, uint64_t until)
{
    unsigned count;
    const struct udp_socket *sockets = udp_sockets(&count);
    bool holding = inbox.next < inbox.count;

    /* Entries keep their places, and poll skips those that are negative. */
    for (unsigned i = 0; i < count; i++) {
        bool is_watched = sockets[i].receives && !holding && sockets[i].polled_until <= until;
        fds[i] = (struct pollfd){.fd = is_watched ? sockets[i].fd : -1, .events = POLLIN};
    }
    return (int)count;
}

void udp_wake(const struct pollfd *fds, int count, uint64_t now)
{
    unsigned all;
    struct udp_socket *sockets = udp_sockets(&all);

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
