/* The CM's messages, against what Linux's rxe sent. The expected values are tshark's reading of the same files. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <stdio.h>

#include "base/bytes.h"
#include "base/util.h"
#include "wire/frame.h"
#include "wire/mad.h"

enum { PCAP_HEADER = 24, RECORD_HEADER = 16, ETHERNET_HEADER = 14, MAX_MESSAGES = 16 };

static struct cm_message messages[MAX_MESSAGES];

/* Checks that each MAD of a capture is rebuilt bit for bit, and that their types are as listed. */
static void load(const char *name, const char *expected_types)
{
    static uint8_t bytes[1 << 16];
    char path[512], types[128] = "";
    snprintf(path, sizeof path, "%s/%s.pcap", CAPTURES, name);
    FILE *file = fopen(path, "rb");
    assert_non_null(file);
    const uint8_t *end = bytes + fread(bytes, 1, sizeof bytes, file);
    fclose(file);

    struct cm_message *message = messages;
    for (const uint8_t *record = bytes + PCAP_HEADER, *next; record < end; record = next) {
        const uint8_t *ip = record + RECORD_HEADER + ETHERNET_HEADER;
        const uint8_t *frame = ip + (ip[0] >> 4 == 4 ? IPV4_HEADER_SIZE : GRH_SIZE) + UDP_HEADER_SIZE;
        struct packet packet;
        uint8_t rebuilt[MAD_SIZE];

        next = record + RECORD_HEADER + get_le32(record + 8);
        assert_int_equal(frame_parse(&packet, &(struct frame_layout){0}, &(struct path){0}, frame, next - frame),
                         PARSE_OK);
        if (!packet_is_mad(&packet))
            continue;
        assert_true(message < messages + MAX_MESSAGES && mad_parse(message, packet.payload));
        mad_build(rebuilt, message);
        assert_memory_equal(rebuilt, packet.payload, MAD_SIZE);
        snprintf(types + strlen(types), sizeof types - strlen(types), "%s ", cm_type_name(message++->type));
    }
    assert_string_equal(types, expected_types);
}

static void check_ip_header(const struct cm_message *request, uint16_t source_port)
{
    struct cm_ip_header header;
    uint8_t rebuilt[CM_IP_HEADER_SIZE];

    assert_true(cm_ip_header_parse(&header, request->private_data));
    assert_int_equal(header.source_port, source_port);
    assert_true(gid_equal(&header.source, &request->local_gid));
    assert_true(gid_equal(&header.destination, &request->remote_gid));
    cm_ip_header_build(rebuilt, &header);
    assert_memory_equal(rebuilt, request->private_data, sizeof rebuilt);
}

static void connection_over_ipv4(void **state)
{
    const struct cm_message *req = &messages[0], *rep = &messages[1];

    load("cm-rping", "REQ REP RTU DREQ DREP ");
    assert_int_equal(req->local_id, 0x3f70560c);
    assert_int_equal(req->service_id, cm_service_id(0x106, 7174));
    assert_int_equal(req->guid, 0x007700fffe000003);
    assert_int_equal(req->qpn, 0x20);
    assert_int_equal(req->starting_psn, 0x45ceea);
    assert_int_equal(req->remote_response_timeout, 20);
    assert_int_equal(req->retry_count, 7);
    assert_int_equal(req->mtu, 5);
    assert_int_equal(req->max_retries, 15);
    assert_int_equal(req->hop_limit, 64);
    assert_int_equal(req->ack_timeout, 17);
    assert_int_equal(req->flow_label, (31 * 0x950c + 7174) & 0xfffff);
    check_ip_header(req, 0x950c);
    assert_int_equal(rep->remote_id, req->local_id);
    assert_int_equal(rep->starting_psn, 0x29b562);
    assert_int_equal(rep->ack_delay, 15);
    assert_int_equal(rep->rnr_retry_count, 7);
    assert_int_equal(rep->guid, 0x007700fffe000002);
}

static void connection_over_ipv6(void **state)
{
    load("ipv6-cm-rping", "REQ REP RTU DREQ DREP ");
    check_ip_header(&messages[0], get_be16(messages[0].private_data + 2));
}

static void rejects(void **state)
{
    load("cm-reject-no-listener", "REQ REJ ");
    assert_int_equal(messages[1].status, REJECT_BAD_SERVICE_ID);
    load("cm-reject-consumer", "REQ REJ ");
    assert_int_equal(messages[1].status, REJECT_CONSUMER);
    assert_string_equal(messages[1].private_data, "no thanks");
}

static void datagram_service(void **state)
{
    load("cm-sidr-udaddy", "SIDR_REQ SIDR_REP ");
    assert_int_equal(messages[1].remote_id, messages[0].local_id);
    assert_int_equal(messages[1].qkey, 0x01234567);
    load("cm-sidr-no-listener", "SIDR_REQ SIDR_REP ");
    assert_int_equal(messages[1].status, SIDR_UNSUPPORTED);
}

static void vendor_id_is_split_over_reserved_bytes(void **state)
{
    struct cm_message parsed;
    uint8_t mad[MAD_SIZE];

    mad_build(mad, &(struct cm_message){.type = CM_REP, .ece_vendor = 0x112233, .ece_options = 9});
    assert_true(mad[24 + 15] == 0x11 && mad[24 + 19] == 0x22 && mad[24 + 23] == 0x33 && mad[23] == 9);
    assert_true(mad_parse(&parsed, mad));
    assert_int_equal(parsed.ece_vendor, 0x112233);
}

static void other_datagrams_are_refused(void **state)
{
    struct cm_message parsed;
    uint8_t mad[MAD_SIZE] = {0};
    struct packet packet = mad_packet(mad);

    for (unsigned at = 0; at < 4; at++) {
        mad_build(mad, &(struct cm_message){.type = CM_RTU});
        mad[at]++;
        assert_false(mad_parse(&parsed, mad));
    }
    mad_build(mad, &(struct cm_message){.type = CM_SIDR_REP});
    mad[17]++;
    assert_false(mad_parse(&parsed, mad));
    assert_false(cm_ip_header_parse(&(struct cm_ip_header){0}, (uint8_t[CM_IP_HEADER_SIZE]){0, 0x50}));
    assert_true(packet_is_mad(&packet));
    packet.qkey++;
    assert_false(packet_is_mad(&packet));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(connection_over_ipv4),
        cmocka_unit_test(connection_over_ipv6),
        cmocka_unit_test(rejects),
        cmocka_unit_test(datagram_service),
        cmocka_unit_test(vendor_id_is_split_over_reserved_bytes),
        cmocka_unit_test(other_datagrams_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
