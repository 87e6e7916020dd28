#include "wire/mad.h"

#include "base/bytes.h"
#include "base/util.h"

enum { MAD_HEADER_SIZE = 24, REQ_GIDS = 56, REJ_INFORMATION_LENGTH = 9, REJ_INFORMATION = 12 };

/* A REP's Q_Key serves only reliable datagrams. Behind this mark it holds the TCP port. */
enum { REP_QKEY = 8, TCP_PORT_MARK = 0x7572 };

/* Base version 1, the CM's class, class version 2, and the method Send. */
#define CM_MAD_PREFIX 0x01070203U

/* `width` bits of a member from its bit `shift` up, found `at` bits after the MAD header, top bit first. */
struct field {
    uint16_t member, member_size;
    uint16_t at, width, shift;
};

#define PART(name, byte, top_bit, width, shift)                                                                        \
    {                                                                                                                  \
        offsetof(struct cm_message, name), sizeof((struct cm_message *)0)->name, (byte)*8 + 7 - (top_bit), width,      \
            shift                                                                                                      \
    }
#define BITS(name, byte, top_bit, width) PART(name, byte, top_bit, width, 0)
#define BYTES(name, byte, count) BITS(name, byte, 7, (count)*8)
#define BOTH_IDS BYTES(local_id, 0, 4), BYTES(remote_id, 4, 4)

static const struct field req_fields[] = {
    BYTES(local_id, 0, 4),
    BYTES(ece_vendor, 5, 3),
    BYTES(service_id, 8, 8),
    BYTES(guid, 16, 8),
    BYTES(qkey, 28, 4),
    BYTES(qpn, 32, 3),
    BYTES(responder_resources, 35, 1),
    BYTES(eec, 36, 3),
    BYTES(initiator_depth, 39, 1),
    BITS(remote_response_timeout, 43, 7, 5),
    BITS(transport, 43, 2, 2),
    BITS(flow_control, 43, 0, 1),
    BYTES(starting_psn, 44, 3),
    BITS(local_response_timeout, 47, 7, 5),
    BITS(retry_count, 47, 2, 3),
    BYTES(pkey, 48, 2),
    BITS(mtu, 50, 7, 4),
    BITS(rnr_retry_count, 50, 2, 3),
    BITS(max_retries, 51, 7, 4),
    BITS(srq, 51, 3, 1),
    BITS(extended_transport, 51, 2, 3),
    BYTES(local_lid, 52, 2),
    BYTES(remote_lid, 54, 2),
    BITS(flow_label, 88, 7, 20),
    BITS(rate, 91, 5, 6),
    BYTES(traffic_class, 92, 1),
    BYTES(hop_limit, 93, 1),
    BITS(service_level, 94, 7, 4),
    BITS(subnet_local, 94, 3, 1),
    BITS(ack_timeout, 95, 7, 5),
};

static const struct field rep_fields[] = {
    BOTH_IDS,
    BYTES(qkey, 8, 4),
    BYTES(qpn, 12, 3),
    PART(ece_vendor, 15, 7, 8, 16),
    BYTES(eec, 16, 3),
    PART(ece_vendor, 19, 7, 8, 8),
    BYTES(starting_psn, 20, 3),
    BYTES(ece_vendor, 23, 1),
    BYTES(responder_resources, 24, 1),
    BYTES(initiator_depth, 25, 1),
    BITS(ack_delay, 26, 7, 5),
    BITS(flow_control, 26, 0, 1),
    BITS(rnr_retry_count, 27, 7, 3),
    BITS(srq, 27, 4, 1),
    BYTES(guid, 28, 8),
};

static const struct field sidr_rep_fields[] = {
    BYTES(remote_id, 0, 4), BYTES(status, 4, 1),      PART(ece_vendor, 6, 7, 16, 8),
    BYTES(qpn, 8, 3),       BYTES(ece_vendor, 11, 1), BYTES(service_id, 12, 8),
    BYTES(qkey, 20, 4),
};

