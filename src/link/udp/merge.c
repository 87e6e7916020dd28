/*
 * Makes runs of the frames of one datagram, so that their QP is looked up and locked, and their key pinned, only once.
 * A run's payload must be in one piece, so the pass that checks each ICRC also copies.
 */
#include "link/udp/udp.h"
#include "wire/run.h"

static bool parse(struct arrival *arrival, struct frame_layout *layout, const struct datagram *frame)
{
    arrival->path = frame->path;
    return frame_parse(&arrival->packet, layout, &arrival->path, frame->frame, frame->size) == PARSE_OK;
}

uint32_t udp_receive_run(struct udp_link *udp, struct datagram *first, uint32_t size, uint64_t now)
{
    struct links *links = udp->link.links;
    struct datagram frame = *first;
    struct arrival run, next;
    struct frame_layout layout;
    uint8_t *payload = udp->rx.run_payload;
    uint32_t done = (uint32_t)first->size;

    assert(done < size && size <= sizeof udp->rx.run_payload);
    /* Captures and faults take frames one by one, and so does the count of congestion marks. */
    if (stage_is_on(links) || (first->path.traffic_class & ECN_MASK) == ECN_CONGESTED)
        return 0;
    if (!parse(&run, &layout, &frame) || !run_is_open(&run.packet) ||
        !icrc_check_and_copy(&run.path, &frame.udp, frame.frame, &layout, payload))
        return 0;
    first->udp = frame.udp;
    for (; done < size && run_is_open(&run.packet); done += (uint32_t)frame.size) {
        frame.frame = first->frame + done;
        frame.size = MIN(first->size, size - done);
        frame.udp.ip_id++;
        if (!parse(&next, &layout, &frame) || !run_is_continued_by(&run.packet, &next.packet) ||
            memcmp(&next.path, &run.path, sizeof run.path) != 0 ||
            !icrc_check_and_copy(&next.path, &frame.udp, frame.frame, &layout, payload + run.packet.length))
            break;
        run_extend(&run.packet, &next.packet);
    }
    uint32_t count = packet_count(&run.packet);

    run.packet.payload = payload;
    run.port = udp->rx.socket->port;
    run.known_opcode = true;
    run.datagram = first;
    links->receiver(links, &run, now);
    return count;
}
