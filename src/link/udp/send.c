/* Builds frames into batches: each datagram of a batch is a row of equal frames that the kernel segments. */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/udp.h>

#include "base/bytes.h"
#include "link/counters.h"
#include "link/known_cause.h"
#include "link/udp/udp.h"
#include "os/clock.h"
#include "os/datagram.h"
#include "os/lock.h"
#include "os/log.h"
#include "os/netdev.h"
#include "os/sys.h"
#include "wire/crc32.h"

enum {
    MAX_DATAGRAM = 65507,
    MAX_SEGMENTS = 64,
    MAX_DATAGRAMS = 16,
    /* A batch goes out as soon as it is worth a system call, so that the receiver works in parallel. */
    FLUSH_BYTES = 32 << 10,
    /* Lanes take the send buffer in parts, so that they seldom touch its counts. */
    SEND_BUFFER_PARTS = 16,
};

/* Nothing acknowledges UC and UD, so they send a socket buffer no faster than a receiver's usual pause. */
#define UNRELIABLE_BUFFER_TIME MILLISECONDS(16)

struct row {
    struct path path;
    uint32_t start, size, frame_size;
    uint8_t frames, slot;
    bool closed;
};

struct lane {
    _Alignas(64) struct lock lock;
    struct udp_socket *socket;
    int fd;                     /* of the socket's two */
    _Atomic unsigned row_count; /* written under the lock; read without it to skip an empty lane */
    uint32_t used;
    uint32_t reserved, spent; /* of the socket's send buffer, until the rows are sent */
    struct row rows[MAX_DATAGRAMS];
    uint8_t bytes[FLUSH_BYTES + MAX_DATAGRAM];
};

static struct lane lanes[LINK_LANES];
static _Thread_local unsigned unflushed_lanes;

struct envelope {
    struct sockaddr_storage address;
    struct iovec bytes;
    _Alignas(struct cmsghdr) char control[3 * CMSG_SPACE(sizeof(int)) + DATAGRAM_INTERFACE_SPACE];
};

static struct msghdr address_row(struct envelope *envelope, struct lane *lane, const struct row *row)
{
    bool ipv4 = gid_is_ipv4(&row->path.destination);
    struct msghdr message = {.msg_name = &envelope->address,
                             .msg_namelen = gid_to_sockaddr(&envelope->address, &row->path.destination,
                                                            settings()->port, lane->socket->scope),
                             .msg_iov = &envelope->bytes,
                             .msg_iovlen = 1,
                             .msg_control = envelope->control};

    envelope->bytes = (struct iovec){lane->bytes + row->start, row->size};
    datagram_add_control(&message, ipv4 ? IPPROTO_IP : IPPROTO_IPV6, ipv4 ? IP_TOS : IPV6_TCLASS,
                         &(int){row->path.traffic_class}, sizeof(int));
    /* A 9B or 16B frame's hop limit is its GRH's. The IP header around it has the route's. */
    if (row->path.format == LINK_ROCE || gid_is_multicast(&row->path.destination))
        datagram_add_control(&message, ipv4 ? IPPROTO_IP : IPPROTO_IPV6, ipv4 ? IP_TTL : IPV6_HOPLIMIT,
                             &(int){MAX(row->path.hop_limit, 1)}, sizeof(int));
    if (row->path.own_interface)
        datagram_choose_interface(&message, &lane->socket->address, lane->socket->scope);
    if (row->frames > 1)
        datagram_add_control(&message, SOL_UDP, UDP_SEGMENT, &(uint16_t){(uint16_t)row->frame_size}, sizeof(uint16_t));
    return message;
}

static struct udp_fields fields_of_segment(unsigned index)
{
    return (struct udp_fields){settings()->port, settings()->port, (uint16_t)index};
}

/* A failed send is a lost packet. Only what will fail again is worth a word. */
static void note_failure(const struct lane *lane, const struct row *row, int error)
{
    const struct gid *source = &row->path.source, *destination = &row->path.destination;

    counter_add(lane->socket->device, COUNTER_SEND_ERRORS, row->frames);
    /* A loopback source that cannot reach its destination has been reported when the path was set up. */
    bool is_reported = gid_is_loopback(source) && !gid_is_multicast(destination);
    if (error == EMSGSIZE)
        known_cause_report(destination, "a packet of %u bytes does not fit the path to %s: lower the QP's path_mtu",
                           row->frame_size, gid_text(destination).text);
    else if ((error == ENETUNREACH || error == EINVAL) && !is_reported)
        known_cause_report(destination, "no route from %s to %s: name an interface that reaches it with --netdev",
                           gid_text(source).text, gid_text(destination).text);
}

