/*
 * The idle policy: what a thread does after a round. It is one function of that thread's state, the round and the time,
 * and makes no call of its own. docs/performance.md gives what each rule is worth.
 *
 * The background thread has two ways of sleeping. While it listens, every packet wakes it. While the program polls, it
 * stands by instead: packets do not wake it, and it sleeps for a short time, the lease, to find whether the polling has
 * stopped. While the program takes completion events, the thread listens and has a lease too. Senders on this host then
 * leave it asleep for the packets that the program will take (link/event_slots.h).
 */
#pragma once

#include "engine/round.h"

/* What the program's threads have been doing. */
struct poll_state {
    uint64_t last_poll;
    bool last_poll_empty;
    bool polled, posted; /* since the background thread's last round */
    bool took_event;     /* likewise, of a CQ whose senders may wake the program themselves */
    bool standing_by;
    bool has_lease; /* the background thread listens, but also wakes as often as in a stand-by */
    /* Packets in a row that the program took, or was about to take, by polling; and how many start a stand-by. */
    unsigned hits, hits_needed;
};

enum { IDLE_MIN_HITS = 4 };

/* One thread's own. Zero to begin with. */
struct idle_state {
    /* The background thread's. */
    uint64_t lease, lease_start, link_wait, program_seen_at, spin_until, lease_until;
    unsigned spin_skips, spin_penalty;

    /* A polling thread's. */
    uint64_t idle_since, yield_after, naps_until;
    unsigned slow_yields;
    bool nap_timed_out;
};

enum idle_event {
    IDLE_BACKGROUND_ROUND,
    IDLE_POLL, /* a program's thread has polled a completion queue that was empty */
    IDLE_YIELDED,
    IDLE_NAPPED,
};

struct idle_input {
    enum idle_event event;
    uint64_t started, now; /* when the round, the yield or the nap began and ended */
    struct round round;
    struct poll_state polls;
    bool qps_are_waiting; /* in the send scheduler */
};

enum idle_action {
    IDLE_CONTINUE,
    IDLE_SPIN,  /* the background thread leaves the links alone until `until` */
    IDLE_SLEEP, /* the background thread sleeps until `until`, or until it is woken */
    IDLE_YIELD,
    IDLE_NAP, /* a polling thread sleeps until `until`, or until the background thread has taken a packet */
};

struct idle_decision {
    enum idle_action action;
    uint64_t until;
    bool wake_thread; /* a polling thread must see that the background thread runs */
    struct poll_state polls;
};

struct idle_decision idle_decide(struct idle_state *state, const struct idle_input *input);
