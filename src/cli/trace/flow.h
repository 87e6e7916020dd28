/*
 * A flow is everything that one address sends to one QP: its own requests, and its responses to the peer's. A packet
 * names only its destination QP, so the two flows of a connection have to be paired by other evidence.
 */
#pragma once

#include "base/table.h"
#include "cli/trace/decode.h"
#include "cli/trace/messages.h"
#include "cli/trace/window.h"

enum { MAX_FLOWS = 32768, QPN_UNKNOWN = 1 << 24 };

enum tally {
    TALLY_RESENT,
    TALLY_NAKS,
    TALLY_RNR_NAKS,
    TALLY_GAPS,
    TALLY_LATE,
    TALLY_STALLS,
    TALLY_BAD_ICRCS,
    TALLY_MALFORMED,
    TALLY_CONGESTION_MARKS,
    TALLY_CNPS,
    TALLY_FAULTS,
    TALLY_COUNT,
};

extern const struct tally_info {
    const char *key, *noun;
} tally_table[TALLY_COUNT];

enum pairing { PAIRING_NONE, PAIRING_CM, PAIRING_PSN, PAIRING_GUESS };

/* Why the next resend is to be expected. */
enum recovery { RECOVERY_NONE, RECOVERY_NAK, RECOVERY_RNR, RECOVERY_READ };

/* Has no padding, so it is hashed and compared as bytes. */
struct flow_key {
    struct gid source, destination;
    uint16_t source_lid, destination_lid;
    uint32_t qp;
    uint32_t source_qp; /* UD only */
    uint32_t service;   /* SERVICE_RC also stands for XRC */
};

/* A run of consecutive resent packets. */
struct burst {
    struct event *event;
    uint32_t next_psn;
};

struct flow {
    struct flow_key key;
    struct table_node node;
    struct flow *peer; /* a QP that is connected to itself is its own peer */
    struct list_node unpaired_node;
    enum pairing pairing;
    uint64_t pairing_attempts;
    uint32_t index;
    uint32_t connection; /* from 1; set by flows_number */
    uint16_t source_port;
    uint32_t mtu; /* 0 until known */
    bool is_xrc, has_congestion_event;
    const char *link;

    uint64_t packets, bytes; /* `bytes` is payload, without resends */
    uint64_t troubles, tallies[TALLY_COUNT];
    uint64_t first_record, last_record;
    struct frame_number last_frame;
    int64_t first_time, last_time;
    int64_t rnr_wait, stall_time;

    /* As a requester. */
    struct window requests;
    uint32_t first_psn;
    struct message_queue queue;
    enum recovery recovery;
    bool is_retrying; /* has resent since it last heard anything */
    int64_t last_activity, rnr_time;
    struct event *rnr_event;
    struct burst request_burst;

    /* As a responder. */
    struct window responses;
    bool response_is_open; /* the latest READ response was not the last of its message */
    struct burst response_burst;

    /* As a sender of TID data. */
    struct generation *generations;
    bool tid_resend_requested;
    struct burst tid_burst;

    /* For the choice of samples. */
    uint64_t sampled_troubles;
    uint8_t context_left, context_worth;
};

struct flows {
    size_t count;
    struct flow *all[MAX_FLOWS]; /* in order of appearance */
    struct table live;
    struct list unpaired; /* those with requests and no peer, oldest first */
    size_t connection_count;
};

struct flow_key flow_key_of(const struct path *path, uint32_t service, uint32_t qp);
struct flow_key flow_key_reversed(const struct flow_key *key, uint32_t qp);

struct flow *flow_find(struct flows *flows, const struct flow_key *key);

/* Starts a flow, which replaces any connection that had its key. Returns NULL past the limit or out of memory. */
struct flow *flow_start(struct flows *flows, const struct flow_key *key, const struct sighting *sighting);

void flow_pair(struct flows *flows, struct flow *one, struct flow *other, enum pairing pairing);

/* Returns the flow whose request this response, for verbs PSN `psn`, answers; or NULL. */
struct flow *flow_requester(struct flows *flows, struct flow *responder, uint32_t psn);

/* Gives the two flows of each connection their number. */
void flows_number(struct flows *flows);

/* The flow that spoke first stands for its connection. */
bool flow_leads(const struct flow *flow);

/* The other direction of the connection, or NULL. */
const struct flow *flow_reverse(const struct flow *flow);

/* The sender's QP, or QPN_UNKNOWN. */
uint32_t flow_source_qp(const struct flow *flow);

void flows_free(struct flows *flows);
