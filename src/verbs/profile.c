/* The adapters' published limits and habits, read from Linux 6.12 and rdma-core. None was measured on a card. */
#include "verbs/profile.h"

#include <assert.h>
#include <errno.h>
#include <inttypes.h>

#include "diag/refuse.h"
#include "engine/multicast.h"
#include "transport/qp.h"
#include "verbs/device.h"
#include "verbs/limits.h"

/* Files under drivers/infiniband in Linux, and under providers in rdma-core. */
#define MLX5(where) "linux: hw/mlx5/" where
#define IRDMA(where) "linux: hw/irdma/" where
#define BNXT(where) "linux: hw/bnxt_re/" where
#define RXE(where) "linux: sw/rxe/" where
#define LIB(where) "rdma-core: " where
/* A ConnectX's firmware gives its limits, so these are the outputs of ibv_devinfo that people have posted. */
#define CONNECTX_5 "github.com/open-mpi/ompi/pull/6137"
#define UCX_10430 "github.com/openucx/ucx/issues/10430"
#define UCX_9727 "github.com/openucx/ucx/issues/9727"
#define GID_LISTS "github.com/ofiwg/libfabric/issues/12673"
#define MLX5_WQE_SIZE "github.com/ofiwg/libfabric/pull/3790"

/* With no source, a value is unknown and uroce's own stays. */
struct cell {
    uint64_t value;
    const char *source;
};

struct row {
    const char *name; /* for refusals */
    uint64_t own;
    struct cell cells[ADAPTER_COUNT];
};

#define connectx cells[ADAPTER_CONNECTX]
#define e810 cells[ADAPTER_E810]
#define thor cells[ADAPTER_THOR]
#define rxe cells[ADAPTER_RXE]
#define portable cells[ADAPTER_PORTABLE]

