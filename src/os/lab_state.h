/* The size of a lab and the faults on its links. `uroce lab` keeps them in a file that all its hosts see. */
#pragma once

#include "wire/path.h"

/* It exists only inside a lab. */
#define LAB_FOLDER "/dev/shm/.uroce-lab"
#define LAB_STATE LAB_FOLDER "/state"

/* Hosts count from 1 and rails from 0. Host H has the address 10.77.RAIL.H on each rail. */
enum { LAB_MAX_HOSTS = 250, LAB_MAX_RAILS = 8, LAB_SUBNET = 10 << 8 | 77 };

struct lab_state {
    unsigned hosts, rails;
    bool down[LAB_MAX_HOSTS + 1][LAB_MAX_RAILS];
    bool cut[LAB_MAX_HOSTS + 1][LAB_MAX_HOSTS + 1]; /* symmetric */
};

/* Opens LAB_STATE for reading. Returns -1 outside a lab. */
int lab_open_state(void);

/* False if no lab has this address. */
bool lab_locate(const struct gid *address, unsigned *host, unsigned *rail);

enum { LAB_CAUSE_SIZE = 128 };

/* If a fault of the lab keeps packets from going between two addresses, writes the cause and its cure. */
bool lab_explain_silence(const struct gid *source, const struct gid *destination, char text[LAB_CAUSE_SIZE]);
