#include "diag/reason.h"

#include <inttypes.h>

#include "os/log.h"
#include "wire/aeth.h"
#include "wire/describe.h"

struct rule_origins rule_origins;

static void add_no_receive(struct text *text, const struct qp *qp)
{
    if (qp->shares_receives || qp->service == SERVICE_XRC)
        text_add(text, "the shared receive queue of QP 0x%x is empty. Refill it with ibv_post_srq_recv", qp->number);
    else if (qp->rq.posted == 0)
        text_add(text, "no receive was ever posted on QP 0x%x. Call ibv_post_recv before the peer sends", qp->number);
    else
        text_add(text, "no receive is posted on QP 0x%x. Each message uses one up: post another", qp->number);
}

static void add_small_receive(struct text *text, const struct error_context *error)
{
    const struct diagnosis *why = error->why;
    bool whole = error->packet && opcode_has(error->packet->opcode, ENDS_MESSAGE);

    text_add(text, "the receive (");
    text_add_id(text, error->qp->responder.receive.wr_id);
    text_add(text, ") holds %" PRIu64 " bytes, but the message needs %s%" PRIu64, why->expected,
             whole ? "" : "at least ", why->actual);
    text_add(text, error->qp->service == SERVICE_UD
                       ? ". A UD receive starts with 40 bytes for the GRH: make it that much larger than the message"
                       : ". Post receives as large as the largest message");
}

static void add_message_length(struct text *text, const struct error_context *error)
{
    uint64_t length = error->why->actual, limit = error->why->expected;

    if (!error->request)
        text_add(text,
                 "it has %" PRIu64 " bytes where %" PRIu64 " were announced or are allowed. The sender's device "
                 "is at fault",
                 length, limit);
    else if (error->qp->service == SERVICE_UD)
        text_add(text, "a UD message must fit in one packet, and the port's MTU is %" PRIu64 ". Split it, or use RC",
                 limit);
    else if (limit == sizeof(uint64_t))
        text_add(text, "an atomic works on exactly 8 bytes. Give it one element of that length");
    else if (rule_origins.max_message_size)
        text_add(text, "%s's max_msg_sz is %" PRIu64 " bytes. Split the message", rule_origins.max_message_size, limit);
    else
        text_add(text, "a message may have at most %" PRIu64 " bytes. Split it", limit);
}

static void add_nak(struct text *text, const struct error_context *error)
{
    const struct send_wqe *request = error->request;
    unsigned traits = wr_table[request->opcode].traits;
    bool is_send = wr_table[request->opcode].completion == IBV_WC_SEND;

    if (error->why->actual == NAK_REMOTE_OPERATION) {
        text_add(text, "the peer could not carry it out. Check the lkey, address and rights of the peer's receive");
    } else if (error->why->actual == NAK_REMOTE_ACCESS && is_send) {
        text_add(text, "the peer refused access. Check the key that the SEND invalidates, and the peer's receive");
    } else if (error->why->actual == NAK_REMOTE_ACCESS) {
        text_add(text,
                 "the peer refused access to 0x%" PRIx64 " with rkey 0x%x. Check that its region is still "
                 "registered, covers the range and has the remote right",
                 request->remote.address, request->remote.rkey);
    } else {
        const char *to_check = "its qp_access_flags";
        if (is_send)
            to_check = "that its receive is large enough";
        else if (traits & WR_RD_ATOMIC)
            to_check = "its qp_access_flags and max_dest_rd_atomic, an atomic's 8-byte alignment";
        text_add(text, "the peer found the request invalid. Check %s, and that both QPs have the same path_mtu",
                 to_check);
    }
}

static void add_rnr_retries(struct text *text, const struct diagnosis *why)
{
    text_add(text, "the peer had no receive posted");
    if (why->expected)
        text_add(text, " through %" PRIu64 " %s, %g ms apart", why->expected, why->expected == 1 ? "retry" : "retries",
                 (double)rnr_timer_decode((unsigned)why->actual) / 1e6);
    else
        text_add(text, ", and rnr_retry is 0");
    text_add(text, ". Post its receives before sending, or set rnr_retry to 7 to wait for ever");
}

static void add_refusal(struct text *text, const struct error_context *error)
{
    uint64_t actual = error->why->actual, expected = error->why->expected;
    uint32_t number = error->qp->number;

    switch (error->why->cause) {
    case CAUSE_OPCODE_UNKNOWN:
        text_add(text, "opcode 0x%" PRIx64 " is not supported. Turn off the sender's vendor extensions", actual);
        break;
    case CAUSE_OPCODE_ORDER:
        text_add(text, "%s came %s. Check that one QP alone sends to QP 0x%x, starting at its rq_psn",
                 opcode_name((uint8_t)actual), expected ? "in the middle of another message" : "without a first packet",
                 number);
        break;
    case CAUSE_READ_RESOURCES:
        text_add(text,
                 "more READs and atomics are in flight than the max_dest_rd_atomic of QP 0x%x, which is %" PRIu64
                 ". Raise it to the requester's max_rd_atomic (responder_resources with rdma_cm)",
                 number, expected);
        break;
    case CAUSE_PACKET_LENGTH:
        text_add(text,
                 "a packet carries %" PRIu64 " bytes, but the path MTU of QP 0x%x is %" PRIu64
                 ". Give both QPs the same path_mtu",
                 actual, number, expected);
        break;
    case CAUSE_MISALIGNED:
        text_add(text, "the target at 0x%" PRIx64 " is not aligned to %" PRIu64 " bytes. Align remote_addr", actual,
                 expected);
        break;
    case CAUSE_XRC_SRQ:
        text_add(text,
                 "the XRC domain of QP 0x%x has no SRQ 0x%" PRIx64 ". Set remote_srqn to what ibv_get_srq_num "
                 "gives at the target",
                 number, actual);
        break;
    case CAUSE_NO_RECEIVE:
        add_no_receive(text, error->qp);
        break;
    case CAUSE_MESSAGE_LENGTH:
        add_message_length(text, error);
        break;
    default:
        add_small_receive(text, error);
    }
}

