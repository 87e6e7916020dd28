#include "link/capture/recorder.h"

#include <errno.h>
#include <stdatomic.h>

#include "base/bytes.h"
#include "link/link.h"
#include "os/clock.h"
#include "os/log.h"
#include "wire/crc32.h"

static void give_up(int error)
{
    errno = error;
    log_print(LOG_WARN, "cannot write the capture %s: %m; going on without it", settings()->pcap);
}

void recorder_start(struct links *links)
{
    if (links->recorder.tried || !settings()->pcap)
        return;
    links->recorder.tried = true;
    int error = pcapng_open(&links->recorder.file, settings()->pcap, PCAPNG_JOIN);
    if (error)
        give_up(error);
    links->recorder.recording = !error;
}

void recorder_forget(struct links *links)
{
    /* After a failure the parent has given the one warning. */
    if (links->recorder.recording)
        links->recorder.tried = false;
    links->recorder.recording = false;
}

bool recorder_is_on(const struct links *links)
{
    return atomic_load_explicit(&links->recorder.recording, memory_order_relaxed);
}

static uint64_t member_key(const struct gid *address, uint8_t slot)
{
    return (uint64_t)crc32_update(0, address, sizeof *address) << 24 | (uint64_t)settings()->port << 8 | slot;
}

void recorder_add_address(struct links *links, const struct gid *address)
{
    if (!recorder_is_on(links))
        return;
    pcapng_claim(&links->recorder.file, member_key(address, fabric_slot()));
    if (links->recorder.file.regular)
        fabric_share_capture(links->recorder.file.probe);
}

bool recorder_is_shared_with(const struct links *links, const struct gid *address, uint32_t qp_number)
{
    return recorder_is_on(links) && pcapng_is_claimed(&links->recorder.file, member_key(address, qpn_slot(qp_number)));
}

uint32_t recorder_tag(const struct links *links)
{
    return recorder_is_on(links) ? (uint32_t)(links->recorder.file.identity % PSN_MASK) + 1 : 0;
}

static uint64_t add_words(uint64_t sum, const uint8_t *bytes, size_t size)
{
    for (size_t at = 0; at + 1 < size; at += 2)
        sum += get_be16(bytes + at);
    return size % 2 ? sum + ((uint64_t)bytes[size - 1] << 8) : sum;
}

static uint16_t udp_checksum(const struct path *path, const uint8_t *udp, size_t size)
{
    size_t skipped = gid_is_ipv4(&path->destination) ? 12 : 0;
    uint64_t sum = add_words(NEXT_HEADER_UDP + size, udp, size);

    sum = add_words(sum, path->source.raw + skipped, sizeof path->source - skipped);
    sum = add_words(sum, path->destination.raw + skipped, sizeof path->destination - skipped);
    return (uint16_t)(0xffff - sum % 0xffff);
}

/* `mark` is where the frame has BTH_RECORDED, or 0. */
static void record(struct links *links, const struct datagram *datagram, uint32_t mark, bool outbound,
                   const char *comment)
{
    uint8_t bytes[GRH_SIZE + UDP_HEADER_SIZE + MAX_FRAME_SIZE];
    size_t size = MIN(datagram->size, MAX_FRAME_SIZE);
    uint8_t *udp = bytes + ip_header_build(bytes, &datagram->path, (uint16_t)datagram->size, datagram->udp.ip_id);
    uint8_t *frame = udp + UDP_HEADER_SIZE;

    put_be16(udp, datagram->udp.source_port);
    put_be16(udp + 2, datagram->udp.destination_port);
    put_be32(udp + 4, (uint32_t)(UDP_HEADER_SIZE + datagram->size) << 16);
    memcpy(frame, datagram->frame, size);
    if (mark)
        frame[mark] &= ~BTH_RECORDED;
    put_be16(udp + 6, udp_checksum(&datagram->path, udp, UDP_HEADER_SIZE + size));

    int saved_errno = errno;
    struct pcapng_packet packet = {.bytes = bytes,
                                   .size = (uint32_t)(frame + size - bytes),
                                   .original_size = (uint32_t)(frame - bytes + datagram->size),
                                   .time = clock_read(CLOCK_REALTIME),
                                   .outbound = outbound,
                                   .comment = comment};
    int error = pcapng_append(&links->recorder.file, &packet);
    if (error && atomic_exchange(&links->recorder.recording, false))
        give_up(error);
    errno = saved_errno;
}

/* Where a frame's mark is, or 0 if it cannot be decoded. */
static uint32_t find_mark(const struct datagram *datagram, struct packet *packet)
{
    struct path path = datagram->path;
    struct frame_layout layout;
    return frame_parse(packet, &layout, &path, datagram->frame, datagram->size) == PARSE_OK
               ? layout.bth + BTH_VARIANT_BYTE
               : 0;
}

void recorder_sent(struct links *links, const struct datagram *datagram, const char *comment)
{
    struct packet packet;
    record(links, datagram, find_mark(datagram, &packet), true, comment);
}

static bool sender_has_recorded(const struct links *links, const struct datagram *datagram)
{
    struct packet packet;
    uint32_t mark = find_mark(datagram, &packet);

    if (!mark)
        return false;
    if (packet.dest_qp == QPN_GSI)
        return packet.psn == recorder_tag(links);
    if (packet.dest_qp == QPN_MULTICAST)
        return opcode_has(packet.opcode, HAS_DETH) &&
               recorder_is_shared_with(links, &datagram->path.source, packet.source_qp);
    return datagram->frame[mark] & BTH_RECORDED;
}

void recorder_received(struct links *links, const struct datagram *datagram)
{
    if (recorder_is_on(links) && !sender_has_recorded(links, datagram))
        record(links, datagram, 0, false, NULL);
}

void recorder_arrived(struct links *links, const struct arrival *arrival)
{
    if (arrival->datagram) {
        recorder_received(links, arrival->datagram);
        return;
    }
    for (uint32_t i = 0; recorder_is_on(links) && !arrival->recorded && i < packet_count(&arrival->packet); i++) {
        uint8_t frame[MAX_FRAME_SIZE];
        struct packet packet = arrival->packet;
        packet_narrow(&packet, i, 1);
        if (packet.length > MAX_MTU)
            return;

        struct frame_layout layout = frame_measure(&arrival->path, &packet);
        struct datagram datagram = {link_wire_path(&arrival->path, &packet), link_udp_fields(0), frame, layout.size};
        datagram.path.traffic_class |= arrival->path.traffic_class & ECN_MASK;
        frame_build(frame, &layout, &datagram.path, &packet);
        if (packet.length)
            memcpy(frame + layout.payload, packet.payload, packet.length);
        icrc_seal(&datagram.path, &datagram.udp, frame, &layout);
        if (arrival->damaged)
            frame[layout.icrc] ^= 1;
        record(links, &datagram, 0, false, NULL);
    }
}
