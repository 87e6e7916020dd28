/* Builds frames into GSO batches, which wait in a TX queue to share a system call. */
#include <assert.h>
#include <errno.h>
#include <netinet/in.h>
#include <netinet/udp.h>

#include "base/bytes.h"
#include "link/udp/udp.h"
#include "os/clock.h"
#include "os/datagram.h"
#include "os/log.h"
#include "os/netdev.h"
#include "os/sys.h"
#include "wire/crc32.h"

enum {
    MAX_SEGMENTS = 64,
    /* TX queues take the send buffer in parts, so that they seldom touch its counts. */
    SEND_BUFFER_PARTS = 16,
};

/* What a msghdr points to. */
struct message_storage {
    struct sockaddr_storage address;
    struct iovec bytes;
    _Alignas(struct cmsghdr) char control[3 * CMSG_SPACE(sizeof(int)) + DATAGRAM_INTERFACE_SPACE];
};

static struct msghdr build_message(struct message_storage *storage, struct tx_queue *queue,
                                   const struct gso_batch *batch)
{
    bool ipv4 = gid_is_ipv4(&batch->path.destination);
    int level = ipv4 ? IPPROTO_IP : IPPROTO_IPV6;
    struct msghdr message = {.msg_name = &storage->address,
                             .msg_namelen = gid_to_sockaddr(&storage->address, &batch->path.destination,
                                                            settings()->port, queue->socket->scope),
                             .msg_iov = &storage->bytes,
                             .msg_iovlen = 1,
                             .msg_control = storage->control};

    storage->bytes = (struct iovec){queue->bytes + batch->start, batch->size};
    datagram_add_control(&message, level, ipv4 ? IP_TOS : IPV6_TCLASS, &(int){batch->path.traffic_class}, sizeof(int));
    /* A 9B or 16B frame's hop limit is its GRH's. The IP header around it has the route's. */
    if (batch->path.format == LINK_ROCE || gid_is_multicast(&batch->path.destination))
        datagram_add_control(&message, level, ipv4 ? IP_TTL : IPV6_HOPLIMIT, &(int){MAX(batch->path.hop_limit, 1)},
                             sizeof(int));
    if (batch->path.own_interface)
        datagram_choose_interface(&message, &queue->socket->address, queue->socket->scope);
    if (batch->frames > 1)
        datagram_add_control(&message, SOL_UDP, UDP_SEGMENT, &(uint16_t){(uint16_t)batch->frame_size},
                             sizeof(uint16_t));
    return message;
}

/* A failed send is a lost packet. Only what will fail again is reported. */
static void note_failure(const struct tx_queue *queue, const struct gso_batch *batch, int error)
{
    struct links *links = queue->socket->channel.link->links;
    const struct gid *source = &batch->path.source, *destination = &batch->path.destination;

    port_count(queue->socket->port, COUNTER_SEND_ERRORS, batch->frames);
    /* A loopback source that cannot reach its destination has been reported when the path was set up. */
    bool is_reported = gid_is_loopback(source) && !gid_is_multicast(destination);
    if (error == EMSGSIZE)
        known_cause_report(links, destination,
                           "a packet of %u bytes does not fit the path to %s: lower the QP's path_mtu",
                           batch->frame_size, gid_text(destination).text);
    else if ((error == ENETUNREACH || error == EINVAL) && !is_reported)
        known_cause_report(links, destination,
                           "no route from %s to %s: name an interface that reaches it with --netdev",
                           gid_text(source).text, gid_text(destination).text);
}

/* Some interfaces and sandboxes refuse segmentation. Alone, each frame has IP ID 0 and so needs a new ICRC. */
static void send_unsegmented(struct tx_queue *queue, const struct gso_batch *batch)
{
    struct udp_fields udp = link_udp_fields(0);

    for (uint32_t done = 0; done < batch->size; done += batch->frame_size) {
        struct gso_batch single = *batch;
        single.frames = 1;
        single.start += done;
        single.size = MIN(batch->frame_size, batch->size - done);

        struct packet packet;
        struct frame_layout layout;
        struct message_storage storage;
        struct path path = batch->path;
        if (frame_parse(&packet, &layout, &path, queue->bytes + single.start, single.size) == PARSE_OK)
            icrc_seal(&path, &udp, queue->bytes + single.start, &layout);
        struct msghdr message = build_message(&storage, queue, &single);
        if (sys_sendmsg(queue->fd, &message, MSG_DONTWAIT) < 0)
            note_failure(queue, &single, errno);
        else if (done == 0)
            queue->socket->has_gso = false;
    }
}

