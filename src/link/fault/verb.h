/* The calls that can be made to fail, and the statuses that a request can be made to end with. */
#pragma once

#include "base/util.h"

enum verb {
    VERB_OPEN_DEVICE,
    VERB_ALLOC_PD,
    VERB_ALLOC_PARENT_DOMAIN,
    VERB_ALLOC_TD,
    VERB_OPEN_XRCD,
    VERB_ALLOC_BUF,
    VERB_REG_MR,
    VERB_REREG_MR,
    VERB_ADVISE_MR,
    VERB_ALLOC_MW,
    VERB_ALLOC_DM,
    VERB_REG_DM_MR,
    VERB_MEMCPY_TO_DM,
    VERB_CREATE_COMP_CHANNEL,
    VERB_CREATE_CQ,
    VERB_RESIZE_CQ,
    VERB_REQ_NOTIFY_CQ,
    VERB_CREATE_SRQ,
    VERB_MODIFY_SRQ,
    VERB_CREATE_QP,
    VERB_OPEN_QP,
    VERB_MODIFY_QP,
    VERB_ATTACH_MCAST,
    VERB_CREATE_AH,
    VERB_POST_SEND,
    VERB_BIND_MW,
    VERB_POST_RECV,
    VERB_POST_SRQ_RECV,
    VERB_CREATE_EVENT_CHANNEL,
    VERB_CREATE_ID,
    VERB_SET_OPTION,
    VERB_MIGRATE_ID,
    VERB_BIND_ADDR,
    VERB_LISTEN,
    VERB_RESOLVE_ADDR,
    VERB_RESOLVE_ROUTE,
    VERB_CONNECT,
    VERB_ACCEPT,
    VERB_ESTABLISH,
    VERB_REJECT,
    VERB_NOTIFY,
    VERB_DISCONNECT,
    VERB_JOIN_MULTICAST,
    VERB_WRITE_CM_EVENT,
    VERB_DEALLOC_PD,
    VERB_DEALLOC_TD,
    VERB_CLOSE_XRCD,
    VERB_DEREG_MR,
    VERB_DEALLOC_MW,
    VERB_FREE_DM,
    VERB_DESTROY_COMP_CHANNEL,
    VERB_DESTROY_CQ,
    VERB_DESTROY_SRQ,
    VERB_DESTROY_QP,
    VERB_DETACH_MCAST,
    VERB_DESTROY_AH,
    VERB_LEAVE_MULTICAST,
    VERB_DESTROY_ID,
    VERB_QUERY_DEVICE,
    VERB_QUERY_PORT,
    VERB_QUERY_GID,
    VERB_QUERY_PKEY,
    VERB_QUERY_SRQ,
    VERB_QUERY_QP,
    VERB_POLL_CQ,
    VERB_INIT_QP_ATTR,
    VERB_GET_CM_EVENT,
    VERB_COUNT,
    VERB_ANY, /* in a rule: all that create, change or post */
};

enum verb_trait {
    VERB_HAS_QP = 1 << 0, /* and so its peer */
    VERB_HAS_PEER = 1 << 1,
    VERB_HAS_NO_DEVICE = 1 << 2,
    VERB_RELEASES = 1 << 3,
    VERB_ONLY_READS = 1 << 4,
};

struct verb_info {
    const char *name;
    int error; /* that it fails with unless the rule has another */
    unsigned traits;
    const char *variants; /* other calls that count as this one, without prefix and separated by spaces; or NULL */
};

extern const struct verb_info verb_table[VERB_COUNT];

enum { WC_STATUS_COUNT = 24 };

/* As in verbs.h. `status` is below WC_STATUS_COUNT. */
const char *wc_status_name(unsigned status);
