/*
 * A pcapng file that several processes write at once. Each packet is one appending write, so nobody waits for a
 * process that is stopped, and nothing is buffered in one that is killed. Writers see each other through locks on
 * bytes far past the file's end. An int is 0 or an errno.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "os/lock.h"

struct pcapng {
    int fd;    /* appends, and holds this writer's locks */
    int probe; /* another description, which sees those locks too, and can write in place */
    bool regular;
    uint64_t identity; /* the same for all who have this file open */
    struct lock lock;  /* for appending: threads share a description, and so its locks and its offset */
};

enum pcapng_mode {
    PCAPNG_BEGIN, /* empties the file, unless it has a writer; waits for a pipe's reader */
    PCAPNG_JOIN,  /* adds to what an earlier process of the same run has left */
};

/* The descriptors are adopted. */
int pcapng_open(struct pcapng *file, const char *path, enum pcapng_mode mode);

struct pcapng_packet {
    const uint8_t *bytes; /* from the IP header */
    uint32_t size, original_size;
    uint64_t time; /* nanoseconds since 1970 */
    bool outbound;
    const char *comment; /* may be NULL */
};

/* Thread-safe. Raises no signal, and leaves no part of a packet behind. */
int pcapng_append(struct pcapng *file, const struct pcapng_packet *packet);

/* A claim on a 56-bit key lasts while its writer has the file open. */
void pcapng_claim(const struct pcapng *file, uint64_t key);
bool pcapng_is_claimed(const struct pcapng *file, uint64_t key);

/* For whoever outlives a writer, with a copy of its `probe`: hides a last block that SIGKILL has cut short. */
void pcapng_mend(int probe);
