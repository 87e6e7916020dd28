/*
 * The UDP link's receiver, with the input as its sender: batches of frames, which reach it as merged datagrams. In a
 * round without damage every frame must be taken once and whole, alone or in a run, and in order but for an ACK behind
 * a lone request, which comes first. Requests for credit and answers stay in the link, and give no more than its limit.
 */
#include <netinet/in.h>
#include <netinet/udp.h>

#include "input.h"
#include "isolate.h"
#include "link/udp/udp.h"
#include "os/netdev.h"
#include "os/settings.h"
#include "wire/icrc.h"
#include "wire/run.h"

enum { SLOT = 1, SENDER_PORT = 50000, MAX_ROUNDS = 4, MAX_BATCHES = 6, MAX_FRAMES = 8, MAX_LENGTH = 300 };

/* Each round ends with this packet, after which nothing is on its way. */
enum { LAST_PSN = 0xabcdef };

static const struct path path = {
    .source = {{[10] = 0xff, 0xff, 127, 0, 0, 1}}, .destination = {{[10] = 0xff, 0xff, 127, 0, 0, 1}}, .global = true};
static struct port port;
static struct links links;
static struct udp_link receiver = {.slot = SLOT, .socket_count = 1};
static int sender;

static struct round {
    bool damaged, ended;
    struct packet expected[MAX_BATCHES * MAX_FRAMES];
    uint32_t sent, taken;
} round_now;

static int open_socket(uint16_t own_port, uint16_t peer_port)
{
    struct sockaddr_storage own, peer;
    socklen_t size = gid_to_sockaddr(&own, &path.source, own_port, 0);
    int fd = socket(AF_INET, SOCK_DGRAM, 0);

    gid_to_sockaddr(&peer, &path.destination, peer_port, 0);
    REQUIRE(bind(fd, (struct sockaddr *)&own, size) == 0 && connect(fd, (struct sockaddr *)&peer, size) == 0);
    REQUIRE(setsockopt(fd, SOL_UDP, UDP_GRO, &(int){1}, sizeof(int)) == 0);
    return fd;
}

static uint8_t payload_byte(uint32_t psn, uint32_t index)
{
    return (uint8_t)(psn * 31 + index);
}

static void check_packet(const struct packet *packet)
{
    round_now.ended = packet->psn == LAST_PSN;
    if (round_now.ended || round_now.damaged)
        return;

    REQUIRE(round_now.taken < round_now.sent);
    const struct packet *expected = &round_now.expected[round_now.taken++];
    REQUIRE(packet->psn == expected->psn && packet->opcode == expected->opcode && packet->length == expected->length);
    for (uint32_t i = 0; i < packet->length; i++)
        REQUIRE(packet->payload[i] == payload_byte(packet->psn, i));
}

static void receive(struct links *from, struct arrival *arrival, uint64_t now)
{
    const struct packet *run = &arrival->packet;
    const struct datagram *datagram = arrival->datagram;

    (void)from, (void)now;
    if (!arrival->known_opcode)
        return;
    REQUIRE(!opcode_is_credit(run->opcode));
    if (run->payload == receiver.rx.run_payload)
        REQUIRE(run->length <= sizeof receiver.rx.run_payload);
    else if (run->length)
        REQUIRE(run->payload > datagram->frame && run->payload + run->length < datagram->frame + datagram->size);
    for (uint32_t i = 0; i < packet_count(run); i++) {
        struct packet packet = *run;
        packet_narrow(&packet, i, 1);
        check_packet(&packet);
    }
}

/* Returns its size. */
static uint32_t build_frame(uint8_t *frame, struct packet *packet, uint16_t ip_id)
{
    struct udp_fields udp = {SENDER_PORT, settings()->port, ip_id};
    struct frame_layout layout = frame_measure(&path, packet);

    packet->dest_qp = SLOT << 16 | 2;
    frame_build(frame, &layout, &path, packet);
    for (uint32_t i = 0; i < packet->length; i++)
        frame[layout.payload + i] = payload_byte(packet->psn, i);
    if (round_now.damaged && packet->psn != LAST_PSN && take(2))
        take_damage(frame, layout.payload);
    icrc_seal(&path, &udp, frame, &layout);
    return layout.size;
}

static void send_cut(const uint8_t *bytes, uint32_t size, int frame_size)
{
    REQUIRE(setsockopt(sender, SOL_UDP, UDP_SEGMENT, &frame_size, sizeof frame_size) == 0);
    REQUIRE(send(sender, bytes, size, 0) == (ssize_t)size);
}