/* Some interfaces and sandboxes refuse segmentation. Alone, each frame has IP ID 0 and so needs a new ICRC. */
static void send_unsegmented(struct lane *lane, const struct row *row)
{
    struct udp_fields udp = fields_of_segment(0);

    for (uint32_t done = 0; done < row->size; done += row->frame_size) {
        struct row single = *row;
        single.frames = 1;
        single.start += done;
        single.size = MIN(row->frame_size, row->size - done);

        struct packet packet;
        struct frame_layout layout;
        struct envelope envelope;
        struct path path = row->path;
        if (frame_parse(&packet, &layout, &path, lane->bytes + single.start, single.size) == PARSE_OK)
            icrc_seal(&path, &udp, lane->bytes + single.start, &layout);
        struct msghdr message = address_row(&envelope, lane, &single);
        if (sys_sendmsg(lane->fd, &message, MSG_DONTWAIT) < 0)
            note_failure(lane, &single, errno);
        else if (done == 0)
            lane->socket->segments = false;
    }
}

/* As sendmmsg, which a sandbox may refuse. A firewall's drop is EPERM too, but spares an empty batch. */
static long send_some(int fd, struct mmsghdr *messages, unsigned count)
{
    long sent = syscall(SYS_sendmmsg, fd, messages, count, MSG_DONTWAIT);
    if (sent >= 0 || (errno != ENOSYS && errno != EPERM) || syscall(SYS_sendmmsg, fd, messages, 0, MSG_DONTWAIT) == 0)
        return sent;
    return sys_sendmsg(fd, &messages->msg_hdr, MSG_DONTWAIT) < 0 ? -1 : 1;
}

static void flush(struct lane *lane)
{
    struct envelope envelopes[MAX_DATAGRAMS];
    struct mmsghdr messages[MAX_DATAGRAMS];
    unsigned count = lane->row_count;
    int saved_errno = errno;

    for (unsigned i = 0; i < count; i++)
        messages[i] = (struct mmsghdr){.msg_hdr = address_row(&envelopes[i], lane, &lane->rows[i])};
    for (unsigned done = 0; done < count;) {
        long sent = send_some(lane->fd, messages + done, count - done);
        if (sent <= 0 && lane->rows[done].frames > 1 && (errno == EIO || errno == EINVAL || errno == EOPNOTSUPP))
            send_unsegmented(lane, &lane->rows[done]);
        else if (sent <= 0)
            note_failure(lane, &lane->rows[done], errno);
        done += sent > 0 ? (unsigned)sent : 1;
    }
    atomic_store_explicit(&lane->row_count, 0, memory_order_relaxed);
    send_buffer_release(&lane->socket->send_buffer, lane->reserved);
    lane->used = lane->reserved = lane->spent = 0;
    errno = saved_errno;
}

/* Only a row's last frame may be shorter, and the whole row goes to its first frame's process. */
static bool row_takes(const struct row *row, const struct path *path, uint8_t slot, uint32_t size)
{
    return !row->closed && size <= row->frame_size && row->size == row->frames * row->frame_size &&
           row->frames < MAX_SEGMENTS && row->size + size <= MAX_DATAGRAM && row->slot == slot &&
           slot != qpn_slot(QPN_MULTICAST) && gid_equal(&row->path.destination, &path->destination) &&
           row->path.traffic_class == path->traffic_class && row->path.hop_limit == path->hop_limit &&
           row->path.own_interface == path->own_interface;
}

/* A row counts as part of the batch only once it has a frame. */
static struct row *start_row(struct lane *lane, struct udp_socket *socket, const struct path *path, uint8_t slot,
                             uint32_t size)
{
    unsigned count = lane->row_count;
    int fd = path->own_interface && socket->interface_fd >= 0 ? socket->interface_fd : socket->fd;

    if (count && (lane->socket != socket || lane->fd != fd || count == MAX_DATAGRAMS || lane->used >= FLUSH_BYTES))
        flush(lane);
    lane->socket = socket;
    lane->fd = fd;
    struct row *row = &lane->rows[lane->row_count];
    *row = (struct row){.path = *path, .start = lane->used, .frame_size = size, .slot = slot};
    return row;
}