/* clang-format off */
static const struct row table[PROFILE_PROPERTIES] = {
    [PROFILE_GID_TABLE_LENGTH] = {"gid_tbl_len", MAX_GIDS,
        .e810 = {32, IRDMA("verbs.c irdma_query_port")},
        .thor = {256, BNXT("qplib_sp.c bnxt_qplib_get_dev_attr")},
        .rxe = {1024, RXE("rxe_param.h")}},
    [PROFILE_MAX_QP_WR] = {"max_qp_wr", LIMIT_QP_WR,
        .connectx = {32768, CONNECTX_5},
        .e810 = {4063, IRDMA("verbs.c irdma_query_device")},
        .rxe = {1 << 20, RXE("rxe_param.h")}},
    [PROFILE_MAX_SGE] = {"max_sge", MAX_SGE,
        .connectx = {30, CONNECTX_5},
        .e810 = {13, IRDMA("verbs.c irdma_query_device")},
        .thor = {6, BNXT("qplib_sp.c bnxt_qplib_get_dev_attr")},
        .rxe = {32, RXE("rxe_param.h")}},
    [PROFILE_MAX_INLINE] = {"limit for inline data", LIMIT_INLINE,
        .connectx = {956, MLX5_WQE_SIZE}, /* for UD; the other types have a longer header */
        .e810 = {101, IRDMA("user.h")},
        .thor = {96, LIB("bnxt_re/verbs.c bnxt_re_get_sq_slots")},
        .rxe = {512, RXE("rxe_param.h")}},
    [PROFILE_MAX_CQE] = {"max_cqe", LIMIT_CQE,
        .connectx = {4194303, CONNECTX_5},
        .e810 = {1048574, IRDMA("verbs.c irdma_query_device")},
        .thor = {1048575, BNXT("qplib_sp.c bnxt_qplib_get_dev_attr")},
        .rxe = {32767, RXE("rxe_param.h")}},
    [PROFILE_MAX_QP_RD_ATOM] = {"max_qp_rd_atom", MAX_RD_ATOMIC,
        .connectx = {16, CONNECTX_5},
        .e810 = {127, IRDMA("verbs.c irdma_query_device")},
        .thor = {126, BNXT("qplib_sp.c bnxt_qplib_get_dev_attr")},
        .rxe = {128, RXE("rxe_param.h")}},
    [PROFILE_MAX_QP_INIT_RD_ATOM] = {"max_qp_init_rd_atom", MAX_RD_ATOMIC,
        .connectx = {16, CONNECTX_5},
        .e810 = {255, IRDMA("verbs.c irdma_query_device")},
        .thor = {126, BNXT("qplib_sp.c bnxt_qplib_get_dev_attr")},
        .rxe = {128, RXE("rxe_param.h")}},
    [PROFILE_MAX_MSG_SIZE] = {"max_msg_sz", MAX_MESSAGE_SIZE,
        .connectx = {1 << 30, UCX_10430},
        .e810 = {INT32_MAX, IRDMA("verbs.c irdma_query_port")},
        .thor = {1 << 30, BNXT("ib_verbs.c bnxt_re_query_port")},
        .rxe = {1U << 31, RXE("rxe_param.h")}},
    [PROFILE_MAX_MR_SIZE] = {"max_mr_size", UINT64_MAX,
        .connectx = {UINT64_MAX, CONNECTX_5},
        .e810 = {1ULL << 45, IRDMA("verbs.c irdma_query_device")},
        .thor = {1ULL << 39, BNXT("ib_verbs.c bnxt_re_query_device")},
        .rxe = {UINT64_MAX, RXE("rxe_param.h")}},
    [PROFILE_MAX_SRQ_WR] = {"max_srq_wr", LIMIT_SRQ_WR,
        .rxe = {1 << 20, RXE("rxe_param.h")}},
    [PROFILE_MAX_SRQ_SGE] = {"max_srq_sge", MAX_SGE,
        .connectx = {31, UCX_9727},
        .thor = {6, BNXT("qplib_sp.c bnxt_qplib_get_dev_attr")},
        .rxe = {27, RXE("rxe_param.h")}},
    [PROFILE_MAX_MCAST_QP_ATTACH] = {"max_mcast_qp_attach", MAX_MULTICAST_QPS,
        .e810 = {8, IRDMA("verbs.c irdma_query_device")},
        .rxe = {56, RXE("rxe_param.h")}},
    [PROFILE_MAX_DM_SIZE] = {"max_dm_size", LIMIT_DEVICE_MEMORY,
        .connectx = {128 << 10, UCX_10430}},

    [PROFILE_UC] = {"UC QPs", true,
        .connectx = {true, MLX5("qp.c check_qp_type")},
        .e810 = {false, IRDMA("verbs.c irdma_validate_qp_attrs")},
        .thor = {false, BNXT("ib_verbs.c bnxt_re_init_qp_type")},
        .rxe = {true, RXE("rxe_qp.c rxe_qp_chk_init")}},
    [PROFILE_XRC] = {"XRC", true,
        .connectx = {true, CONNECTX_5},
        .e810 = {false, LIB("irdma/umain.c irdma_uctx_ops")},
        .thor = {false, LIB("bnxt_re/main.c bnxt_re_cntx_ops")},
        .rxe = {false, LIB("rxe/rxe.c rxe_ctx_ops")}},
    [PROFILE_SRQ] = {"shared receive queues", true,
        .connectx = {true, LIB("mlx5/mlx5.c mlx5_ctx_common_ops")},
        .e810 = {false, IRDMA("verbs.c irdma_query_device")},
        .thor = {true, LIB("bnxt_re/main.c bnxt_re_cntx_ops")},
        .rxe = {true, LIB("rxe/rxe.c rxe_ctx_ops")}},
    [PROFILE_ATOMICS] = {"atomics", true,
        .connectx = {true, CONNECTX_5},
        .e810 = {false, IRDMA("verbs.c irdma_query_device")},
        .thor = {true, BNXT("ib_verbs.c bnxt_re_query_device")}, /* if the host has PCIe atomics on */
        .rxe = {true, RXE("rxe.c rxe_init_device_param")}},
    [PROFILE_MEMORY_WINDOWS] = {"memory windows", true,
        .connectx = {true, LIB("mlx5/mlx5.c mlx5_ctx_common_ops")},
        .e810 = {true, LIB("irdma/umain.c irdma_uctx_ops")},
        .thor = {false, LIB("bnxt_re/main.c bnxt_re_cntx_ops")},
        .rxe = {true, LIB("rxe/rxe.c rxe_ctx_ops")}},
    [PROFILE_ODP] = {"on-demand paging", true,
        .connectx = {true, UCX_9727},
        .e810 = {false, IRDMA("verbs.c irdma_query_device")},
        .thor = {false, BNXT("ib_verbs.c bnxt_re_query_device")},
        .rxe = {false, RXE("rxe_param.h")}},
    [PROFILE_DEVICE_MEMORY] = {"device memory", true,
        .connectx = {true, UCX_10430},
        .e810 = {false, LIB("irdma/umain.c irdma_uctx_ops")},
        .thor = {false, LIB("bnxt_re/main.c bnxt_re_cntx_ops")},
        .rxe = {false, LIB("rxe/rxe.c rxe_ctx_ops")}},
    [PROFILE_WR_BUILDERS] = {"ibv_wr_* calls", true,
        .connectx = {true, LIB("mlx5/qp.c mlx5_qp_fill_wr_pfns")},
        .e810 = {false, LIB("irdma/umain.c irdma_uctx_ops")},
        .thor = {true, LIB("bnxt_re/main.c bnxt_re_cntx_ops")},
        .rxe = {true, LIB("rxe/rxe.c rxe_ctx_ops")}},
    [PROFILE_EXTENDED_CQ] = {"extended CQs", true,
        .connectx = {true, LIB("mlx5/mlx5.c mlx5_ctx_common_ops")},
        .e810 = {true, LIB("irdma/umain.c irdma_uctx_ops")},
        .thor = {false, LIB("bnxt_re/main.c bnxt_re_cntx_ops")},
        .rxe = {true, LIB("rxe/rxe.c rxe_ctx_ops")}},
    [PROFILE_FLUSH] = {"FLUSH or ATOMIC WRITE", true,
        .connectx = {false, MLX5("main.c mlx5_ib_query_device")},
        .e810 = {false, IRDMA("verbs.c irdma_query_device")},
        .thor = {false, BNXT("ib_verbs.c bnxt_re_query_device")},
        .rxe = {true, RXE("rxe_param.h")}},
    [PROFILE_MULTICAST] = {"multicast", true,
        .connectx = {true, LIB("mlx5/mlx5.c mlx5_ctx_common_ops")},
        .e810 = {true, LIB("irdma/umain.c irdma_uctx_ops")},
        .thor = {false, LIB("bnxt_re/main.c bnxt_re_cntx_ops")},
        .rxe = {true, LIB("rxe/rxe.c rxe_ctx_ops")}},
    [PROFILE_PATH_MIGRATION] = {"path migration", true,
        .connectx = {true, CONNECTX_5},
        .e810 = {false, IRDMA("verbs.c irdma_query_device")},
        .thor = {false, BNXT("ib_verbs.c bnxt_re_query_device")},
        .rxe = {true, RXE("rxe_param.h")}},
    [PROFILE_SQD] = {"SQD state", true,
        .connectx = {false, MLX5("qp.c __mlx5_ib_modify_qp")},
        .e810 = {true, IRDMA("verbs.c irdma_modify_qp_roce")},
        .rxe = {true, RXE("rxe_qp.c rxe_qp_from_attr")}},
    [PROFILE_PARENT_DOMAINS] = {"parent or thread domains", true,
        .rxe = {false, LIB("rxe/rxe.c rxe_ctx_ops")}},
    [PROFILE_REREGISTRATION] = {"re-registration", true,
        .rxe = {false, LIB("rxe/rxe.c rxe_ctx_ops")}},

    /* The ConnectX keeps ours: with Mellanox's, perftest calls mlx5dv_query_device and quits when that fails. */
    [PROFILE_VENDOR_ID] = {.own = DEVICE_VENDOR_ID,
        .e810 = {0x8086, IRDMA("verbs.c irdma_query_device")},
        .thor = {0x14e4, BNXT("ib_verbs.c bnxt_re_query_device")},
        .rxe = {0xffffff, RXE("rxe_param.h")}},
    /* perftest chooses its inline size by this. */
    [PROFILE_PART_ID] = {.own = DEVICE_PART_ID,
        .e810 = {0x1592, LIB("irdma/ice_devids.h")},
        .thor = {0x1750, LIB("bnxt_re/main.c cna_table")}},
    [PROFILE_GIDS_PER_ADDRESS] = {.own = 1,
        .connectx = {2, GID_LISTS},
        .e810 = {1, GID_LISTS},
        .thor = {2, BNXT("ib_verbs.c bnxt_re_get_port_immutable")},
        .rxe = {1, RXE("rxe_verbs.c rxe_port_immutable")}},
    [PROFILE_ADVERTISES_WINDOWS] = {.own = false,
        .thor = {true, BNXT("ib_verbs.c bnxt_re_query_device")}},
    [PROFILE_GLOBAL_ATOMICS] = {.own = false,
        .thor = {true, BNXT("ib_verbs.c bnxt_re_query_device")}},
    [PROFILE_CQ_ROUNDING] = {.own = CQ_BELOW_POWER_OF_TWO,
        .connectx = {CQ_BELOW_POWER_OF_TWO, LIB("mlx5/verbs.c create_cq")},
        .e810 = {CQ_EXACT, LIB("irdma/uverbs.c ucreate_cq")},
        .thor = {CQ_TWICE_PLUS_ONE, LIB("bnxt_re/verbs.c bnxt_re_create_cq")},
        .rxe = {CQ_BELOW_POWER_OF_TWO, RXE("rxe_queue.c rxe_queue_init")},
        .portable = {CQ_EXACT, "ibv_create_cq(3)"}},
    [PROFILE_RD_ATOMIC_RULE] = {.own = RD_ATOMIC_AS_GIVEN,
        .connectx = {RD_ATOMIC_POWER_OF_TWO, MLX5("qp.c __mlx5_ib_modify_qp")},
        .e810 = {RD_ATOMIC_ZERO_KEEPS, IRDMA("verbs.c irdma_modify_qp_roce")},
        .thor = {RD_ATOMIC_INITIATOR_CAPPED, BNXT("ib_verbs.c bnxt_re_modify_qp")},
        .rxe = {RD_ATOMIC_POWER_OF_TWO, RXE("rxe_qp.c rxe_qp_from_attr")}},
    [PROFILE_RINGS_ARE_PINNED] = {.own = false,
        .connectx = {true, MLX5("cq.c create_cq_user")},
        .e810 = {true, IRDMA("verbs.c irdma_reg_user_mr")},
        .thor = {true, BNXT("ib_verbs.c bnxt_re_create_cq")},
        .rxe = {false, RXE("rxe_queue.c rxe_queue_init")},
        .portable = {true, "the three cards"}},
    [PROFILE_REFUSES_HUGETLB] = {.own = false,
        .rxe = {true, RXE("rxe_verbs.c rxe_reg_user_mr")},
        .portable = {true, "rxe"}},
    [PROFILE_EVENT_ON_ARM] = {.own = false,
        .connectx = {true, MLX5("cq.c mlx5_ib_arm_cq")},
        .rxe = {false, RXE("rxe_verbs.c rxe_req_notify_cq")},
        .portable = {false, "ibv_req_notify_cq(3)"}},
    [PROFILE_ERROR_COMPLETION] = {.own = ERROR_COMPLETION_FILLED,
        .connectx = {ERROR_COMPLETION_UNTOUCHED, LIB("mlx5/cq.c mlx5_parse_cqe")},
        .e810 = {ERROR_COMPLETION_FILLED, LIB("irdma/uverbs.c irdma_process_cqe")},
        .thor = {ERROR_COMPLETION_OPCODE_ONLY, LIB("bnxt_re/verbs.c bnxt_re_poll_err_scqe")},
        .rxe = {ERROR_COMPLETION_ZEROED, RXE("rxe_comp.c make_send_cqe")},
        .portable = {ERROR_COMPLETION_JUNK, "ibv_poll_cq(3)"}},
    [PROFILE_SHORT_RECEIVE_STATUS] = {.own = IBV_WC_LOC_LEN_ERR,
        .rxe = {IBV_WC_REM_INV_REQ_ERR, RXE("rxe_resp.c rxe_receiver")}},
    [PROFILE_SCATTER_TO_CQE] = {.own = 0,
        .connectx = {32, LIB("mlx5/verbs.c use_scatter_to_cqe")},
        .portable = {32, "the ConnectX"}},
    [PROFILE_PLACES_OUT_OF_ORDER] = {.own = false,
        .portable = {true, "ibv_query_qp_data_in_order(3)"}},
    [PROFILE_ONLY_BINDER_INVALIDATES] = {.own = false,
        .connectx = {true, LIB("mlx5/qp.c set_umr_control_seg")},
        .portable = {true, "the ConnectX"}},
    [PROFILE_POSTS_IN_ANY_STATE] = {.own = false,
        .connectx = {true, LIB("mlx5/qp.c mlx5_post_recv")},
        .e810 = {true, LIB("irdma/uverbs.c")},
        .thor = {true, LIB("bnxt_re/verbs.c bnxt_re_post_recv")},
        .rxe = {false, RXE("rxe_verbs.c rxe_post_send")},
        .portable = {false, "rxe"}},
};

