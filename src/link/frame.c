/* Frames in UDP datagrams, as the links, the fault stage and the capture all see them. */
#include "link/frame.h"

#include "link/link.h"
#include "os/settings.h"
#include "wire/credit.h"

struct path link_wire_path(const struct path *path, const struct packet *packet)
{
    struct path marked = *path;

    marked.traffic_class &= ~ECN_MASK;
    if (!opcode_is_unreliable(packet->opcode))
        marked.traffic_class |= ECN_CAPABLE;
    return marked;
}

struct udp_fields link_udp_fields(unsigned index)
{
    return (struct udp_fields){settings()->port, settings()->port, (uint16_t)index};
}

bool link_check_frame(struct links *links, struct port *port, struct datagram *datagram, struct arrival *arrival)
{
    struct frame_layout layout;

    arrival->path = datagram->path;
    arrival->port = port;
    arrival->datagram = datagram;
    enum parse_result result = frame_parse(&arrival->packet, &layout, &arrival->path, datagram->frame, datagram->size);
    arrival->known_opcode = result == PARSE_OK;
    if (result != PARSE_OK && result != PARSE_UNKNOWN_OPCODE) {
        recorder_received(links, datagram);
        port_count(port, COUNTER_DROPPED_PACKETS, 1);
        return false;
    }
    if (!icrc_check(&arrival->path, &datagram->udp, datagram->frame, &layout)) {
        recorder_received(links, datagram);
        port_count(port, COUNTER_BAD_ICRC, 1);
        if (arrival->path.format == LINK_ROCE)
            nat_examine(links, datagram, &layout, arrival->packet.dest_qp);
        return false;
    }
    return true;
}

void link_receive_frame(struct links *links, struct port *port, struct datagram *datagram, uint64_t now)
{
    struct arrival arrival;

    /* A request for credit that the broker has passed on says nothing of the room on the way, and gets no answer. */
    if (link_check_frame(links, port, datagram, &arrival) && !opcode_is_credit(arrival.packet.opcode))
        links->receiver(links, &arrival, now);
}

void link_receive_datagram(struct links *links, const struct datagram *datagram, uint64_t now)
{
    struct port *port = link_find_port(links, &datagram->path.destination);
    struct datagram copy = *datagram;

    if (port)
        link_receive_frame(links, port, &copy, now);
}
