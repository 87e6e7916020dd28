/* Packets that a fault holds back, and how a lone packet leaves. The stage's lock covers all of it. */
#pragma once

#include "base/list.h"
#include "link/fault/fault.h"
#include "link/link.h"

/* A lone packet with its own copy of the payload. */
struct parcel {
    struct list_node node;
    uint64_t due;
    struct verdict verdict;
    struct link_route route;
    struct path path;
    struct packet packet;
    uint8_t payload[MAX_MTU];
};

/* NULL if too many are held already. */
struct parcel *parcel_new(void);
void parcel_free(struct parcel *parcel);

/* Applies the verdict to a parcel and takes it over. False, with nothing done, if it must go at once and cannot. */
bool hold_submit(struct parcel *parcel, struct link_route *route, uint64_t now);

/* Whether one of this QP's packets waits to be overtaken; and what to call once another has passed. */
bool hold_awaits_overtaking(uint32_t qp_number);
void hold_note_passed(uint32_t qp_number, uint64_t now);

/* Sends what is due by `until`, as far as the links take it. */
void hold_release(uint64_t now, uint64_t until);

/* When hold_release next has work, or NEVER. Needs no lock. */
uint64_t hold_earliest(void);

/* For a forked child, whose parent still sends these. */
void hold_forget(void);
