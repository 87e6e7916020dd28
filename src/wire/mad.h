/* The connection manager's messages, each one management datagram (MAD) from QP 1 to QP 1. */
#pragma once

#include "wire/packet.h"
#include "wire/path.h"

enum { MAD_SIZE = 256, CM_MAX_PRIVATE_DATA = 224, CM_IP_HEADER_SIZE = 36, PERMISSIVE_LID = 0xffff };

#define GSI_QKEY 0x80010000U

/* The MAD's attribute ID. */
enum cm_type { CM_REQ = 0x10, CM_MRA, CM_REJ, CM_REP, CM_RTU, CM_DREQ, CM_DREP, CM_SIDR_REQ, CM_SIDR_REP };

/* What an MRA or REJ answers. */
enum cm_subject { SUBJECT_REQ, SUBJECT_REP, SUBJECT_OTHER };

/* With CM_EXTENDED, an extended service of 1 is XRC. */
enum cm_transport { CM_RC, CM_UC, CM_RD, CM_EXTENDED };

enum reject_reason {
    REJECT_NO_RESOURCES = 3,
    REJECT_TIMEOUT = 4,
    REJECT_BAD_SERVICE_ID = 8,
    REJECT_BAD_TRANSPORT = 9,
    REJECT_STALE = 10,
    REJECT_BAD_GID = 12,
    REJECT_BAD_MTU = 26,
    REJECT_CONSUMER = 28,
    REJECT_VENDOR_OPTION = 35,
};

enum sidr_status { SIDR_SUCCESS, SIDR_UNSUPPORTED, SIDR_REJECTED };

/* Any message, decoded. "Local" means its sender. A field that the type lacks is ignored, and parsed as 0. */
struct cm_message {
    uint16_t type;
    uint64_t transaction_id;
    uint32_t local_id, remote_id; /* a SIDR request ID is local in the request, and remote in the reply */
    uint64_t service_id;
    uint64_t guid;                    /* also a REJ's additional information, with REJECT_TIMEOUT */
    uint32_t qpn;                     /* in a DREQ, the receiver's */
    uint32_t eec, qkey, starting_psn; /* an XRC target's REP has its QPN in `eec` */
    uint32_t ece_vendor, ece_options;
    uint16_t pkey;
    /* uroce's own, in a REQ or REP (cm/peer_exit.h). A REQ that has one must have the ID of mad_id_with_port. */
    uint16_t tcp_port;
    uint16_t status; /* a REJ's reason or a SIDR_REP's status */
    uint8_t subject;
    uint8_t responder_resources, initiator_depth, flow_control, srq, retry_count, rnr_retry_count;
    uint8_t transport, extended_transport, mtu; /* `mtu` is a code, as in the verbs API */
    uint8_t max_retries;
    /* These are codes: t stands for 4.096 us * 2^t. */
    uint8_t remote_response_timeout, local_response_timeout, ack_timeout, ack_delay, service_timeout;

    /* A REQ's primary path. */
    struct gid local_gid, remote_gid;
    uint16_t local_lid, remote_lid;
    uint32_t flow_label;
    uint8_t rate, traffic_class, hop_limit, service_level, subnet_local;

    uint8_t private_data[CM_MAX_PRIVATE_DATA];
};

/* "REQ", "SIDR_REP" and so on. */
const char *cm_type_name(enum cm_type type);

size_t cm_private_data_size(enum cm_type type);

/* A transaction ID that names a TCP port to uroce, and is as good as any other to the rest. */
uint64_t mad_id_with_port(uint32_t local_id, uint16_t tcp_port);

void mad_build(uint8_t mad[MAD_SIZE], const struct cm_message *message);

/* False for a MAD that is none of the messages above. */
bool mad_parse(struct cm_message *message, const uint8_t mad[MAD_SIZE]);

/* The packet that carries a MAD, and whether a packet is such a one. */
struct packet mad_packet(const uint8_t mad[MAD_SIZE]);
bool packet_is_mad(const struct packet *packet);

/* What the RDMA IP CM puts first in the private data of a REQ or SIDR_REQ. */
struct cm_ip_header {
    struct gid source, destination;
    uint16_t source_port;
};

void cm_ip_header_build(uint8_t out[CM_IP_HEADER_SIZE], const struct cm_ip_header *header);
bool cm_ip_header_parse(struct cm_ip_header *header, const uint8_t bytes[CM_IP_HEADER_SIZE]);

/* The RDMA IP CM's service IDs. */
static inline uint64_t cm_service_id(uint16_t space, uint16_t port)
{
    return (uint64_t)space << 16 | port;
}