static long send_one(int fd, const struct mmsghdr *message)
{
    return sys_sendmsg(fd, &message->msg_hdr, MSG_DONTWAIT) < 0 ? -1 : 1;
}

/* As sendmmsg, which a sandbox may refuse. A firewall's drop is EPERM too, but spares a call with no messages. */
static long send_some(int fd, struct mmsghdr *messages, unsigned count)
{
    if (count == 1)
        return send_one(fd, messages);
    long sent = syscall(SYS_sendmmsg, fd, messages, count, MSG_DONTWAIT);
    if (sent >= 0 || (errno != ENOSYS && errno != EPERM) || syscall(SYS_sendmmsg, fd, messages, 0, MSG_DONTWAIT) == 0)
        return sent;
    return send_one(fd, messages);
}

static void flush(struct tx_queue *queue)
{
    struct message_storage storage[TX_DATAGRAMS];
    struct mmsghdr messages[TX_DATAGRAMS];
    unsigned count = queue->batch_count;
    int saved_errno = errno;

    assert(lock_is_held(&queue->lock) && queue->spent <= queue->reserved);
    for (unsigned i = 0; i < count; i++)
        messages[i] = (struct mmsghdr){.msg_hdr = build_message(&storage[i], queue, &queue->batches[i])};
    for (unsigned done = 0; done < count;) {
        long sent = send_some(queue->fd, messages + done, count - done);
        if (sent > 0) {
            done += (unsigned)sent;
            continue;
        }
        const struct gso_batch *failed = &queue->batches[done++];
        if (failed->frames > 1 && (errno == EIO || errno == EINVAL || errno == EOPNOTSUPP))
            send_unsegmented(queue, failed);
        else
            note_failure(queue, failed, errno);
    }
    udp_note_responses_sent(queue);
    atomic_store_explicit(&queue->batch_count, 0, memory_order_relaxed);
    send_buffer_release(&queue->socket->send_buffer, queue->reserved);
    queue->used = queue->reserved = queue->spent = 0;
    errno = saved_errno;
}

static bool has_same_headers(const struct path *a, const struct path *b)
{
    return gid_equal(&a->destination, &b->destination) && a->traffic_class == b->traffic_class &&
           a->hop_limit == b->hop_limit && a->own_interface == b->own_interface;
}

/* Only a batch's last frame may be shorter, and the whole batch goes to its first frame's process. */
static bool batch_takes(const struct gso_batch *batch, const struct path *path, uint8_t slot, uint32_t size)
{
    bool ends_short = batch->size != batch->frames * batch->frame_size;

    if (batch->closed || ends_short || size > batch->frame_size)
        return false;
    if (batch->frames == MAX_SEGMENTS || batch->size + size > MAX_DATAGRAM)
        return false;
    return batch->slot == slot && slot != qpn_slot(QPN_MULTICAST) && has_same_headers(&batch->path, path);
}

/* A batch counts as part of the queue only once it has a frame. */
static struct gso_batch *start_batch(struct tx_queue *queue, struct udp_socket *socket, const struct path *path,
                                     uint8_t slot, uint32_t size)
{
    unsigned count = queue->batch_count;
    int fd = path->own_interface && socket->interface_fd >= 0 ? socket->interface_fd : socket->fd;

    if (count && (queue->socket != socket || queue->fd != fd || count == TX_DATAGRAMS || queue->used >= TX_FLUSH_BYTES))
        flush(queue);
    queue->socket = socket;
    queue->fd = fd;
    struct gso_batch *batch = &queue->batches[queue->batch_count];
    *batch = (struct gso_batch){.path = *path, .start = queue->used, .frame_size = size, .slot = slot};
    return batch;
}

static struct gso_batch *choose_batch(struct tx_queue *queue, struct udp_socket *socket, const struct path *path,
                                      uint8_t slot, uint32_t size)
{
    unsigned count = queue->batch_count;

    if (count && queue->socket == socket && socket->has_gso &&
        batch_takes(&queue->batches[count - 1], path, slot, size))
        return &queue->batches[count - 1];
    return start_batch(queue, socket, path, slot, size);
}

