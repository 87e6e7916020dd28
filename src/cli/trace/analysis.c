#include "cli/trace/analysis.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "cli/trace/sequence.h"
#include "wire/describe.h"

#define FAULT_PREFIX "fault: "

const char *const mark_names[MARK_COUNT] = {
    "resent",         "NAK",  "RNR NAK",   "after a gap", "late", "bad ICRC", "after a stall",
    "injected fault", "copy", "cut short", "malformed",
};

struct analysis *analysis_new(const struct analysis_options *options)
{
    /* It takes megabytes, few of which a short capture touches. A mapping costs nothing for the rest, even with ASan.
     */
    struct analysis *analysis =
        mmap(NULL, sizeof *analysis, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (analysis == MAP_FAILED)
        return NULL;
    analysis->options = *options;
    return analysis;
}

void analysis_free(struct analysis *analysis)
{
    for (size_t i = 0; i < analysis->flows.count; i++)
        messages_end_all(&analysis->messages, analysis->flows.all[i], OUTCOME_UNANSWERED);
    flows_free(&analysis->flows);
    munmap(analysis, sizeof *analysis);
}

void analysis_tally(struct analysis *analysis, struct flow *flow, enum tally tally)
{
    analysis->totals.tallies[tally]++;
    if (flow)
        flow->tallies[tally]++;
}

bool sighting_has_fault(const struct sighting *sighting, const char *word)
{
    return sighting->comment && strncmp(sighting->comment, FAULT_PREFIX, strlen(FAULT_PREFIX)) == 0 &&
           strstr(sighting->comment, word);
}

static bool is_verbs_request(uint8_t opcode)
{
    if (opcode_has(opcode, HAS_KDETH))
        return opcode == OPCODE_TID_WRITE_REQUEST || opcode == OPCODE_TID_READ_REQUEST;
    return opcode_table[opcode].operation != OPERATION_UNKNOWN && opcode_table[opcode].operation != OPERATION_CNP &&
           !opcode_has(opcode, IS_RESPONSE);
}

/* Where most ICRCs are bad, a rewritten address or an offload is likelier than damage, and the headers still hold. */
static bool is_damaged(const struct analysis *analysis, const struct sighting *sighting)
{
    return sighting->icrc == ICRC_BAD && analysis->totals.good_icrcs > analysis->totals.tallies[TALLY_BAD_ICRCS];
}

/* False for a packet that belongs to no flow. */
static bool find_key(struct flow_key *key, const struct sighting *sighting)
{
    const struct packet *packet = &sighting->packet;
    uint32_t service = packet->opcode & SERVICE_MASK;

    if (sighting->decoded < (opcode_has(packet->opcode, HAS_KDETH) ? DECODED_HEADERS : DECODED_BTH) ||
        packet_qpn(packet) <= QPN_GSI)
        return false;
    *key = flow_key_of(&sighting->path, service == SERVICE_UC || service == SERVICE_UD ? service : SERVICE_RC,
                       packet_qpn(packet));
    key->source_qp = packet->source_qp;
    return true;
}

static struct flow *find_flow(struct analysis *analysis, const struct sighting *sighting)
{
    const struct packet *packet = &sighting->packet;
    struct flow_key key;