/* From each driver's call to ib_register_device. rxe takes any name, and this is the usual one. */
static const char *const name_prefixes[ADAPTER_COUNT] = {
    [ADAPTER_CONNECTX] = "mlx5_", [ADAPTER_E810] = "irdma", [ADAPTER_THOR] = "bnxt_re", [ADAPTER_RXE] = "rxe"};

/* From mlx5/counters.c, irdma/verbs.c, bnxt_re/hw_counters.c and rxe/rxe_hw_counters.c in Linux, in that order. */
static const char *const hw_counters[COUNTER_COUNT][ADAPTER_PORTABLE - ADAPTER_CONNECTX] = {
    [COUNTER_SENT_PACKETS] = {NULL, NULL, "tx_pkts", "sent_pkts"},
    [COUNTER_RECEIVED_PACKETS] = {NULL, NULL, "rx_pkts", "rcvd_pkts"},
    [COUNTER_WRITE_REQUESTS] = {"rx_write_requests", "iwInRdmaWrites", "rx_write_req", NULL},
    [COUNTER_READ_REQUESTS] = {"rx_read_requests", "iwInRdmaReads", "rx_read_req", NULL},
    [COUNTER_DUPLICATE_REQUESTS] = {"duplicate_request", NULL, "dup_req", "duplicate_request"},
    [COUNTER_OUT_OF_SEQUENCE] = {"out_of_sequence", NULL, "oos_drop_count", "out_of_seq_request"},
    [COUNTER_SEQUENCE_NAKS_RECEIVED] = {"packet_seq_err", NULL, "seq_err_naks_rcvd", "rcvd_seq_err"},
    [COUNTER_IMPLIED_NAKS] = {"implied_nak_seq_err", NULL, NULL, NULL},
    [COUNTER_RNR_NAKS_SENT] = {"out_of_buffer", NULL, "rx_out_of_buffer", "send_rnr_err"},
    [COUNTER_RNR_NAKS_RECEIVED] = {"rnr_nak_retry_err", NULL, "rnr_naks_rcvd", "rcvd_rnr_err"},
    [COUNTER_TIMEOUTS] = {"local_ack_timeout_err", NULL, "to_retransmits", "completer_retry_err"},
    [COUNTER_RETRIES_EXCEEDED] = {"req_transport_retries_exceeded", NULL, "max_retry_exceeded", "retry_exceeded_err"},
    [COUNTER_RNR_RETRIES_EXCEEDED] = {"req_rnr_retries_exceeded", NULL, NULL, "retry_rnr_exceeded_err"},
    [COUNTER_SEND_ERRORS] = {NULL, NULL, NULL, "send_err"},
    [COUNTER_LINK_DOWNED] = {NULL, NULL, NULL, "link_downed"},
    [COUNTER_ECN_MARKED] = {"np_ecn_marked_roce_packets", "RxECNMrkd", "rx_ecn_marked_pkts", NULL},
    [COUNTER_CNPS_SENT] = {"np_cnp_sent", "cnpSent", "tx_cnp_pkts", NULL},
    [COUNTER_CNPS_HANDLED] = {"rp_cnp_handled", "cnpHandled", "rx_cnp_pkts", NULL},
};
/* clang-format on */

