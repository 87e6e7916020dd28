/* What the device counts. Names that rxe or mlx5 also have mean the same here. */
#pragma once

#define COUNTERS(X)                                                                                                    \
    X(SENT_PACKETS, "sent_pkts")                                                                                       \
    X(SENT_BYTES, "sent_bytes") /* of payload */                                                                       \
    X(RECEIVED_PACKETS, "rcvd_pkts")                                                                                   \
    X(RECEIVED_BYTES, "rcvd_bytes")                                                                                    \
    X(SHARED_MEMORY_BYTES, "shm_sent_bytes")                                                                           \
    X(RESENT_PACKETS, "resent_pkts")                                                                                   \
    X(WRITE_REQUESTS, "rx_write_requests")                                                                             \
    X(READ_REQUESTS, "rx_read_requests")                                                                               \
    X(DUPLICATE_REQUESTS, "duplicate_request")                                                                         \
    X(OUT_OF_SEQUENCE, "out_of_seq_request")                                                                           \
    X(SEQUENCE_NAKS_RECEIVED, "rcvd_seq_err")                                                                          \
    X(IMPLIED_NAKS, "implied_nak_seq_err")                                                                             \
    X(RNR_NAKS_SENT, "send_rnr_err")                                                                                   \
    X(RNR_NAKS_RECEIVED, "rcvd_rnr_err")                                                                               \
    X(PROBES, "probes_sent")                                                                                           \
    X(TIMEOUTS, "local_ack_timeout_err")                                                                               \
    X(RETRIES_EXCEEDED, "retry_exceeded_err")                                                                          \
    X(RNR_RETRIES_EXCEEDED, "retry_rnr_exceeded_err")                                                                  \
    X(DROPPED_PACKETS, "rcvd_dropped_pkts")                                                                            \
    X(BAD_ICRC, "rcvd_icrc_err")                                                                                       \
    X(BAD_PKEY, "rcvd_pkey_err")                                                                                       \
    X(BAD_QKEY, "rcvd_qkey_err")                                                                                       \
    X(SEND_ERRORS, "send_err")                                                                                         \
    X(LINK_DOWNED, "link_downed")                                                                                      \
    X(ECN_MARKED, "np_ecn_marked_roce_packets")                                                                        \
    X(CNPS_SENT, "np_cnp_sent")                                                                                        \
    X(CNPS_HANDLED, "rp_cnp_handled")                                                                                  \
    X(OPFN_AGREED, "opfn_agreed")                                                                                      \
    X(TID_TRANSFERS, "tid_rcvd_transfers")                                                                             \
    X(TID_PROBES, "tid_probes_sent")                                                                                   \
    X(TID_LOST_GRANTS, "tid_lost_grants")                                                                              \
    X(TID_RESYNCS, "tid_resyncs")                                                                                      \
    X(TID_GENERATION_WRAPS, "tid_generation_wraps")                                                                    \
    X(TID_FLOWS_EXHAUSTED, "tid_flows_exhausted")

enum counter {
#define X(name, text) COUNTER_##name,
    COUNTERS(X)
#undef X
        COUNTER_COUNT
};

extern const char *const counter_names[COUNTER_COUNT];
