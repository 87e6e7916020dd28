/*
 * Sets the clocks of several files by the packets that they share. It needs a first reading of them all, of which it
 * keeps a bounded sample. Files count from 0 here.
 */
#pragma once

#include "cli/trace/identity.h"

struct clocks;

/* NULL when out of memory. */
struct clocks *clocks_new(unsigned file_count, const struct ports *ports);
void clocks_free(struct clocks *clocks);

void clocks_add(struct clocks *clocks, unsigned file, const struct record *record);

/* Call once, after every record has been added. False when out of memory. */
bool clocks_set(struct clocks *clocks);

/* How far a file's clock is ahead at a time of its own. The first of files that share packets is taken to be right. */
int64_t clocks_offset(const struct clocks *clocks, unsigned file, uint64_t time);

/* The same in the middle of the file. False if it shares no packet with another, so that nothing is known. */
bool clocks_typical_offset(const struct clocks *clocks, unsigned file, int64_t *offset);

/* False for files that cover different times, as the parts of a rotated capture do. */
bool clocks_overlap(const struct clocks *clocks, unsigned one, unsigned other);