static uint64_t value_in_table(enum adapter adapter, enum property property)
{
    const struct cell *cell = &table[property].cells[adapter];
    return cell->source ? cell->value : table[property].own;
}

/* The first adapter with the least known value, or ADAPTER_NONE if none is known. */
static enum adapter least_of(enum property property)
{
    enum adapter least = ADAPTER_NONE;

    for (enum adapter adapter = ADAPTER_CONNECTX; adapter < ADAPTER_PORTABLE; adapter++) {
        const struct cell *cell = &table[property].cells[adapter];
        if (cell->source && (least == ADAPTER_NONE || cell->value < value_in_table(least, property)))
            least = adapter;
    }
    return least;
}

static bool is_common(enum property feature)
{
    unsigned count = 0;

    for (enum adapter adapter = ADAPTER_CONNECTX; adapter < ADAPTER_PORTABLE; adapter++)
        if (value_in_table(adapter, feature))
            count++;
    return count >= 2;
}

/* The adapter whose column holds the value. What is unknown for one adapter stays ours, and so limits `portable`. */
static enum adapter origin_of(enum adapter adapter, enum property property)
{
    if (adapter != ADAPTER_PORTABLE || property >= PROFILE_FIRST_HABIT)
        return table[property].cells[adapter].source ? adapter : ADAPTER_NONE;
    if (property >= PROFILE_FIRST_FEATURE)
        return is_common(property) ? ADAPTER_NONE : least_of(property);
    enum adapter least = least_of(property);
    return value_in_table(least, property) <= table[property].own ? least : ADAPTER_NONE;
}

