/*
 * L_Keys and R_Keys. A key is a scrambled table index and an 8-bit tag. Checks take no lock: a user pins the entry
 * for as long as it touches the memory, and whoever changes the entry first shuts new users out and waits for the
 * pins to go. So once a revocation returns, nothing touches that memory again.
 */
#pragma once

#include <infiniband/verbs.h>
#include <stdatomic.h>

#include "transport/diagnosis.h"

/* In entries. The table grows a block at a time, and entries never move. */
enum { KEY_TABLE_SIZE = 1 << 21, KEY_BLOCK_SIZE = 1 << 12 };

/* Rights that are newer than the oldest headers that we build with. */
enum { ACCESS_FLUSH_GLOBAL = 1 << 8, ACCESS_FLUSH_PERSISTENT = 1 << 9 };
enum {
    ACCESS_REMOTE_ANY = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC |
                        ACCESS_FLUSH_GLOBAL | ACCESS_FLUSH_PERSISTENT
};

enum key_kind { KEY_REGION, KEY_WINDOW_1, KEY_WINDOW_2 };

/* What a key allows: `length` bytes, known to users as `iova` and lying at `base`. */
struct grant {
    uint64_t iova, length;
    uintptr_t base;
    uint32_t pd, rights;
};

/* Each has a cache line to itself, since threads that share no region must not share the line of its pins. */
struct key {
    _Atomic uint32_t state; /* enum key_state in key.c */
    _Atomic uint32_t pins;
    _Atomic uint32_t windows; /* bound to this region */
    uint32_t value;
    struct grant grant;
    struct key *region; /* of a bound window */
    union {
        uint32_t qp_number; /* that last bound the window, or 0 */
        uint32_t next_free; /* free entries queue up, so that a stale key stays recognisable for long */
    };
    uint8_t kind;
};
_Static_assert(sizeof(struct key) == 64, "a block that is aligned to a cache line has a line for each key");

struct key_table {
    _Atomic uint32_t capacity; /* grows after its block is in place, so checks see the block */
    uint32_t free_last, free_count;
    _Atomic uint32_t used; /* key_covering reads it while keys are being made */
    uint32_t secret[4];
    uint64_t random;
    bool only_binder_invalidates; /* a local invalidation too must come through the QP that bound the window */
    void (*relax)(void);          /* lets another thread run while we wait for it */
    struct key *blocks[KEY_TABLE_SIZE / KEY_BLOCK_SIZE];
};

/* `entries` is the first block, zeroed. A table whose first block is shorter than KEY_BLOCK_SIZE never grows. */
void key_table_init(struct key_table *table, struct key *entries, uint32_t count, uint64_t seed, void (*relax)(void));

/* Whether the next key would come from a further block. Without one, it reuses a free entry early if there is any. */
bool key_table_wants_block(const struct key_table *table);
/* Adds KEY_BLOCK_SIZE zeroed entries, which the table must want. The caller serialises this with key_create. */
void key_table_add_block(struct key_table *table, struct key *entries);

/* For a forked child, where the threads that held pins do not exist. */
void key_table_unpin_all(struct key_table *table);

/* The caller serialises these three. A window starts unbound, and only its grant's `pd` counts. NULL if full. */
struct key *key_create(struct key_table *table, enum key_kind kind, const struct grant *grant);
/* These two fail, and change nothing, if windows are bound to the region. */
bool key_destroy(struct key_table *table, struct key *key);
bool key_regrant(struct key_table *table, struct key *key, const struct grant *grant);

/* An access to be checked. The key counts as an R_Key if `rights` has a remote right. */
struct key_request {
    uint32_t key, rights, pd, qp_number;
    uint64_t address, length;
    bool any_range; /* check only the key and the rights */
};

/* Returns the pinned entry, or NULL with `why` filled in. */
struct key *key_pin(struct key_table *table, const struct key_request *request, struct diagnosis *why);

/* The entry that a key last led to, which saves unscrambling it again. Zero to begin with. */
struct key_cache {
    struct key *entry;
    uint32_t value;
};

/* As key_pin, but it says nothing of a refusal. */
struct key *key_pin_cached(struct key_table *table, struct key_cache *cache, const struct key_request *request);

/* The key of some region of the domain that holds this range, or 0. It searches the table, so it is for errors only. */
uint32_t key_covering(struct key_table *table, uint32_t pd, uint64_t address, uint64_t length);

enum window_state { WINDOW_NONE, WINDOW_NEVER_BOUND, WINDOW_BOUND, WINDOW_INVALIDATED, WINDOW_DEALLOCATED };

/* What became of the window that this key's index names, whatever its tag. `latest` gets the window's latest key. */
enum window_state key_find_window(struct key_table *table, uint32_t value, uint32_t *latest);

static inline void key_unpin(struct key *key)
{
    /* Release: our accesses come before a revoker's return. */
    atomic_fetch_sub_explicit(&key->pins, 1, memory_order_release);
}

static inline uint8_t *key_memory(const struct key *key, uint64_t address)
{
    return (uint8_t *)(key->grant.base + (uintptr_t)(address - key->grant.iova));
}

struct window_bind {
    uint64_t address, length;
    uint32_t rkey; /* the window's key from now on */
    uint32_t region_key, rights;
};

enum cause key_bind(struct key_table *table, const struct window_bind *bind, uint32_t pd, uint32_t qp_number,
                    struct diagnosis *why);

/* Unbinds a type 2 window. A remote invalidation must come through the QP that bound it. */
enum cause key_invalidate(struct key_table *table, const struct key_request *request, bool remote,
                          struct diagnosis *why);
