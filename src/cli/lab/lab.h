/*
 * A lab is a tree of namespaces. Its process 1 holds a bridge for each rail and the namespaces of every host. Programs
 * in the lab have no capabilities, so they ask process 1 for whatever needs one, and it forks a worker for each asker.
 */
#pragma once

#include <limits.h>

#include "os/lab_state.h"

#define LAB_SOCKET LAB_FOLDER "/socket"
#define LAB_BIN LAB_FOLDER "/bin"
#define LAB_UROCE LAB_BIN "/uroce"
#define LAB_EMPTY LAB_FOLDER "/empty"

/* The status when the lab itself fails, as `uroce run` has it. */
enum { EXIT_LAB_FAILED = 125 };

enum namespace { NAMESPACE_NET, NAMESPACE_UTS, NAMESPACE_IPC, NAMESPACE_MOUNT, NAMESPACES };

/* Host 0 is process 1's own place, where the bridges are. */
enum { SWITCH = 0 };

/* What process 1 and its workers know. */
struct lab {
    unsigned hosts, rails, mtu;
    struct lab_state *state; /* shared; a writer holds the lock on its file */
    int namespaces[LAB_MAX_HOSTS + 1][NAMESPACES];
    int start_folders[LAB_MAX_HOSTS + 1]; /* the one that the lab began in, in each mount namespace */
};

/* Process 1. It sends a byte on `first` when the lab is built, and ends with the job that then comes there. */
_Noreturn void lab_init(struct lab *lab, int first);

/* Serves one connection, in a process of its own. */
_Noreturn void lab_serve(const struct lab *lab, int connection);