static struct row *choose_row(struct lane *lane, struct udp_socket *socket, const struct path *path, uint8_t slot,
                              uint32_t size)
{
    unsigned count = lane->row_count;

    if (count && lane->socket == socket && socket->segments && row_takes(&lane->rows[count - 1], path, slot, size))
        return &lane->rows[count - 1];
    return start_row(lane, socket, path, slot, size);
}

static uint32_t reservation_for(const struct udp_socket *socket, uint32_t frame_size)
{
    uint32_t part = MIN(socket->send_buffer.size / SEND_BUFFER_PARTS, FLUSH_BYTES);
    return MAX(part, frame_truesize(frame_size));
}

static bool socket_has_room(struct udp_socket *socket, const struct packet *packet, uint32_t frame_size)
{
    bool is_ack = packet->length == 0 && opcode_has(packet->opcode, IS_RESPONSE);
    return send_buffer_has_room(&socket->send_buffer, reservation_for(socket, frame_size),
                                !is_ack && packet->dest_qp != QPN_GSI, socket->fd, socket->interface_fd);
}

static bool has_reserved_for(const struct lane *lane, uint32_t frame_size)
{
    return lane->spent + frame_truesize(frame_size) <= lane->reserved;
}

/* NULL if the send buffer is full. */
static struct row *find_room(struct lane *lane, struct udp_socket *socket, const struct path *path,
                             const struct packet *packet, uint32_t size)
{
    uint8_t slot = qpn_slot(packet->dest_qp);
    struct row *row = choose_row(lane, socket, path, slot, size);

    if (has_reserved_for(lane, size) || socket_has_room(socket, packet, size))
        return row;
    if (!lane->row_count)
        return NULL;
    /* A batch is mostly charged far less than was reserved for it, and may leave at once. */
    flush(lane);
    return socket_has_room(socket, packet, size) ? start_row(lane, socket, path, slot, size) : NULL;
}

static void count_frame(struct lane *lane, struct row *row, uint32_t size)
{
    if (!has_reserved_for(lane, size)) {
        uint32_t bytes = reservation_for(lane->socket, size);
        send_buffer_reserve(&lane->socket->send_buffer, bytes);
        lane->reserved += bytes;
    }
    lane->spent += frame_truesize(size);
    if (row->frames++ == 0)
        atomic_store_explicit(&lane->row_count, lane->row_count + 1, memory_order_relaxed);
    row->size += size;
    lane->used += size;
}

/* Returns 1, 0 if the send buffer is full, or EMIT_FAULT. */
static int append(struct lane *lane, struct udp_socket *socket, const struct path *path, const struct packet *packet,
                  const struct span *payload, uint32_t offset)
{
    struct frame_layout layout = frame_measure(path, packet);
    struct row *row = find_room(lane, socket, path, packet, layout.size);
    if (!row)
        return 0;
    struct udp_fields udp = fields_of_segment(row->frames);
    uint8_t *frame = lane->bytes + lane->used;

    frame_build(frame, &layout, path, packet);
    uint32_t crc = icrc_begin(path, &udp, frame, &layout);
    if (packet->length && !span_read(payload, offset, frame + layout.payload, packet->length, &crc))
        return EMIT_FAULT;
    put_le32(frame + layout.icrc, crc32_update(crc, frame + layout.pad, layout.icrc - layout.pad));
    if (packet->opcode == OPCODE_FLUSH && packet->rxe_icrc)
        icrc_seal_like_rxe(path, &udp, frame, &layout);

    count_frame(lane, row, layout.size);
    return 1;
}

/* How many of an unreliable run's packets may go now. Threads that race here only bend the rate a little. */
static uint32_t pace(struct udp_socket *socket, const struct packet *run)
{
    uint32_t count = packet_count(run);
    uint64_t cost = UNRELIABLE_BUFFER_TIME * (run->length / count + 512) * 2 / socket->buffer_size + 1;
    uint64_t now = clock_now(), from = MAX(socket->paced_until, now), horizon = now + UNRELIABLE_BUFFER_TIME / 2;

    if (from >= horizon)
        return 0;
    count = (uint32_t)MIN(count, (horizon - from) / cost + 1);
    socket->paced_until = from + count * cost;
    return count;
}