    if (!find_key(&key, sighting))
        return NULL;
    struct flow *flow = flow_find(&analysis->flows, &key);
    unsigned operation = opcode_table[packet->opcode].operation;
    if (is_damaged(analysis, sighting) || operation == OPERATION_UNKNOWN || operation == OPERATION_CNP)
        return flow;
    if (!flow || (is_verbs_request(packet->opcode) && request_restarts(flow, packet)))
        flow = flow_start(&analysis->flows, &key, sighting);
    analysis->totals.untracked += !flow;
    return flow;
}

/* What may be true of a packet at one place and not at another. Each is reported at the first that shows it. */
enum condition { HAS_FAULT = 1, HAS_COMMENT = 2, HAS_BAD_ICRC = 4, IS_MALFORMED = 8, IS_CONGESTED = 16 };

static unsigned conditions_of(const struct sighting *sighting)
{
    const struct packet *packet = &sighting->packet;
    unsigned conditions = 0;

    if (sighting->comment)
        conditions |= sighting_has_fault(sighting, "") ? HAS_FAULT : HAS_COMMENT;
    if (sighting->icrc == ICRC_BAD)
        conditions |= HAS_BAD_ICRC;
    if (sighting->malformed)
        conditions |= IS_MALFORMED;
    if (sighting->decoded >= DECODED_BTH &&
        (opcode_table[packet->opcode].operation == OPERATION_CNP || packet->fecn || packet->becn ||
         (sighting->path.traffic_class & ECN_MASK) == ECN_CONGESTED))
        conditions |= IS_CONGESTED;
    return conditions;
}

static void note_congestion(struct analysis *analysis, struct flow *flow, const struct sighting *sighting)
{
    const struct packet *packet = &sighting->packet;
    bool is_cnp = opcode_table[packet->opcode].operation == OPERATION_CNP;

    analysis_tally(analysis, flow, is_cnp ? TALLY_CNPS : TALLY_CONGESTION_MARKS);
    /* Congestion is a state, so only its first sign is an event. */
    if (flow && flow->has_congestion_event)
        return;
    if (flow)
        flow->has_congestion_event = true;
    event_add(analysis, EVENT_CONGESTION, flow, sighting, "%s QP 0x%x",
              is_cnp ? "a CNP tells of congestion to" : "a congestion mark on a packet to", packet_qpn(packet));
}

static void note_conditions(struct analysis *analysis, struct flow *flow, struct sighting *sighting,
                            unsigned conditions)
{
    const struct packet *packet = &sighting->packet;
    char path[DESCRIPTION_SIZE];

    if (conditions & IS_CONGESTED)
        note_congestion(analysis, flow, sighting);
    if (conditions & HAS_FAULT) {
        sighting->marks |= MARK_FAULT;
        analysis_tally(analysis, flow, TALLY_FAULTS);
        event_add(analysis, EVENT_FAULT, flow, sighting, "%s at PSN %u, %s", opcode_name(packet->opcode), packet->psn,
                  sighting->comment);
    }
    if (conditions & HAS_COMMENT)
        event_add(analysis, EVENT_COMMENT, flow, sighting, "%s", sighting->comment);
    if (conditions & HAS_BAD_ICRC) {
        sighting->marks |= MARK_BAD_ICRC;
        analysis_tally(analysis, flow, TALLY_BAD_ICRCS);
        event_add(analysis, EVENT_BAD_ICRC, flow, sighting, "%s at PSN %u has a bad ICRC, so its receiver drops it",
                  opcode_name(packet->opcode), packet->psn);
    }
    if (conditions & IS_MALFORMED) {
        sighting->marks |= MARK_MALFORMED;
        analysis_tally(analysis, flow, TALLY_MALFORMED);
        event_add(analysis, EVENT_MALFORMED, flow, sighting, "%s: %u bytes that are no valid packet",
                  describe_path(path, sizeof path, &sighting->path), sighting->size);
    }
}

static void follow(struct analysis *analysis, struct flow *flow, struct sighting *sighting)
{
    const struct packet *packet = &sighting->packet;
    uint8_t opcode = packet->opcode;

    flow->packets++;
    flow->last_record = sighting->record;
    flow->last_frame = sighting->frame;
    flow->first_time = MIN(flow->first_time, sighting->time);
    flow->last_time = MAX(flow->last_time, sighting->time);
    flow->source_port = sighting->envelope->udp.source_port;
    /* Any field of a damaged packet may be wrong, so it counts only as the request that was due. */
    if (is_damaged(analysis, sighting) && !(is_verbs_request(opcode) && packet->psn == flow->requests.next))
        return;
    flow->is_xrc |= (opcode & SERVICE_MASK) == SERVICE_XRC;

    if (is_verbs_request(opcode))
        follow_request(analysis, flow, sighting);
    else if (opcode_has(opcode, IS_RESPONSE))
        follow_response(analysis, flow, sighting);
    else if (opcode == OPCODE_TID_RESYNC)
        event_add(analysis, EVENT_RESYNC, flow, sighting,
                  "TID data or its ACK was lost; the flow takes a new generation");
    else if (opcode_has(opcode, HAS_KDETH))
        follow_tid_data(analysis, flow, NULL, sighting);
}

static void classify(struct analysis *analysis, struct sighting *sighting)
{
    struct totals *totals = &analysis->totals;
    struct flow *flow = find_flow(analysis, sighting);

    totals->cut += sighting->cut;
    totals->cut_headers += sighting->cut && sighting->decoded < DECODED_HEADERS;
    totals->cut_batches += sighting->cut_off > 0;
    totals->good_icrcs += sighting->icrc == ICRC_GOOD;
    totals->unchecked_icrcs += sighting->icrc == ICRC_UNCHECKED;
    if (flow)
        follow(analysis, flow, sighting);
    else if (!is_damaged(analysis, sighting))
        management_follow(analysis, sighting);
    note_conditions(analysis, flow, sighting, conditions_of(sighting));
    if (flow && analysis->options.keeps_samples)
        samples_add(&analysis->samples, flow, sighting);
}

/* The range is limited so that sums and differences cannot overflow. */
static int64_t since_start(const struct analysis *analysis, uint64_t time)
{
    return MAX(MIN((int64_t)(time - analysis->start), INT64_MAX / 4), INT64_MIN / 4);
}

static void place(const struct analysis *analysis, struct sighting *sighting)
{
    sighting->record = analysis->totals.records;
    sighting->frame = analysis->record->frame;
    sighting->time = since_start(analysis, sighting->envelope->time);
}

/* Counts a sighting. If the packet has been seen before, returns true and leaves only the conditions that are new. */
static bool was_seen(struct analysis *analysis, const struct sighting *sighting, unsigned *conditions)
{
    struct identity identity = identity_of(sighting);
    uint8_t none = 0, *in_file = &none, *in_any_file = &none;
    const struct clocks *clocks = analysis->options.clocks;

    bool is_copy = sighting->decoded >= DECODED_BTH && copies_check(&analysis->copies, sighting, &identity, &in_file);
    bool is_repeat = !is_copy && clocks && repeats_check(&analysis->repeats, clocks, sighting, &identity, &in_any_file);
    unsigned known = *in_file | *in_any_file;

    analysis->totals.packets += !is_repeat;
    analysis->totals.copies += is_copy;
    analysis->totals.repeats += is_repeat;
    *in_file = *in_any_file = (uint8_t)(known | *conditions);
    *conditions &= ~known;
    return is_copy || is_repeat;
}

static void take_packet(void *context, struct sighting *sighting)
{
    struct analysis *analysis = context;
    const struct record *record = analysis->record;
    char comment[TEXT_SIZE];

    place(analysis, sighting);
    sighting->marks = sighting->cut ? MARK_CUT : 0;
    sighting->comment = NULL;
    if (record->comment && sighting->part == 0)
        sighting->comment = text_escape(comment, sizeof comment, record->comment, record->comment_size);

    unsigned conditions = conditions_of(sighting);
    if (was_seen(analysis, sighting, &conditions)) {
        struct flow_key key;
        sighting->marks |= MARK_COPY;
        /* The damage or the mark may have come between the two places. */
        if (conditions)
            note_conditions(analysis, find_key(&key, sighting) ? flow_find(&analysis->flows, &key) : NULL, sighting,
                            conditions);
    } else {
        classify(analysis, sighting);
    }
    if (analysis->options.on_packet)
        analysis->options.on_packet(analysis->options.context, sighting);
}

static void suspect_port(void *context, struct sighting *sighting)
{
    if (sighting->icrc == ICRC_GOOD)
        ((struct analysis *)context)->likely_port = sighting->envelope->udp.destination_port;
}

static void take_pause(struct analysis *analysis, const struct envelope *envelope)
{
    struct sighting sighting = {.envelope = envelope};
    const struct clocks *clocks = analysis->options.clocks;
    struct pause_frame frame;

    if (!pause_parse(&frame, envelope))
        return;
    struct identity identity = pause_identity(&frame, envelope);
    place(analysis, &sighting);
    if (!clocks || !repeats_check(&analysis->repeats, clocks, &sighting, &identity, &(uint8_t *){NULL}))
        pauses_add(analysis, &frame, &sighting);
}

void analysis_add(struct analysis *analysis, const struct record *record)
{
    struct envelope envelope;
    enum carrier carrier = unwrap(&envelope, record);

    if (analysis->totals.records++ == 0)
        analysis->start = envelope.time;
    analysis->duration = MAX(analysis->duration, since_start(analysis, envelope.time));
    analysis->record = record;
    if (carries_rdma(&envelope, carrier, &analysis->options.ports) && decode(&envelope, carrier, take_packet, analysis))
        return;

    analysis->totals.other_records++;
    if (carrier == CARRIER_UDP && !analysis->likely_port)
        decode(&envelope, carrier, suspect_port, analysis);
    if (carrier == CARRIER_MAC_CONTROL)
        take_pause(analysis, &envelope);
    if (carrier == CARRIER_UNKNOWN_LINK) {
        analysis->totals.unknown_link_records++;
        analysis->unknown_link_type = record->link_type;
    }
}

__attribute__((format(printf, 2, 3))) static void warn(struct analysis *analysis, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    text_format_list(analysis->warnings[analysis->warning_count++], format, arguments);
    va_end(arguments);
}

void analysis_note_problem(struct analysis *analysis, const char *name, const char *problem, uint64_t frames)
{
    warn(analysis, "%s%s%s; showing the %s before that", name ?: "", name ? ": " : "", problem,
         text_count(frames, "frame").text);
}

static void collect_warnings(struct analysis *analysis)
{
    const struct totals *totals = &analysis->totals;

    if (totals->unknown_link_records)
        warn(analysis, "skipped %s of link type %u, which is not supported",
             text_count(totals->unknown_link_records, "frame").text, analysis->unknown_link_type);
    if (analysis->likely_port)
        warn(analysis, "UDP port %u carries RDMA traffic that was skipped; add --port %u", analysis->likely_port,
             analysis->likely_port);
    if (totals->cut_headers)
        warn(analysis,
             "the snap length cut off headers of %s, which may hide NAKs and lengths; capture 160 bytes or more",
             text_count(totals->cut_headers, "packet").text);
    if (totals->cut_batches)
        warn(analysis,
             "the snap length cut off packets inside GSO batches, so counts are too low; capture whole frames");
    if (totals->untracked)
        warn(analysis, "only the first %u one-way flows are followed, which leaves out %s", MAX_FLOWS,
             text_count(totals->untracked, "packet").text);
    if (analysis->pauses.is_full)
        warn(analysis, "only the first %u senders of pauses are listed", MAX_PAUSERS);
    if (totals->tallies[TALLY_BAD_ICRCS] > 1 && !totals->good_icrcs)
        warn(analysis,
             "every ICRC is bad: NAT may have rewritten the packets, or they were captured before being sealed");
}

void analysis_finish(struct analysis *analysis)
{
    for (size_t i = 0; i < analysis->flows.count; i++)
        finish_requests(analysis, analysis->flows.all[i]);
    flows_number(&analysis->flows);
    messages_sort(&analysis->messages);
    samples_finish(&analysis->samples);
    collect_warnings(analysis);
}
