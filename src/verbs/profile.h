/* What the device can do and how it behaves: as uroce by default, or as the adapter that --adapter names. */
#pragma once

#include "os/settings.h"
#include "transport/counters.h"

enum property {
    /* Limits. `portable` has the least of each. */
    PROFILE_GID_TABLE_LENGTH,
    PROFILE_MAX_QP_WR,
    PROFILE_MAX_SGE,
    PROFILE_MAX_INLINE,
    PROFILE_MAX_CQE,
    PROFILE_MAX_QP_RD_ATOM,
    PROFILE_MAX_QP_INIT_RD_ATOM,
    PROFILE_MAX_MSG_SIZE,
    PROFILE_MAX_MR_SIZE,
    PROFILE_MAX_SRQ_WR,
    PROFILE_MAX_SRQ_SGE,
    PROFILE_MAX_MCAST_QP_ATTACH,
    PROFILE_MAX_DM_SIZE,

    /* Features, 0 or 1. `portable` has those that at least two adapters have. */
    PROFILE_FIRST_FEATURE,
    PROFILE_UC = PROFILE_FIRST_FEATURE,
    PROFILE_XRC,
    PROFILE_SRQ,
    PROFILE_ATOMICS,
    PROFILE_MEMORY_WINDOWS,
    PROFILE_ODP,
    PROFILE_DEVICE_MEMORY,
    PROFILE_WR_BUILDERS,
    PROFILE_EXTENDED_CQ,
    PROFILE_FLUSH, /* and ATOMIC WRITE */
    PROFILE_MULTICAST,
    PROFILE_PATH_MIGRATION,
    PROFILE_SQD,
    PROFILE_PARENT_DOMAINS, /* and thread domains */
    PROFILE_REREGISTRATION,

    /* Identity and habits, 0 or 1 unless said. `portable` has values of its own. */
    PROFILE_FIRST_HABIT,
    PROFILE_VENDOR_ID = PROFILE_FIRST_HABIT,
    PROFILE_PART_ID,
    PROFILE_GIDS_PER_ADDRESS,        /* 2 if each has a RoCE v1 entry before its v2 one */
    PROFILE_ADVERTISES_WINDOWS,      /* even without PROFILE_MEMORY_WINDOWS */
    PROFILE_GLOBAL_ATOMICS,          /* atomic_cap is IBV_ATOMIC_GLOB */
    PROFILE_CQ_ROUNDING,             /* enum cq_rounding */
    PROFILE_RD_ATOMIC_RULE,          /* enum rd_atomic_rule */
    PROFILE_RINGS_ARE_PINNED,        /* QPs, SRQs and CQs count against RLIMIT_MEMLOCK */
    PROFILE_REFUSES_HUGETLB,         /* as an access flag */
    PROFILE_EVENT_ON_ARM,            /* arming a CQ that is not empty raises an event */
    PROFILE_ERROR_COMPLETION,        /* enum error_completion */
    PROFILE_SHORT_RECEIVE_STATUS,    /* enum ibv_wc_status, of a receive that is too small for its message */
    PROFILE_SCATTER_TO_CQE,          /* the bytes of the largest message that appears only when polled */
    PROFILE_PLACES_OUT_OF_ORDER,     /* within one message */
    PROFILE_ONLY_BINDER_INVALIDATES, /* a type 2 window, through the QP that bound it */
    PROFILE_POSTS_IN_ANY_STATE,      /* a receive in RESET and a send before RTS return 0 */
    PROFILE_PROPERTIES,
};

/* The size of a CQ that was asked to hold n. */
enum cq_rounding { CQ_BELOW_POWER_OF_TWO, CQ_EXACT, CQ_TWICE_PLUS_ONE };

/* What ibv_modify_qp makes of max_rd_atomic and max_dest_rd_atomic. */
enum rd_atomic_rule { RD_ATOMIC_AS_GIVEN, RD_ATOMIC_POWER_OF_TWO, RD_ATOMIC_ZERO_KEEPS, RD_ATOMIC_INITIATOR_CAPPED };

/* What a failed completion holds beyond wr_id, status, vendor_err and qp_num. */
enum error_completion {
    ERROR_COMPLETION_FILLED,
    ERROR_COMPLETION_UNTOUCHED,   /* what the program's ibv_wc held before */
    ERROR_COMPLETION_OPCODE_ONLY, /* byte_len is 0 */
    ERROR_COMPLETION_ZEROED,
    ERROR_COMPLETION_JUNK,
};

/* Whether --adapter is given. Linux's rules for pinning, routes and neighbours hold under every profile. */
static inline bool profile_is_on(void)
{
    return settings()->adapter != ADAPTER_NONE;
}

/* Thread-safe and without locks, but not for the data path: keep a copy in the object. */
uint64_t profile_get(enum property property);

/* What the adapter's driver puts before a device's number. */
const char *profile_name_prefix(void);

/* The name in hw_counters, or NULL if the adapter has no such counter. */
const char *profile_counter_name(enum counter counter);

/* For messages: "the ConnectX", "the E810", "the Thor", "rxe" or "the device". */
const char *profile_title(enum adapter adapter);

/* The title of the adapter that a value is from: under `portable`, the one with the least limit or no such feature. */
const char *profile_origin(enum property property);

/* Returns 0, or refuses with EINVAL a `field` that is above a limit, and says whose limit it is. */
int profile_check_limit(const char *verb, const char *field, uint64_t value, enum property limit);

/* Returns 0, or refuses with EOPNOTSUPP and says which adapter lacks the feature. */
int profile_require(const char *verb, enum property feature);