struct path udp_path(const struct path *path, const struct packet *packet)
{
    struct path marked = *path;

    marked.traffic_class = (path->traffic_class & ~ECN_MASK) | (opcode_is_unreliable(packet->opcode) ? 0 : ECN_CAPABLE);
    return marked;
}

struct udp_fields udp_lone_fields(void)
{
    return fields_of_segment(0);
}

/* How many of a run's packets may go now. */
static uint32_t admit(struct udp_socket *socket, const struct packet *run)
{
    if (run->dest_qp == QPN_GSI)
        return 1;
    if (!atomic_load_explicit(&socket->has_sent, memory_order_relaxed))
        atomic_store_explicit(&socket->has_sent, true, memory_order_relaxed);
    return opcode_is_unreliable(run->opcode) ? pace(socket, run) : packet_count(run);
}

bool udp_may_send(struct udp_socket *socket, const struct packet *packet)
{
    return socket_has_room(socket, packet, MAX_FRAME_SIZE) && admit(socket, packet);
}

void udp_send_frame(struct udp_socket *socket, unsigned lane_index, const struct datagram *datagram)
{
    struct lane *lane = &lanes[lane_index];
    uint32_t size = (uint32_t)datagram->size;

    unflushed_lanes |= 1U << lane_index;
    lock_take(&lane->lock);
    struct row *row = start_row(lane, socket, &datagram->path, datagram->frame[FRAME_SLOT_OFFSET], size);
    memcpy(lane->bytes + lane->used, datagram->frame, size);
    count_frame(lane, row, size);
    lock_give(&lane->lock);
}

/*
 * An ACK can share a reply's datagram only by coming last, and our receiver then takes it first. That needs the
 * datagram to arrive whole, which only this host's kernel promises.
 */
static bool may_trail(const struct udp_socket *socket, const struct path *path, const struct packet *reply,
                      const struct packet *ack)
{
    return packet_count(reply) == 1 && !opcode_has(reply->opcode, IS_RESPONSE) && socket->segments && socket->merges &&
           frame_measure(path, reply).size >= frame_measure(path, ack).size && udp_find(&path->destination);
}

static void close_row(struct lane *lane)
{
    if (lane->row_count)
        lane->rows[lane->row_count - 1].closed = true;
}

int udp_send(struct udp_socket *socket, unsigned lane_index, const struct path *path, const struct packet *run,
             const struct span *payload, const struct packet *ack)
{
    struct lane *lane = &lanes[lane_index];
    uint32_t count = admit(socket, run);
    struct path marked = udp_path(path, run);
    uint32_t taken = 0;
    int result = 0;
    bool trails = ack && may_trail(socket, path, run, ack);

    unflushed_lanes |= 1U << lane_index;
    lock_take(&lane->lock);
    if (trails)
        close_row(lane);
    else if (ack)
        append(lane, socket, &marked, ack, NULL, 0);
    for (; taken < count; taken++) {
        struct packet packet = *run;
        packet_narrow(&packet, taken, 1);
        result = append(lane, socket, &marked, &packet, payload, taken * run->mtu);
        if (result != 1)
            break;
    }
    if (trails) {
        append(lane, socket, &marked, ack, NULL, 0);
        close_row(lane);
    }
    lock_give(&lane->lock);
    return result == EMIT_FAULT ? EMIT_FAULT : (int)taken;
}

static bool flush_lanes(unsigned mask, const struct timespec *limit)
{
    bool any = false;

    unflushed_lanes = 0;
    for (; mask; mask &= mask - 1) {
        struct lane *lane = &lanes[__builtin_ctz(mask)];
        if (!atomic_load(&lane->row_count) || !lock_take_until(&lane->lock, limit))
            continue;
        any |= lane->row_count;
        flush(lane);
        lock_give(&lane->lock);
    }
    return any;
}

void link_flush(void)
{
    if (unflushed_lanes)
        flush_lanes(unflushed_lanes, NULL);
}

bool link_has_unflushed(void)
{
    return unflushed_lanes;
}

bool link_flush_all(const struct timespec *limit)
{
    return flush_lanes((1U << LINK_LANES) - 1, limit);
}

void udp_forget_batches(void)
{
    for (struct lane *lane = lanes; lane < lanes + LINK_LANES; lane++) {
        lock_reset(&lane->lock);
        lane->row_count = lane->used = lane->reserved = lane->spent = 0;
    }
}
