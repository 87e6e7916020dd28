#include "wire/describe.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "wire/aeth.h"
#include "wire/tid_grant.h"

#define ADD(name, value, style) (fields[count++] = (struct field){name, value, FIELD_##style})

size_t bth_fields(struct field *fields, const struct packet *packet)
{
    size_t count = 0;

    ADD("qp", packet->dest_qp, HEX);
    ADD("psn", packet->psn, DECIMAL);
    ADD("pkey", packet->pkey, HEX);
    ADD("ack_request", packet->ack_request, FLAG);
    ADD("solicited", packet->solicited, FLAG);
    ADD("migrated", packet->migrated, FLAG);
    ADD("fecn", packet->fecn, FLAG);
    ADD("becn", packet->becn, FLAG);
    ADD("opfn", packet->opfn, FLAG);
    return count;
}

static size_t kdeth_fields(struct field *fields, const struct packet *packet)
{
    const struct kdeth *kdeth = &packet->kdeth;
    uint8_t opcode = packet->opcode;
    bool grants = opcode == OPCODE_TID_WRITE_RESPONSE || opcode == OPCODE_TID_READ_REQUEST;
    size_t count = 0;

    ADD("kdeth_version", kdeth->version, DECIMAL);
    ADD("job_key", kdeth->job_key, HEX);
    if (opcode_has(opcode, HAS_PAYLOAD) && !opcode_has(opcode, STARTS_MESSAGE)) {
        ADD("token", kdeth->token, HEX);
        ADD("offset", kdeth->offset, DECIMAL);
        ADD("suppress_header", kdeth->suppress_header, FLAG);
        ADD("interrupt", kdeth->interrupt, FLAG);
        ADD("serial", kdeth->flow_psn, DECIMAL);
    }
    if (grants)
        ADD("flow_psn", kdeth->flow_psn, DECIMAL);
    if (opcode == OPCODE_TID_ACK)
        ADD("resync_psn", kdeth->resync_psn, DECIMAL);
    if (opcode == OPCODE_TID_ACK || opcode == OPCODE_TID_READ_RESPONSE)
        ADD("verbs_psn", kdeth->verbs_psn, DECIMAL);
    if (grants || opcode == OPCODE_TID_ACK)
        ADD("flow_qp", kdeth->flow_qp, HEX);
    ADD("verbs_qp", kdeth->verbs_qp, HEX);
    return count;
}

static size_t grant_fields(struct field *fields, const struct packet *packet)
{
    struct tid_grant grant;
    size_t count = 0;

    if (!tid_grant_parse(&grant, packet))
        return 0;
    ADD("serial", grant.serial, DECIMAL);
    ADD("token", grant.token, HEX);
    ADD("segment_offset", grant.offset, DECIMAL);
    ADD("segment_length", grant.length, DECIMAL);
    ADD("wanted", grant.wanted, WIDE);
    ADD("finished_psn", grant.finished_psn, DECIMAL);
    ADD("repeated", grant.repeated, FLAG);
    ADD("behind", grant.behind, FLAG);
    ADD("stuck", grant.stuck, FLAG);
    return count;
}

size_t extension_fields(struct field *fields, const struct packet *packet)
{
    unsigned traits = opcode_table[packet->opcode].traits;
    size_t count = traits & HAS_KDETH ? kdeth_fields(fields, packet) : 0;

    if (traits & HAS_DETH) {
        ADD("qkey", packet->qkey, HEX);
        ADD("source_qp", packet->source_qp, HEX);
    }
    if (traits & HAS_XRCETH)
        ADD("srq", packet->srq_number, HEX);
    if (traits & HAS_FETH)
        ADD("flush", packet->flush, HEX);
    if (traits & (HAS_RETH | HAS_ATOMIC_ETH)) {
        ADD("address", packet->address, WIDE);
        ADD("rkey", packet->rkey, HEX);
    }
    if (traits & HAS_RETH)
        ADD("dma_length", packet->dma_length, DECIMAL);
    if (traits & HAS_ATOMIC_ETH) {
        ADD("swap_add", packet->swap_add, WIDE);
        ADD("compare", packet->compare, WIDE);
    }
    if (traits & HAS_AETH) {
        ADD("syndrome", packet->syndrome, HEX);
        ADD("msn", packet->msn, DECIMAL);
    }
    if (traits & HAS_ATOMIC_ACK_ETH)
        ADD("original", packet->original, WIDE);
    if (traits & HAS_IMMEDIATE)
        ADD("immediate", ntohl(packet->immediate), HEX);
    if (traits & HAS_IETH)
        ADD("invalidate_rkey", packet->invalidate_rkey, HEX);
    if (traits & HAS_PAYLOAD)
        ADD("length", packet->length, DECIMAL);
    return count + grant_fields(fields + count, packet);
}

const char *opcode_name(uint8_t opcode)
{
    return opcode_table[opcode].name ? opcode_table[opcode].name : "UNKNOWN";
}

