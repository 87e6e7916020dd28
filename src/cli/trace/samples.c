#include "cli/trace/samples.h"

#include "cli/trace/analysis.h"
#include "wire/aeth.h"

enum { OPENING_PACKETS = 60, OPENING_FLOWS = 32, OPENING_WORTH = 16, TROUBLE_WORTH = 6, FIRST_TROUBLE_WORTH = 20 };

static void keep(struct samples *samples, const struct sample *sample)
{
    while (samples->count == MAX_SAMPLES) {
        size_t count = 0;
        samples->bar++;
        for (size_t i = 0; i < MAX_SAMPLES; i++)
            if (samples->kept[i].worth >= samples->bar)
                samples->kept[count++] = samples->kept[i];
        samples->count = count;
    }
    if (sample->worth >= samples->bar)
        samples->kept[samples->count++] = *sample;
}

/* Half of all numbers give 0, a quarter give 1, and so on, in no rhythm that traffic could share. */
static uint8_t rarity(uint64_t number)
{
    return (uint8_t)__builtin_ctzll(random_next(&number) | 1ULL << 40);
}

static void raise_worth(struct sample *sample, unsigned worth)
{
    sample->worth = (uint8_t)MAX(sample->worth, worth);
}

/* Spreads the worth of a new trouble over the packets of its connection that came just before and come just after. */
static void mark_trouble(struct samples *samples, struct flow *flow, uint64_t troubles, const struct sample *sample)
{
    enum { FIRST_TROUBLES = 16 };
    bool is_early = troubles <= FIRST_TROUBLES && flow->index < OPENING_FLOWS;
    bool is_fatal = sample->marks & MARK_NAK && sample->syndrome != NAK_PSN_SEQUENCE;
    unsigned worth = (is_early || is_fatal ? FIRST_TROUBLE_WORTH : TROUBLE_WORTH) + rarity(sample->record);

    flow->context_left = SAMPLE_CONTEXT;
    flow->context_worth = (uint8_t)worth;
    for (struct sample *near = samples->recent; near < samples->recent + RECENT_SAMPLES; near++)
        if (near->flow && (near->flow == flow || near->flow == flow->peer) &&
            near->ordinal + SAMPLE_CONTEXT >= sample->ordinal)
            raise_worth(near, worth);
}

void samples_add(struct samples *samples, struct flow *flow, const struct sighting *sighting)
{
    const struct packet *packet = &sighting->packet;
    const struct flow *reverse = flow_reverse(flow);
    struct flow *leader = flow_leads(flow) ? flow : flow->peer;
    struct sample *sample = &samples->recent[samples->seen++ % RECENT_SAMPLES];
    uint64_t troubles = flow->troubles + (reverse ? reverse->troubles : 0);

    if (sample->flow)
        keep(samples, sample);
    *sample = (struct sample){
        .flow = flow,
        .record = sighting->record,
        .frame = sighting->frame,
        .ordinal = flow->packets + (reverse ? reverse->packets : 0),
        .time = sighting->time,
        .psn = packet->psn,
        .length = opcode_has(packet->opcode, HAS_PAYLOAD) ? packet->length : packet->dma_length,
        .marks = (uint16_t)sighting->marks,
        .opcode = packet->opcode,
        .syndrome = packet->syndrome,
        .worth = rarity(samples->seen),
    };
    if (sample->ordinal <= OPENING_PACKETS && flow->index < OPENING_FLOWS)
        raise_worth(sample, OPENING_WORTH);
    if (troubles != leader->sampled_troubles) {
        leader->sampled_troubles = troubles;
        mark_trouble(samples, leader, troubles, sample);
    } else if (leader->context_left) {
        leader->context_left--;
        raise_worth(sample, leader->context_worth);
    }
}

void samples_finish(struct samples *samples)
{
    for (uint64_t i = samples->seen - MIN(samples->seen, RECENT_SAMPLES); i < samples->seen; i++) {
        struct sample *sample = &samples->recent[i % RECENT_SAMPLES];
        raise_worth(sample, samples->bar + 1); /* how a capture ends is often the point */
        keep(samples, sample);
    }
}
