/* Keeps UC and UD from overflowing a receiver's socket: by its credit if it gives any, or else by a fixed pace. */
#include "link/udp/udp.h"
#include "os/clock.h"
#include "os/settings.h"

/* Without credit, a socket buffer is sent no faster than a receiver's usual pause. */
#define BUFFER_TIME MILLISECONDS(16)

/* Half a buffer may go at once, or a quarter from a sender that will ask for credit. Receivers keep a quarter free. */
enum { BURST_PART = 2, BURST_PART_BEFORE_ASKING = 4 };

/* Threads that race here only make the rate a little inexact. */
static uint32_t pace(struct udp_socket *socket, const struct packet *run, unsigned burst_part, uint64_t now)
{
    uint32_t count = packet_count(run);
    uint64_t cost = BUFFER_TIME * (run->length / count + 512) * 2 / socket->buffer_size + 1;
    uint64_t from = MAX(socket->paced_until, now), horizon = now + BUFFER_TIME / burst_part;

    if (from >= horizon)
        return 0;
    count = (uint32_t)MIN(count, (horizon - from) / cost + 1);
    socket->paced_until = from + count * cost;
    return count;
}

bool udp_pace_staged(struct udp_socket *socket, const struct packet *packet)
{
    return pace(socket, packet, BURST_PART, clock_now());
}

/* Credit's packets pass neither faults nor the capture, so a process that has one of those does without. */
static bool uses_credit(const struct udp_socket *socket)
{
    return settings()->extensions && socket->receives && !stage_is_on(socket->channel.link->links);
}

static void send_message(struct udp_socket *socket, unsigned tx_queue, const struct path *path, uint8_t opcode,
                         uint8_t slot, struct credit_message *message)
{
    uint8_t bytes[CREDIT_SIZE];
    struct packet packet = {.opcode = opcode,
                            .migrated = true,
                            .pkey = DEFAULT_PKEY,
                            .dest_qp = (uint32_t)slot << 16,
                            .length = sizeof bytes,
                            .payload = bytes};
    struct path unmarked = *path;

    unmarked.traffic_class &= ~ECN_MASK;
    message->slot = udp_of(socket->channel.link)->slot;
    credit_message_build(bytes, message);
    udp_send_own(socket, tx_queue, &unmarked, &packet);
}

int udp_send_unreliable(struct udp_socket *socket, struct link_route *route, const struct path *path,
                        const struct packet *run, const struct span *payload)
{
    struct credit_accounts *accounts = &udp_of(socket->channel.link)->accounts;
    uint32_t wanted = packet_count(run);
    uint8_t slot = qpn_slot(run->dest_qp);
    struct credit_use use = {.address = &path->destination,
                             .qp = run->dest_qp,
                             .charge = frame_truesize(MAX_FRAME_HEAD + (wanted > 1 ? run->mtu : run->length)),
                             .now = clock_recent()};
    bool may_ask = slot != 0 && slot != qpn_slot(QPN_MULTICAST) && uses_credit(socket);
    int credit = may_ask ? credit_take(accounts, &use, wanted) : NO_CREDIT;
    unsigned burst_part = may_ask ? BURST_PART_BEFORE_ASKING : BURST_PART;
    uint32_t count = credit == NO_CREDIT ? pace(socket, run, burst_part, use.now) : (uint32_t)credit;
    int taken = udp_queue_run(socket, route, path, run, payload, count);
    bool is_blocked = count < wanted;
    struct credit_message request;

    if (!may_ask || taken == EMIT_FAULT || (credit == NO_CREDIT && !is_blocked))
        return taken;
    if (taken < credit)
        credit_give_back(accounts, &use, count - (uint32_t)taken);
    use.is_local = is_blocked && link_find_port(route->links, &path->destination);
    if (credit_ask(accounts, &use, is_blocked, &request))
        send_message(socket, route->tx_queue, path, OPCODE_CREDIT_REQUEST, slot, &request);
    return taken;
}

/* An answer has no address vector to take its hop limit from. */
enum { ANSWER_HOP_LIMIT = 64 };

static void answer(struct udp_socket *socket, const struct path *from, struct credit_message *message, uint64_t now)
{
    uint32_t room = receive_buffer_room(socket->buffer_size) - socket->buffer_size / BURST_PART_BEFORE_ASKING;
    struct path back = *from;

    back.source = from->destination;
    back.destination = from->source;
    back.source_lid = from->destination_lid;
    back.destination_lid = from->source_lid;
    back.hop_limit = ANSWER_HOP_LIMIT;
    credit_grant(&udp_of(socket->channel.link)->grants, &from->source, message, room, now);
    send_message(socket, 0, &back, OPCODE_CREDIT, message->slot, message);
}

void udp_receive_credit(struct udp_socket *socket, const struct arrival *arrival, uint64_t now)
{
    const struct path *path = &arrival->path;
    struct credit_message message;

    recorder_received(socket->channel.link->links, arrival->datagram);
    if (!credit_message_parse(&message, &arrival->packet) || gid_is_multicast(&path->destination) ||
        gid_is_multicast(&path->source) || path->format != settings()->link) {
        port_count(arrival->port, COUNTER_DROPPED_PACKETS, 1);
        return;
    }
    if (!uses_credit(socket) || port_is_down(arrival->port))
        return;
    if (arrival->packet.opcode == OPCODE_CREDIT)
        credit_accept(&udp_of(socket->channel.link)->accounts, &path->source, &message, now);
    else
        answer(socket, path, &message, now);
}

void udp_pause(struct link *link, uint32_t qp_number, bool paused)
{
    credit_pause(&udp_of(link)->grants, qp_number, paused);
}