static const struct field sidr_req_fields[] = {BYTES(local_id, 0, 4), BYTES(pkey, 4, 2), BYTES(service_id, 8, 8)};
static const struct field mra_fields[] = {BOTH_IDS, BITS(subject, 8, 7, 2), BITS(service_timeout, 9, 7, 5)};
static const struct field rej_fields[] = {BOTH_IDS, BITS(subject, 8, 7, 2), BYTES(status, 10, 2)};
static const struct field dreq_fields[] = {BOTH_IDS, BYTES(qpn, 8, 3)};
static const struct field id_fields[] = {BOTH_IDS};

/* Private data runs from its offset to the end of the MAD. */
static const struct layout {
    const char *name;
    const struct field *fields;
    size_t field_count, private_data;
} layouts[] = {
#define LAYOUT(name, fields, private_data) [CM_##name - CM_REQ] = {#name, fields, ARRAY_SIZE(fields), private_data}
    LAYOUT(REQ, req_fields, 140),
    LAYOUT(MRA, mra_fields, 10),
    LAYOUT(REJ, rej_fields, 84),
    LAYOUT(REP, rep_fields, 36),
    LAYOUT(RTU, id_fields, 8),
    LAYOUT(DREQ, dreq_fields, 12),
    LAYOUT(DREP, id_fields, 8),
    LAYOUT(SIDR_REQ, sidr_req_fields, 16),
    LAYOUT(SIDR_REP, sidr_rep_fields, 96),
};

const char *cm_type_name(enum cm_type type)
{
    return layouts[type - CM_REQ].name;
}

size_t cm_private_data_size(enum cm_type type)
{
    return MAD_SIZE - MAD_HEADER_SIZE - layouts[type - CM_REQ].private_data;
}

static uint64_t read_member(const struct cm_message *message, const struct field *field)
{
    const void *member = (const char *)message + field->member;
    switch (field->member_size) {
    case 1:
        return *(const uint8_t *)member;
    case 2:
        return *(const uint16_t *)member;
    case 4:
        return *(const uint32_t *)member;
    default:
        return *(const uint64_t *)member;
    }
}

static void add_to_member(struct cm_message *message, const struct field *field, uint64_t bits)
{
    void *member = (char *)message + field->member;
    if (field->member_size == 1)
        *(uint8_t *)member |= (uint8_t)bits;
    else if (field->member_size == 2)
        *(uint16_t *)member |= (uint16_t)bits;
    else if (field->member_size == 4)
        *(uint32_t *)member |= (uint32_t)bits;
    else
        *(uint64_t *)member |= bits;
}

/* Every field lies within the 8 bytes that start with its first. */
static void build_field(uint8_t *body, const struct field *field, uint64_t value)
{
    uint8_t *at = body + field->at / 8;
    put_be64(at, get_be64(at) | value >> field->shift << (64 - field->width) >> field->at % 8);
}

static uint64_t parse_field(const uint8_t *body, const struct field *field)
{
    return get_be64(body + field->at / 8) << field->at % 8 >> (64 - field->width) << field->shift;
}

/* The port, and 48 bits that no other sender's ID will have by chance. */
uint64_t mad_id_with_port(uint32_t local_id, uint16_t tcp_port)
{
    uint64_t state = (uint64_t)TCP_PORT_MARK << 48 | (uint64_t)tcp_port << 32 | local_id;
    return random_next(&state) << 16 | tcp_port;
}

void mad_build(uint8_t mad[MAD_SIZE], const struct cm_message *message)
{
    const struct layout *layout = &layouts[message->type - CM_REQ];
    uint8_t *body = mad + MAD_HEADER_SIZE;

    memset(mad, 0, MAD_SIZE);
    put_be32(mad, CM_MAD_PREFIX);
    put_be64(mad + 8, message->transaction_id);
    put_be16(mad + 16, message->type);
    put_be32(mad + 20, message->ece_options);
    for (size_t i = 0; i < layout->field_count; i++)
        build_field(body, &layout->fields[i], read_member(message, &layout->fields[i]));
    memcpy(body + layout->private_data, message->private_data, cm_private_data_size(message->type));

    if (message->type == CM_REQ) {
        memcpy(body + REQ_GIDS, &message->local_gid, sizeof(struct gid));
        memcpy(body + REQ_GIDS + sizeof(struct gid), &message->remote_gid, sizeof(struct gid));
    } else if (message->type == CM_REJ && message->status == REJECT_TIMEOUT) {
        body[REJ_INFORMATION_LENGTH] = sizeof message->guid << 1;
        put_be64(body + REJ_INFORMATION, message->guid);
    } else if (message->type == CM_REP && message->tcp_port) {
        put_be32(body + REP_QKEY, TCP_PORT_MARK << 16 | message->tcp_port);
    }
}

