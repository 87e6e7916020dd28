/* Ethernet's flow control: PFC (IEEE 802.1Qbb), which pauses a priority, and the older PAUSE of a whole link. */
#pragma once

#include "cli/trace/identity.h"
#include "cli/trace/text.h"

enum { PRIORITIES = 8, WHOLE_LINK = PRIORITIES, MAX_PAUSERS = 1024 };

struct pause_frame {
    unsigned classes;                /* a bit for each priority that it speaks of, or that of WHOLE_LINK */
    uint16_t quanta[WHOLE_LINK + 1]; /* of 512 bit times; 0 ends a pause */
};

struct pauses {
    /* In frames. One that pauses some priorities and resumes others is a pause. */
    uint64_t pfc_pauses, pfc_resumes, link_pauses, link_resumes;
    size_t count;
    struct pauser {
        uint8_t mac[ETHER_ADDR_LEN];
        uint8_t priority;
        uint64_t pauses, resumes, quanta;
    } pausers[MAX_PAUSERS]; /* the first that were seen */
    bool is_full;
};

/* For CARRIER_MAC_CONTROL. False for another opcode, or a frame that is cut short. */
bool pause_parse(struct pause_frame *frame, const struct envelope *envelope);

struct identity pause_identity(const struct pause_frame *frame, const struct envelope *envelope);

struct analysis;

/* The sighting has only its envelope, record, frame and time. */
void pauses_add(struct analysis *analysis, const struct pause_frame *frame, const struct sighting *sighting);

/* Its MAC address. */
struct phrase pauser_name(const struct pauser *pauser);
/* "priority 3" or "the whole link". */
struct phrase pauser_scope(const struct pauser *pauser);