void reason_add_link_format(struct text *text, uint8_t theirs, uint8_t ours)
{
    text_add(text, "the peer uses --link %s, and this process --link %s. Give both the same", link_format_name(theirs),
             link_format_name(ours));
}

static void add_drop(struct text *text, const struct error_context *error)
{
    const struct qp *qp = error->qp;
    uint64_t actual = error->why->actual, expected = error->why->expected;

    switch (error->why->cause) {
    case CAUSE_QP_STATE:
        text_add(text, "QP 0x%x is still in %s. Take it to RTR before the peer sends", qp->number,
                 state_name((enum ibv_qp_state)actual));
        break;
    case CAUSE_SERVICE:
        text_add(text, "the sender's QP is %s, but QP 0x%x is %s. Check both qp_types and the QP number",
                 service_name((uint8_t)actual), qp->number,
                 qp->type == IBV_QPT_XRC_SEND ? "an XRC initiator" : service_name((uint8_t)expected));
        break;
    case CAUSE_ADDRESS:
        text_add(text,
                 "it was sent to %s, but QP 0x%x is at %s and connected to %s. Each side's dgid must be the GID "
                 "at the other's sgid_index",
                 gid_text(&error->path->destination).text, qp->number, gid_text(&qp->path.source).text,
                 gid_text(&qp->path.destination).text);
        break;
    case CAUSE_LINK_FORMAT:
        reason_add_link_format(text, (uint8_t)actual, (uint8_t)expected);
        break;
    case CAUSE_PKEY:
        text_add(text, "its P_Key is 0x%" PRIx64 ", but the port has only 0x%" PRIx64 ". Send in the default partition",
                 actual, expected);
        break;
    case CAUSE_QKEY:
        text_add(text,
                 "its Q_Key is 0x%" PRIx64 ", but QP 0x%x has 0x%" PRIx64 ". Set the sender's remote_qkey to that",
                 actual, qp->number, expected);
        break;
    default:
        text_add(text,
                 "its PSN is %" PRIu64 ", but QP 0x%x expects %" PRIu64 ". The sender's sq_psn must equal the "
                 "receiver's rq_psn",
                 actual, qp->number, expected);
    }
}

void reason_add_psn(struct text *text, uint32_t theirs, uint32_t ours)
{
    text_add(text, "the peer expects PSN %u, but was sent %u. The sender's sq_psn must equal the receiver's rq_psn",
             theirs, ours);
}

static void add_finding(struct text *text, const struct error_context *error)
{
    uint64_t actual = error->why->actual, expected = error->why->expected;

    switch (error->why->cause) {
    case CAUSE_REMOTE_NAK:
        add_nak(text, error);
        break;
    case CAUSE_NO_ANSWER:
        text_add(text,
                 "no answer came in %.1f s. Check that the peer is running with its QP in RTR or RTS, that each "
                 "side has the other's GID, QP number and PSN, and that UDP port %u is open both ways",
                 (double)actual / 1e9, settings()->port);
        if (settings()->fault)
            text_add(text, "; or else --fault is the cause");
        break;
    case CAUSE_PEER_PSN:
        reason_add_psn(text, (uint32_t)actual, (uint32_t)expected);
        break;
    case CAUSE_RNR_RETRIES:
        add_rnr_retries(text, error->why);
        break;
    case CAUSE_RESPONSE_KIND:
        text_add(text,
                 "the peer answered with %s, which does not fit. Check that both QPs have the same path_mtu, and "
                 "that no other QP is connected to this one",
                 opcode_name((uint8_t)actual));
        break;
    case CAUSE_RESPONSE_LENGTH:
        text_add(text,
                 "the response carries %" PRIu64 " bytes where %" PRIu64 " were due. Give both QPs the same "
                 "path_mtu",
                 actual, expected);
        break;
    case CAUSE_CQ_OVERRUN:
        text_add(text, "its completion queue overran. Poll it sooner, or give it room for all the work that can be "
                       "outstanding on its QPs");
        break;
    default:
        text_add(text, "the failure was injected. See --fault and `uroce fault`");
    }
}

/* The causes come in groups, in the order of their declaration. */
void reason_add(struct text *text, const struct error_context *error)
{
    enum cause cause = error->why->cause;

    if (cause <= CAUSE_MEMORY_FAULT || cause == CAUSE_QP_RIGHTS)
        reason_add_access(text, error);
    else if (cause < CAUSE_QP_STATE)
        add_refusal(text, error);
    else if (cause < CAUSE_REMOTE_NAK)
        add_drop(text, error);
    else
        add_finding(text, error);
}
