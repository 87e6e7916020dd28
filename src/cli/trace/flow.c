#include "cli/trace/flow.h"

#include <stdlib.h>

#include "wire/crc32.h"

const struct tally_info tally_table[TALLY_COUNT] = {
    [TALLY_RESENT] = {"resent_packets", "resent packet"},
    [TALLY_NAKS] = {"naks", "NAK"},
    [TALLY_RNR_NAKS] = {"rnr_naks", "RNR NAK"},
    [TALLY_GAPS] = {"gaps", "gap"},
    [TALLY_LATE] = {"late_packets", "late packet"},
    [TALLY_STALLS] = {"stalls", "stall"},
    [TALLY_BAD_ICRCS] = {"bad_icrcs", "bad ICRC"},
    [TALLY_MALFORMED] = {"malformed_packets", "malformed packet"},
    [TALLY_CONGESTION_MARKS] = {"congestion_marks", "congestion mark"},
    [TALLY_CNPS] = {"cnps", "CNP"},
    [TALLY_FAULTS] = {"faults", "injected fault"},
};

struct flow_key flow_key_of(const struct path *path, uint32_t service, uint32_t qp)
{
    return (struct flow_key){path->source, path->destination, path->source_lid, path->destination_lid, qp, 0, service};
}

struct flow_key flow_key_reversed(const struct flow_key *key, uint32_t qp)
{
    return (struct flow_key){key->destination, key->source, key->destination_lid, key->source_lid, qp, 0, key->service};
}

struct flow *flow_find(struct flows *flows, const struct flow_key *key)
{
    TABLE_EACH (struct flow, flow, &flows->live, crc32_update(0, key, sizeof *key), node)
        if (memcmp(&flow->key, key, sizeof *key) == 0)
            return flow;
    return NULL;
}

/* The flow stays in the report, but takes no more packets. */
static void retire(struct flows *flows, struct flow *flow)
{
    table_remove(&flows->live, &flow->node);
    list_remove(&flows->unpaired, &flow->unpaired_node);
}

struct flow *flow_start(struct flows *flows, const struct flow_key *key, const struct sighting *sighting)
{
    struct flow *old = flow_find(flows, key);
    if (old)
        retire(flows, old);
    if (old && old->peer)
        retire(flows, old->peer);

    struct flow *flow = flows->count < MAX_FLOWS ? calloc(1, sizeof *flow) : NULL;
    if (!flow)
        return NULL;
    flow->key = *key;
    flow->link = sighting_link(sighting);
    flow->first_record = flow->last_record = sighting->record;
    flow->last_frame = sighting->frame;
    flow->first_time = flow->last_time = sighting->time;
    flow->index = (uint32_t)flows->count;
    flows->all[flows->count++] = flow;
    table_insert(&flows->live, &flow->node, crc32_update(0, key, sizeof *key));
    return flow;
}

void flow_pair(struct flows *flows, struct flow *one, struct flow *other, enum pairing pairing)
{
    one->peer = other;
    other->peer = one;
    one->pairing = other->pairing = pairing;
    one->mtu = other->mtu = MAX(one->mtu, other->mtu);
    list_remove(&flows->unpaired, &one->unpaired_node);
    list_remove(&flows->unpaired, &other->unpaired_node);
}

/* How well a response for `psn` suits a flow's requests; 0 if it cannot answer them. */
static unsigned rank(const struct flow *requester, const struct flow *responder, uint32_t psn)
{
    const struct window *requests = &requester->requests;

    if (psn_distance(psn, requester->first_psn) < 0 || psn_distance(psn, requests->next) >= (int32_t)requests->slack)
        return 0;
    struct flow_key reversed = flow_key_reversed(&responder->key, requester->key.qp);
    if (memcmp(&reversed, &requester->key, sizeof reversed) != 0)
        return 0;

    /* Linux gives both directions of a connection one UDP source port. */
    const struct message *oldest = message_oldest(&requester->queue);
    return 1 + (oldest && (psn == oldest->first_psn || psn == oldest->last_psn)) +
           2 * (requester->source_port == responder->source_port) + 4 * (requester != responder);
}

struct flow *flow_requester(struct flows *flows, struct flow *responder, uint32_t psn)
{
    /* These keep a capture that lacks one direction from taking quadratic time. */
    enum { MAX_CANDIDATES = 4096, PAIRING_INTERVAL = 64 };

    if (responder->peer)
        return responder->peer;
    if (++responder->pairing_attempts > PAIRING_INTERVAL && responder->pairing_attempts % PAIRING_INTERVAL)
        return NULL;

    struct flow *best = NULL;
    unsigned best_rank = 1, candidates = 0;
    bool is_tied = false;
    /* Of equals the oldest wins, because it is likeliest to be answered first. */
    for (struct list_node *node = flows->unpaired.last; node && candidates++ < MAX_CANDIDATES; node = node->previous) {
        struct flow *flow = CONTAINER_OF(node, struct flow, unpaired_node);
        unsigned flow_rank = rank(flow, responder, psn);
        if (flow_rank < best_rank)
            continue;
        is_tied = best && flow_rank == best_rank;
        best = flow;
        best_rank = flow_rank;
    }
    if (best)
        flow_pair(flows, best, responder, is_tied ? PAIRING_GUESS : PAIRING_PSN);
    return best;
}

bool flow_leads(const struct flow *flow)
{
    return !flow->peer || flow->index <= flow->peer->index;
}

const struct flow *flow_reverse(const struct flow *flow)
{
    return flow->peer == flow ? NULL : flow->peer;
}

void flows_number(struct flows *flows)
{
    for (size_t i = 0; i < flows->count; i++) {
        struct flow *flow = flows->all[i];
        flow->connection = flow_leads(flow) ? (uint32_t)++flows->connection_count : flow->peer->connection;
    }
}

uint32_t flow_source_qp(const struct flow *flow)
{
    if (flow->key.service == SERVICE_UD)
        return flow->key.source_qp;
    return flow->peer ? flow->peer->key.qp : QPN_UNKNOWN;
}

void flows_free(struct flows *flows)
{
    for (size_t i = 0; i < flows->count; i++) {
        table_remove(&flows->live, &flows->all[i]->node);
        free(flows->all[i]->generations);
        free(flows->all[i]);
    }
}