static uint32_t reservation_for(const struct udp_socket *socket, uint32_t frame_size)
{
    uint32_t part = MIN(socket->send_buffer.size / SEND_BUFFER_PARTS, TX_FLUSH_BYTES);
    return MAX(part, frame_truesize(frame_size));
}

static bool socket_has_room(struct udp_socket *socket, const struct packet *packet, uint32_t frame_size)
{
    bool is_ack = packet->length == 0 && opcode_has(packet->opcode, IS_RESPONSE);
    return send_buffer_has_room(&socket->send_buffer, reservation_for(socket, frame_size),
                                !is_ack && packet->dest_qp != QPN_GSI, socket->fd, socket->interface_fd);
}

static bool has_reserved_for(const struct tx_queue *queue, uint32_t frame_size)
{
    return queue->spent + frame_truesize(frame_size) <= queue->reserved;
}

/* NULL if the send buffer is full. */
static struct gso_batch *find_room(struct tx_queue *queue, struct udp_socket *socket, const struct path *path,
                                   const struct packet *packet, uint32_t size)
{
    uint8_t slot = qpn_slot(packet->dest_qp);
    struct gso_batch *batch = choose_batch(queue, socket, path, slot, size);

    if (has_reserved_for(queue, size) || socket_has_room(socket, packet, size))
        return batch;
    if (!queue->batch_count)
        return NULL;
    /* What is queued is mostly charged far less than was reserved for it, and may leave at once. */
    flush(queue);
    return socket_has_room(socket, packet, size) ? start_batch(queue, socket, path, slot, size) : NULL;
}

static void count_frame(struct tx_queue *queue, struct gso_batch *batch, uint32_t size)
{
    assert(lock_is_held(&queue->lock) && queue->used + size <= sizeof queue->bytes);
    assert(batch < queue->batches + TX_DATAGRAMS && batch->start + batch->size == queue->used);
    if (!has_reserved_for(queue, size)) {
        uint32_t bytes = reservation_for(queue->socket, size);
        send_buffer_reserve(&queue->socket->send_buffer, bytes);
        queue->reserved += bytes;
    }
    queue->spent += frame_truesize(size);
    if (batch->frames++ == 0)
        atomic_store_explicit(&queue->batch_count, queue->batch_count + 1, memory_order_relaxed);
    batch->size += size;
    queue->used += size;
}

/* Returns 1, 0 if the send buffer is full, or EMIT_FAULT. */
static int append(struct tx_queue *queue, struct udp_socket *socket, const struct link_route *route,
                  const struct path *path, const struct packet *packet, const struct span *payload, uint32_t offset)
{
    struct frame_layout layout = frame_measure(path, packet);
    struct gso_batch *batch = find_room(queue, socket, path, packet, layout.size);
    if (!batch)
        return 0;
    struct udp_fields udp = link_udp_fields(batch->frames);
    uint8_t *frame = queue->bytes + queue->used;

    frame_build(frame, &layout, path, packet);
    if (packet->length <= ICRC_SHORT_PAYLOAD) {
        if (packet->length && !span_read(payload, offset, frame + layout.payload, packet->length, NULL))
            return EMIT_FAULT;
        icrc_seal(path, &udp, frame, &layout);
    } else {
        uint32_t crc = icrc_begin(path, &udp, frame, &layout);
        if (!span_read(payload, offset, frame + layout.payload, packet->length, &crc))
            return EMIT_FAULT;
        put_le32(frame + layout.icrc, crc32_update(crc, frame + layout.pad, layout.icrc - layout.pad));
    }
    if (packet->opcode == OPCODE_FLUSH && packet->rxe_icrc)
        icrc_seal_like_rxe(path, &udp, frame, &layout);

    count_frame(queue, batch, layout.size);
    if (udp_note_response(queue, route, packet))
        flush(queue);
    return 1;
}

static void expect_answer(struct udp_socket *socket)
{
    if (!atomic_load_explicit(&socket->has_sent, memory_order_relaxed))
        atomic_store_explicit(&socket->has_sent, true, memory_order_relaxed);
}

bool udp_admit_staged(struct link_channel *channel, const struct packet *packet)
{
    struct udp_socket *socket = udp_socket_of(channel);

    if (!socket_has_room(socket, packet, MAX_FRAME_SIZE))
        return false;
    if (packet->dest_qp == QPN_GSI)
        return true;
    expect_answer(socket);
    return !opcode_is_unreliable(packet->opcode) || udp_pace_staged(socket, packet);
}

