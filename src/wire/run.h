/* Joins packets into a run, which is the reverse of packet_narrow. It leaves the payloads to the caller. */
#pragma once

#include "wire/packet.h"

enum { MIN_MTU = 256 };

/* Whether more of its message could follow a packet or a run under the same header. */
bool run_is_open(const struct packet *run);

/* Whether a lone packet is the next of an open run, with nothing in its headers that the run would lose. */
bool run_is_continued_by(const struct packet *run, const struct packet *next);

/* Adds a packet that continues the run. */
void run_extend(struct packet *run, const struct packet *next);