/* Frames of one size, and a last one that is no larger. An ACK is as large as a SEND of 4 bytes. */
static void send_batch(void)
{
    uint8_t bytes[MAX_FRAMES * (MAX_FRAME_HEAD + MAX_LENGTH)];
    struct packet *packets = &round_now.expected[round_now.sent];
    uint32_t count = 1 + take(MAX_FRAMES), length = 4 + take(MAX_LENGTH), size = 0, frame_size = 0;
    bool ends_with_ack = take(2), has_runs = take(2);

    for (uint32_t i = 0; i < count; i++) {
        struct packet *packet = &packets[i];
        *packet = (struct packet){.opcode = OPCODE_SEND_ONLY, .psn = round_now.sent++, .length = length};
        if (has_runs) {
            packet->opcode = take(4) ? OPCODE_SEND_MIDDLE : (uint8_t)take(OPCODE_SEND_LAST + 1);
            packet->length = length = MIN_MTU;
        }
        if (i + 1 == count) {
            packet->opcode = ends_with_ack ? OPCODE_ACKNOWLEDGE : has_runs ? OPCODE_SEND_LAST : OPCODE_SEND_ONLY;
            packet->length = ends_with_ack ? 0 : length - take(length + 1);
        }
        size += build_frame(bytes + size, packet, (uint16_t)i);
        frame_size = i ? frame_size : size;
    }
    if (count == 2 && ends_with_ack) {
        struct packet request = packets[0];
        packets[0] = packets[1];
        packets[1] = request;
    }
    if (round_now.damaged && take(2)) {
        take_damage(bytes, size);
        size -= take(size + 1);
        /* Every kernel accepts 64 segments. */
        frame_size = take(2) ? frame_size : size / 64 + 1 + take(frame_size);
    }
    send_cut(bytes, size, (int)frame_size);
}

/* The link has a request of its own outstanding, which the input may answer in any way. */
static void send_credit(void)
{
    struct credit_use use = {.address = &path.source, .qp = SLOT << 16, .charge = 1000, .is_local = true};
    struct credit_message message = {0};
    struct packet packet = {
        .opcode = OPCODE_CREDIT_REQUEST + take(2), .dest_qp = SLOT << 16, .length = CREDIT_SIZE + 1 - take(3)};
    struct frame_layout layout = frame_measure(&path, &packet);
    uint8_t frame[MAX_FRAME_HEAD] = {0};

    REQUIRE(credit_take(&receiver.accounts, &use, UINT32_MAX) <= (int)(MAX_CREDIT_WINDOW / use.charge) + 1);
    credit_ask(&receiver.accounts, &use, true, &message);
    message.slot = SLOT;
    message.window = 1U << take(32);
    credit_message_build(frame + layout.payload, &message);
    if (take(2))
        take_damage(frame + layout.payload, CREDIT_SIZE);
    frame_build(frame, &layout, &path, &packet);
    icrc_seal(&path, &(struct udp_fields){SENDER_PORT, settings()->port, 0}, frame, &layout);
    send_cut(frame, layout.size, 0);
}

static void play_round(void)
{
    uint8_t last[MAX_FRAME_HEAD];

    round_now = (struct round){.damaged = take(2)};
    for (uint32_t left = 1 + take(MAX_BATCHES); left; left--) {
        send_batch();
        if (take(2))
            send_credit();
    }
    send_cut(last, build_frame(last, &(struct packet){.opcode = OPCODE_SEND_ONLY, .psn = LAST_PSN}, 0), 0);
    while (!round_now.ended)
        link_receive(&links, 0);
    REQUIRE(round_now.damaged || round_now.taken == round_now.sent);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!sender) {
        links_init(&links, receive);
        links_add(&links, &receiver.link, &udp_ops);
        receiver.sockets[0] = (struct udp_socket){.channel = {&receiver.link},
                                                  .buffer_size = 1 << 18,
                                                  .fd = open_socket(settings()->port, SENDER_PORT),
                                                  .address = path.destination,
                                                  .port = &port,
                                                  .receives = true,
                                                  .polled_until = 1};
        sender = open_socket(SENDER_PORT, settings()->port);
    }
    receiver.rx.count = 0;
    receiver.accounts = (struct credit_accounts){0};
    receiver.grants = (struct credit_grants){0};
    input = (struct input){data, size};
    for (int rounds = 0; rounds < MAX_ROUNDS && input.left; rounds++)
        play_round();
    return 0;
}