bool udp_send_staged(struct link_channel *channel, struct link_route *route, const struct staged_packet *staged)
{
    const struct datagram *datagram = staged->datagram;
    struct tx_queue *queue = &udp_of(channel->link)->tx_queues[route->tx_queue];
    uint32_t size = (uint32_t)datagram->size;

    lock_take(&queue->lock);
    struct gso_batch *batch =
        start_batch(queue, udp_socket_of(channel), &datagram->path, datagram->frame[FRAME_SLOT_OFFSET], size);
    memcpy(queue->bytes + queue->used, datagram->frame, size);
    count_frame(queue, batch, size);
    if (udp_note_response(queue, route, staged->packet))
        flush(queue);
    lock_give(&queue->lock);
    link_note_unflushed(route->links, route->tx_queue);
    return true;
}

/*
 * An ACK can share a reply's datagram only by coming last, and our receiver then takes it first. That needs the
 * datagram to arrive whole, which only this host's kernel promises.
 */
static bool may_trail(const struct udp_socket *socket, const struct path *path, const struct packet *reply,
                      const struct packet *ack)
{
    if (packet_count(reply) != 1 || opcode_has(reply->opcode, IS_RESPONSE) || !socket->has_gso || !socket->has_gro)
        return false;
    return frame_measure(path, reply).size >= frame_measure(path, ack).size &&
           link_find_port(socket->channel.link->links, &path->destination);
}

static void close_batch(struct tx_queue *queue)
{
    if (queue->batch_count)
        queue->batches[queue->batch_count - 1].closed = true;
}

int udp_queue_run(struct udp_socket *socket, struct link_route *route, const struct path *path,
                  const struct packet *run, const struct span *payload, uint32_t count)
{
    struct tx_queue *queue = &udp_of(socket->channel.link)->tx_queues[route->tx_queue];
    struct packet held;
    const struct packet *ack = link_take_held_ack(route, &held);
    struct path marked = link_wire_path(path, run);
    uint32_t taken = 0;
    int result = 0;
    bool trails = ack && may_trail(socket, path, run, ack);

    lock_take(&queue->lock);
    if (trails)
        close_batch(queue);
    else if (ack)
        append(queue, socket, route, &marked, ack, NULL, 0);
    for (; taken < count; taken++) {
        struct packet packet = *run;
        packet_narrow(&packet, taken, 1);
        result = append(queue, socket, route, &marked, &packet, payload, taken * run->mtu);
        if (result != 1)
            break;
    }
    if (trails) {
        append(queue, socket, route, &marked, ack, NULL, 0);
        close_batch(queue);
    }
    lock_give(&queue->lock);
    link_note_unflushed(route->links, route->tx_queue);
    return result == EMIT_FAULT ? EMIT_FAULT : (int)taken;
}

int udp_send(struct link_channel *channel, struct link_route *route, const struct path *path, const struct packet *run,
             const struct span *payload)
{
    struct udp_socket *socket = udp_socket_of(channel);

    if (run->dest_qp == QPN_GSI)
        return udp_queue_run(socket, route, path, run, payload, 1);
    expect_answer(socket);
    if (opcode_is_unreliable(run->opcode))
        return udp_send_unreliable(socket, route, path, run, payload);
    return udp_queue_run(socket, route, path, run, payload, packet_count(run));
}

void udp_send_own(struct udp_socket *socket, unsigned tx_queue, const struct path *path, const struct packet *packet)
{
    static const struct link_route no_route;
    struct tx_queue *queue = &udp_of(socket->channel.link)->tx_queues[tx_queue];
    struct span payload;

    span_of_own(&payload, packet->payload, packet->length);
    lock_take(&queue->lock);
    if (append(queue, socket, &no_route, path, packet, &payload, 0))
        flush(queue);
    lock_give(&queue->lock);
}

bool udp_flush(struct link *link, unsigned tx_queues, const struct timespec *limit)
{
    bool any = false;

    for (; tx_queues; tx_queues &= tx_queues - 1) {
        struct tx_queue *queue = &udp_of(link)->tx_queues[__builtin_ctz(tx_queues)];
        if (!atomic_load(&queue->batch_count) || !lock_take_until(&queue->lock, limit))
            continue;
        any |= queue->batch_count > 0;
        flush(queue);
        lock_give(&queue->lock);
    }
    return any;
}
