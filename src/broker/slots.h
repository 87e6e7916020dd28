/*
 * Slots, the top byte of QP numbers and communication IDs. The owner of slot N holds a socket name for it, so a
 * new broker can tell which are taken even if their owners are stopped, and keeps each until its owner rejoins or dies.
 */
#pragma once

#include "broker/client.h"

/* Begins recovery if an earlier broker's clients are alive. */
void slots_begin_recovery(uint64_t now);

/* Whether an earlier broker's clients are still being waited for. Nothing new is given out, and nothing is refused,
 * until then. */
bool slots_recovering(void);

bool slots_any_not_rejoined(void);

/* Whether any client has had a slot from this broker. */
bool slots_ever_used(void);

/* Whether a process that has not rejoined listens on this port of the CM. */
bool slots_listener_not_rejoined(uint16_t space, uint16_t port);

/* Gives the client a slot, and in `claim` the descriptor that holds its name. Returns 0 or an errno. */
int slot_allocate(struct client *client, int *claim);

/* Gives an earlier broker's client its slot back. Returns 0 or an errno. */
int slot_reclaim(struct client *client, uint32_t slot);

/* That client has given back all that it holds. */
void slot_restored(uint8_t slot, uint64_t now);

bool slot_is_restored(uint8_t slot);

void slot_release(uint8_t slot, uint64_t now);

/* NULL for a slot that is free or reserved, or whose owner has yet to rejoin. */
struct client *slot_owner(uint8_t slot);

/* Whether it is certain that no process has the slot. */
bool slot_is_vacant(uint8_t slot);

/* Whether this broker has given it to a new process, so that any owner from an earlier broker's time is dead. */
bool slot_was_given_out(uint8_t slot);

/* Returns the next deadline. */
uint64_t slots_tick(uint64_t now);