bool mad_parse(struct cm_message *message, const uint8_t mad[MAD_SIZE])
{
    uint16_t type = get_be16(mad + 16);
    if (get_be32(mad) != CM_MAD_PREFIX || type < CM_REQ || type > CM_SIDR_REP)
        return false;
    const struct layout *layout = &layouts[type - CM_REQ];
    const uint8_t *body = mad + MAD_HEADER_SIZE;

    *message = (struct cm_message){.type = type, .transaction_id = get_be64(mad + 8)};
    message->ece_options = get_be32(mad + 20);
    for (size_t i = 0; i < layout->field_count; i++)
        add_to_member(message, &layout->fields[i], parse_field(body, &layout->fields[i]));
    memcpy(message->private_data, body + layout->private_data, cm_private_data_size(type));

    if (type == CM_REQ) {
        memcpy(&message->local_gid, body + REQ_GIDS, sizeof(struct gid));
        memcpy(&message->remote_gid, body + REQ_GIDS + sizeof(struct gid), sizeof(struct gid));
        if (message->transaction_id == mad_id_with_port(message->local_id, (uint16_t)message->transaction_id))
            message->tcp_port = (uint16_t)message->transaction_id;
    } else if (type == CM_REP && message->qkey >> 16 == TCP_PORT_MARK) {
        message->tcp_port = (uint16_t)message->qkey;
    } else if (type == CM_REJ && message->status == REJECT_TIMEOUT) {
        message->guid = get_be64(body + REJ_INFORMATION);
    }
    return true;
}

struct packet mad_packet(const uint8_t mad[MAD_SIZE])
{
    return (struct packet){.opcode = SERVICE_UD | OPCODE_SEND_ONLY,
                           .pkey = DEFAULT_PKEY,
                           .dest_qp = QPN_GSI,
                           .source_qp = QPN_GSI,
                           .qkey = GSI_QKEY,
                           .length = MAD_SIZE,
                           .payload = mad};
}

bool packet_is_mad(const struct packet *packet)
{
    /* Limited members of the default partition may talk to us too. */
    return packet->opcode == (SERVICE_UD | OPCODE_SEND_ONLY) && packet->dest_qp == QPN_GSI &&
           packet->qkey == GSI_QKEY && (packet->pkey | 0x8000) == DEFAULT_PKEY && packet->length == MAD_SIZE;
}

void cm_ip_header_build(uint8_t out[CM_IP_HEADER_SIZE], const struct cm_ip_header *header)
{
    bool ipv4 = gid_is_ipv4(&header->destination);

    put_be32(out, (ipv4 ? 4U : 6U) << 20 | header->source_port);
    memcpy(out + 4, &header->source, sizeof header->source);
    memcpy(out + 20, &header->destination, sizeof header->destination);
    if (ipv4) {
        /* Unlike a GID, the address has only zeros before it. */
        memset(out + 4, 0, 12);
        memset(out + 20, 0, 12);
    }
}

bool cm_ip_header_parse(struct cm_ip_header *header, const uint8_t bytes[CM_IP_HEADER_SIZE])
{
    unsigned version = bytes[1] >> 4;

    header->source_port = get_be16(bytes + 2);
    memcpy(&header->source, bytes + 4, sizeof header->source);
    memcpy(&header->destination, bytes + 20, sizeof header->destination);
    if (version == 4) {
        header->source = gid_from_ipv4(bytes + 16);
        header->destination = gid_from_ipv4(bytes + 32);
    }
    return bytes[0] == 0 && (version == 4 || version == 6);
}