const char *syndrome_name(uint8_t syndrome)
{
    switch (syndrome) {
    case NAK_PSN_SEQUENCE:
        return "NAK: PSN sequence error";
    case NAK_INVALID_REQUEST:
        return "NAK: invalid request";
    case NAK_REMOTE_ACCESS:
        return "NAK: remote access error";
    case NAK_REMOTE_OPERATION:
        return "NAK: remote operational error";
    default:
        break;
    }
    if ((syndrome & SYNDROME_KIND_MASK) == SYNDROME_ACK)
        return "ACK";
    return (syndrome & SYNDROME_KIND_MASK) == SYNDROME_RNR ? "RNR NAK" : "reserved syndrome";
}

/* Adds to the string in `out` as much as fits. */
__attribute__((format(printf, 3, 4))) static void append(char *out, size_t size, const char *format, ...)
{
    size_t used = strlen(out);
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(out + used, size - used, format, arguments);
    va_end(arguments);
}

static void append_fields(char *out, size_t size, const struct field *fields, size_t count)
{
    for (const struct field *field = fields; field < fields + count; field++) {
        if (field->style == FIELD_DECIMAL)
            append(out, size, " %s=%" PRIu64, field->name, field->value);
        else if (field->style != FIELD_FLAG)
            append(out, size, " %s=0x%" PRIx64, field->name, field->value);
        else if (field->value)
            append(out, size, " %s", field->name);
    }
}

const char *describe_gid(char out[GID_TEXT_SIZE], const struct gid *gid)
{
    if (gid_is_ipv4(gid))
        return inet_ntop(AF_INET, gid->raw + 12, out, GID_TEXT_SIZE);
    return inet_ntop(AF_INET6, gid->raw, out, GID_TEXT_SIZE);
}

const char *describe_path(char *out, size_t size, const struct path *path)
{
    static const struct gid none;
    char source[GID_TEXT_SIZE], destination[GID_TEXT_SIZE];
    bool has_gids = path->format == LINK_ROCE || !gid_equal(&path->destination, &none);

    out[0] = '\0';
    if (has_gids)
        append(out, size, "%s > %s", describe_gid(source, &path->source),
               describe_gid(destination, &path->destination));
    if (path->format != LINK_ROCE)
        append(out, size, "%s%s slid=%u dlid=%u sl=%u%s", has_gids ? " " : "", path->format == LINK_IB ? "9B" : "16B",
               path->source_lid, path->destination_lid, path->service_level, path->global ? " grh" : "");
    if ((path->traffic_class & ECN_MASK) == ECN_CONGESTED)
        append(out, size, " ecn=CE");
    return out;
}

const char *describe_bth(char *out, size_t size, const struct packet *packet)
{
    struct field fields[MAX_FIELDS];

    snprintf(out, size, "%s", opcode_name(packet->opcode));
    if (!opcode_table[packet->opcode].name)
        append(out, size, " opcode=0x%x", packet->opcode);
    append_fields(out, size, fields, bth_fields(fields, packet));
    return out;
}

static void append_syndrome(char *out, size_t size, uint8_t syndrome)
{
    unsigned code = syndrome & SYNDROME_CODE_MASK, kind = syndrome & SYNDROME_KIND_MASK;

    append(out, size, " (%s", syndrome_name(syndrome));
    if (kind == SYNDROME_RNR)
        append(out, size, ", wait %" PRIu64 " us", rnr_timer_decode(code) / 1000);
    else if (kind == SYNDROME_ACK && code != CREDITS_NOT_COUNTED)
        append(out, size, ", %u credits", credits_decode(code));
    append(out, size, ")");
}

/* OPFN is a compare-and-swap at the highest address, with a feature's parameters as the compare value. */
static void append_opfn(char *out, size_t size, uint64_t word)
{
    enum { FEATURE_TID = 1, PAGE = 4096 };
    unsigned feature = word & 0xf;
    const struct field tid[] = {
        {"context", word >> 56, FIELD_DECIMAL},
        {"qp_prefix", word >> 48 & 0xff, FIELD_HEX},
        {"segment", ((word >> 37 & 0x7ff) + 1) * PAGE, FIELD_DECIMAL},
        {"timeout", word >> 32 & 0x1f, FIELD_DECIMAL},
        {"urgent", word >> 25 & 1, FIELD_FLAG},
        {"version", word >> 22 & 7, FIELD_DECIMAL},
        {"job_key", word >> 16 & 0x3f, FIELD_HEX},
        {"reads", word >> 10 & 0x3f, FIELD_DECIMAL},
        {"writes", word >> 4 & 0x3f, FIELD_DECIMAL},
    };

    append(out, size, " (OPFN feature=%u", feature);
    if (feature == FEATURE_TID)
        append_fields(out, size, tid, sizeof tid / sizeof *tid);
    append(out, size, ")");
}

const char *describe_packet(char *out, size_t size, const struct packet *packet)
{
    struct field fields[MAX_FIELDS];

    describe_bth(out, size, packet);
    append_fields(out, size, fields, extension_fields(fields, packet));
    if (opcode_has(packet->opcode, HAS_AETH))
        append_syndrome(out, size, packet->syndrome);
    if (packet->opcode == OPCODE_COMPARE_SWAP && packet->address == UINT64_MAX)
        append_opfn(out, size, packet->compare);
    if (packet_count(packet) > 1)
        append(out, size, " (%u packets)", packet_count(packet));
    return out;
}
