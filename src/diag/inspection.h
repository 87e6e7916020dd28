/*
 * What `uroce stat`, `top`, `fault` and `rdma resource` ask of a process that has opened a device, over its control
 * socket. Each request gets one reply, which is sent only as far as it is used.
 */
#pragma once

#include <net/if.h>
#include <netinet/in.h>

#include "fabric/listeners.h"
#include "link/fault/spec.h"
#include "os/settings.h"
#include "transport/counters.h"

/* Raise the first number with any change here. */
enum { INSPECTION_VERSION = 2 << 16 | COUNTER_COUNT };

enum inspection_question {
    INSPECT_PROCESS,
    INSPECT_QPS, /* from the one whose number ends in the 16 bits of `number` */

    /* These are answered as INSPECT_PROCESS is. */
    INSPECT_SET_FAULTS, /* to `text` */
    INSPECT_PORT_DOWN,  /* of the device called `text`, or of all if that is empty */
    INSPECT_PORT_UP,
    INSPECT_FAIL_QP, /* `number`, or all if that is 0 */

    /* Of the device on the interface `text`, from position `number` on. Position 0 takes a new snapshot. */
    INSPECT_RESOURCES,

    /* As INSPECT_PORT_DOWN. A process that is too old to know them changes nothing, and gives a `count` of 0. */
    INSPECT_FAIL_DEVICE,
    INSPECT_REMOVE_DEVICE,
    INSPECT_ADD_DEVICE,
};

struct inspection_request {
    uint32_t version, question, number;
    char text[MAX_FAULT_TEXT];
};

struct device_report {
    char name[16], netdev[IF_NAMESIZE];
    bool down, forced_down;
    bool failed, removed; /* in what was padding, which an older process leaves 0 */
    uint64_t counters[COUNTER_COUNT];
};

struct process_report {
    uint8_t slot; /* 0 until it has joined the fabric */
    uint8_t format;
    uint32_t device_count;
    struct device_report devices[MAX_DEVICES];
    char faults[MAX_FAULT_TEXT + 32];
};

struct qp_report {
    uint32_t number, ordinal, peer_number, mtu;
    uint8_t device, type, state;
    bool connected, shared_memory, peer_is_local, has_receive_queue;
    struct gid address, peer_address;
    uint32_t sends, max_sends, receives, max_receives;
    uint64_t counters[COUNTER_COUNT];
};

/* In the order of Linux's summary. */
enum resource_kind {
    RESOURCE_PD,
    RESOURCE_CQ,
    RESOURCE_QP,
    RESOURCE_CM_ID,
    RESOURCE_MR,
    RESOURCE_CONTEXT,
    RESOURCE_SRQ,
    RESOURCE_KINDS,
};

#define NO_RESOURCE UINT32_MAX

/* Resources refer to each other by `number`. Types and states have Linux's values. */
struct resource {
    uint8_t kind;
    uint8_t port; /* of a QP or an ID that has one; otherwise 0 */
    pid_t pid;    /* filled in by the asker, whose PID namespace may differ */
    uint32_t number, context, pd, users;
    union {
        struct {
            struct sockaddr_in6 source, destination; /* or sockaddr_in */
            uint32_t qp_number;
            uint16_t port_space;
            uint8_t qp_type, state;
        } cm_id;
        struct {
            uint32_t peer_number, sq_psn, rq_psn, srq;
            uint8_t type, state, migration_state;
        } qp;
        struct {
            uint64_t length;
            uint32_t lkey, rkey;
        } mr;
        struct {
            uint32_t entries;
        } cq;
        struct {
            uint32_t cq;
            uint8_t type;
        } srq;
    };
};

enum { QPS_PER_REPLY = 128, RESOURCES_PER_REPLY = 256, QP_NUMBERS = 1 << 16 };

struct inspection_reply {
    uint32_t version;
    uint32_t count;                           /* of the QPs or resources below, or of the QPs that were failed */
    uint32_t next;                            /* the `number` to ask for next; QP_NUMBERS after the last */
    char refusal[sizeof(struct fault_error)]; /* empty if the request was carried out */
    union {
        struct process_report process;
        struct qp_report qps[QPS_PER_REPLY];
        struct resource resources[RESOURCES_PER_REPLY];
    };
};

/* As listeners_find, for the sockets that answer these requests. */
int inspection_find(struct listeners *found);

/* As local_connect. The connection is ready for requests. */
int inspection_connect(const struct listener *listener, struct ucred *owner);