uint64_t profile_get(enum property property)
{
    return value_in_table(origin_of(settings()->adapter, property), property);
}

const char *profile_name_prefix(void)
{
    return name_prefixes[settings()->adapter] ?: "uroce";
}

const char *profile_counter_name(enum counter counter)
{
    enum adapter adapter = settings()->adapter;

    if (adapter == ADAPTER_NONE || adapter == ADAPTER_PORTABLE)
        return counter_names[counter];
    return hw_counters[counter][adapter - ADAPTER_CONNECTX];
}

const char *profile_title(enum adapter adapter)
{
    static const char *const titles[ADAPTER_COUNT] = {
        [ADAPTER_NONE] = "the device", [ADAPTER_CONNECTX] = "the ConnectX",
        [ADAPTER_E810] = "the E810",   [ADAPTER_THOR] = "the Thor",
        [ADAPTER_RXE] = "rxe",         [ADAPTER_PORTABLE] = "the portable profile",
    };
    return titles[adapter];
}

const char *profile_origin(enum property property)
{
    return profile_title(origin_of(settings()->adapter, property));
}

int profile_check_limit(const char *verb, const char *field, uint64_t value, enum property limit)
{
    assert(limit < PROFILE_FIRST_FEATURE);
    if (value <= profile_get(limit))
        return 0;
    return refuse(EINVAL, verb, "%s is %" PRIu64 ", but %s's %s is %" PRIu64 " (see ibv_query_device)", field, value,
                  profile_origin(limit), table[limit].name, profile_get(limit));
}

int profile_require(const char *verb, enum property feature)
{
    assert(feature >= PROFILE_FIRST_FEATURE && feature < PROFILE_FIRST_HABIT);
    if (profile_get(feature))
        return 0;
    return refuse(EOPNOTSUPP, verb, "%s has no %s", profile_origin(feature), table[feature].name);
}
