#include "cli/trace/pauses.h"

#include <stdio.h>

#include "base/bytes.h"
#include "cli/trace/analysis.h"
#include "wire/crc32.h"

enum { OPCODE_PAUSE = 0x0001, OPCODE_PFC = 0x0101, PAUSE_SIZE = 4, PFC_SIZE = 4 + 2 * PRIORITIES };

bool pause_parse(struct pause_frame *frame, const struct envelope *envelope)
{
    const struct span *content = &envelope->content;

    memset(frame, 0, sizeof *frame);
    if (content->captured >= PAUSE_SIZE && get_be16(content->bytes) == OPCODE_PAUSE) {
        frame->classes = 1U << WHOLE_LINK;
        frame->quanta[WHOLE_LINK] = get_be16(content->bytes + 2);
    } else if (content->captured >= PFC_SIZE && get_be16(content->bytes) == OPCODE_PFC) {
        frame->classes = content->bytes[3];
        for (size_t priority = 0; priority < PRIORITIES; priority++)
            if (frame->classes >> priority & 1)
                frame->quanta[priority] = get_be16(content->bytes + 4 + 2 * priority);
    }
    return frame->classes;
}

struct identity pause_identity(const struct pause_frame *frame, const struct envelope *envelope)
{
    uint64_t state = (uint64_t)crc32_update(frame->classes, envelope->source_mac, ETHER_ADDR_LEN) << 32 |
                     crc32_update(0, frame->quanta, sizeof frame->quanta);
    return (struct identity){.fingerprint = random_next(&state)};
}

struct phrase pauser_name(const struct pauser *pauser)
{
    const uint8_t *mac = pauser->mac;
    struct phrase name;

    snprintf(name.text, sizeof name.text, "%02x:%02x:%02x:%02x:%02x:%02x", mac[0], mac[1], mac[2], mac[3], mac[4],
             mac[5]);
    return name;
}

struct phrase pauser_scope(const struct pauser *pauser)
{
    struct phrase scope = {"the whole link"};

    if (pauser->priority != WHOLE_LINK)
        snprintf(scope.text, sizeof scope.text, "priority %u", pauser->priority);
    return scope;
}

/* NULL past the limit. */
static struct pauser *find_pauser(struct pauses *pauses, const uint8_t mac[ETHER_ADDR_LEN], uint8_t priority)
{
    struct pauser *pauser = pauses->pausers;

    for (; pauser < pauses->pausers + pauses->count; pauser++)
        if (pauser->priority == priority && memcmp(pauser->mac, mac, ETHER_ADDR_LEN) == 0)
            return pauser;
    pauses->is_full = pauses->count == MAX_PAUSERS;
    if (pauses->is_full)
        return NULL;
    pauses->count++;
    pauser->priority = priority;
    memcpy(pauser->mac, mac, ETHER_ADDR_LEN);
    return pauser;
}

/* A pause is renewed for as long as the queue is full, so only a sender's first is an event. */
static void count_priority(struct analysis *analysis, const struct sighting *sighting, uint8_t priority,
                           uint16_t quanta)
{
    struct pauser *pauser = find_pauser(&analysis->pauses, sighting->envelope->source_mac, priority);

    if (!pauser)
        return;
    pauser->quanta += quanta;
    if (!quanta)
        pauser->resumes++;
    else if (pauser->pauses++ == 0)
        event_add(analysis, EVENT_PAUSE, NULL, sighting, "%s pauses %s for %u quanta: it is running out of buffers",
                  pauser_name(pauser).text, pauser_scope(pauser).text, quanta);
}

void pauses_add(struct analysis *analysis, const struct pause_frame *frame, const struct sighting *sighting)
{
    struct pauses *pauses = &analysis->pauses;
    bool pauses_any = false;

    for (unsigned priority = 0; priority <= WHOLE_LINK; priority++) {
        if (frame->classes >> priority & 1)
            count_priority(analysis, sighting, (uint8_t)priority, frame->quanta[priority]);
        pauses_any |= frame->quanta[priority] > 0;
    }
    if (frame->classes >> WHOLE_LINK)
        ++*(pauses_any ? &pauses->link_pauses : &pauses->link_resumes);
    else
        ++*(pauses_any ? &pauses->pfc_pauses : &pauses->pfc_resumes);
}
