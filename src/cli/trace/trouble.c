#include "cli/trace/sequence.h"

#include "wire/describe.h"

void note_resend(struct analysis *analysis, struct flow *flow, struct sighting *sighting, struct burst *burst,
                 const char *cause)
{
    const struct packet *packet = &sighting->packet;

    if (sighting_has_fault(sighting, "dup"))
        return;
    sighting->marks |= MARK_RESENT;
    analysis_tally(analysis, flow, TALLY_RESENT);
    if (burst->event && psn_distance(packet->psn, burst->next_psn) == 0)
        burst->event->packets++;
    else
        burst->event = event_add(analysis, EVENT_RESEND, flow, sighting, "%s resent from PSN %u %s",
                                 opcode_name(packet->opcode), packet->psn, cause);
    burst->next_psn = packet->psn + 1;
}

void note_gap(struct analysis *analysis, struct flow *flow, struct sighting *sighting, uint32_t expected)
{
    sighting->marks |= MARK_AFTER_GAP;
    analysis_tally(analysis, flow, TALLY_GAPS);
    event_add(analysis, EVENT_GAP, flow, sighting, "PSN %u came where %u was due: %s lost, reordered or not captured",
              sighting->packet.psn, expected, text_count((sighting->packet.psn - expected) & PSN_MASK, "PSN").text);
}

void note_late(struct analysis *analysis, struct flow *flow, struct sighting *sighting)
{
    sighting->marks |= MARK_LATE;
    analysis_tally(analysis, flow, TALLY_LATE);
    event_add(analysis, EVENT_LATE, flow, sighting, "PSN %u came after later ones: reordered, or lost and resent",
              sighting->packet.psn);
}

void note_activity(struct analysis *analysis, struct flow *requester, struct sighting *sighting, bool is_resend)
{
    int64_t silence = sighting->time - requester->last_activity;
    const struct message *oldest = message_oldest(&requester->queue);
    /* Without a peer, the capture may simply lack the answers. */
    bool was_waiting = requester->peer && oldest && (requester->queue.awaited || !oldest->has_end);

    requester->last_activity = sighting->time;
    if (silence < analysis->options.stall || requester->recovery == RECOVERY_RNR || !(is_resend || was_waiting))
        return;

    struct event *event;
    if (is_resend)
        event = event_add(analysis, EVENT_STALL, requester, sighting, "stalled for %s, until a timeout resent PSN %u",
                          text_duration(silence).text, sighting->packet.psn);
    else
        event = event_add(analysis, EVENT_STALL, requester, sighting, "stalled for %s with the %s at PSN %u unfinished",
                          text_duration(silence).text, message_kind_names[oldest->kind], oldest->first_psn);
    event->duration = silence;
    requester->stall_time = MIN(requester->stall_time + silence, INT64_MAX / 4);
    sighting->marks |= MARK_AFTER_STALL;
    analysis_tally(analysis, requester, TALLY_STALLS);
}
