#include "transport/key.h"

#include "base/util.h"

/* An entry's other fields change only while it is CHANGING and has no pins. */
enum key_state { KEY_FREE, KEY_UNBOUND, KEY_VALID, KEY_CHANGING };

enum { HALF_BITS = 12, HALF_MASK = 0xfff, TAG_BITS = 8, TAG_MASK = 0xff, QUARANTINE = 1024 };

/* Indices are scrambled by a small Feistel network: the table stays dense while keys spread over all 24 bits. */
static uint32_t round_function(const struct key_table *table, uint32_t half, unsigned round)
{
    return ((half ^ table->secret[round]) * (table->secret[3] | 1)) >> (32 - HALF_BITS);
}

static uint32_t scramble(const struct key_table *table, uint32_t index, unsigned first_round)
{
    uint32_t high = index >> HALF_BITS, low = index & HALF_MASK;
    high ^= round_function(table, low, first_round);
    low ^= round_function(table, high, 1);
    high ^= round_function(table, low, 2 - first_round);
    return high << HALF_BITS | low;
}

static struct key *entry_at(const struct key_table *table, uint32_t index)
{
    return &table->blocks[index / KEY_BLOCK_SIZE][index % KEY_BLOCK_SIZE];
}

static uint32_t index_of(const struct key_table *table, uint32_t value)
{
    return scramble(table, value >> TAG_BITS, 2);
}

static struct key *find(const struct key_table *table, uint32_t value)
{
    uint32_t index = index_of(table, value);
    return index < table->capacity ? entry_at(table, index) : NULL;
}

void key_table_init(struct key_table *table, struct key *entries, uint32_t count, uint64_t seed, void (*relax)(void))
{
    *table = (struct key_table){.capacity = count, .random = seed, .relax = relax, .blocks = {entries}};
    for (size_t i = 0; i < ARRAY_SIZE(table->secret); i++)
        table->secret[i] = (uint32_t)random_next(&table->random);
}

/* Programs take a key of 0 to mean none, so the index that would give it is left out. */
static uint32_t next_fresh_index(const struct key_table *table)
{
    uint32_t index = table->used;
    return scramble(table, index, 0) == 0 ? index + 1 : index;
}

bool key_table_wants_block(const struct key_table *table)
{
    if (table->capacity < KEY_BLOCK_SIZE || table->capacity == KEY_TABLE_SIZE)
        return false;
    return next_fresh_index(table) >= table->capacity && table->free_count < QUARANTINE;
}

void key_table_add_block(struct key_table *table, struct key *entries)
{
    table->blocks[table->capacity / KEY_BLOCK_SIZE] = entries;
    table->capacity += KEY_BLOCK_SIZE;
}

void key_table_unpin_all(struct key_table *table)
{
    for (uint32_t index = 0; index < table->used; index++) {
        struct key *key = entry_at(table, index);
        if (key->pins)
            key->pins = 0;
        if (key->state == KEY_CHANGING)
            key->state = KEY_UNBOUND;
    }
}

/*
 * Takes the entry for a change and returns its former state. Both this and pin() write one word and then read the
 * other, sequentially consistent, so at least one of them sees the other.
 */
static enum key_state begin_change(const struct key_table *table, struct key *key)
{
    uint32_t state;
    while ((state = atomic_exchange(&key->state, KEY_CHANGING)) == KEY_CHANGING)
        table->relax();
    while (atomic_load(&key->pins))
        table->relax();
    return state;
}

static void publish(struct key *key, enum key_state state)
{
    atomic_store_explicit(&key->state, state, memory_order_release);
}

/* Never waits: the caller may hold an earlier pin of the same entry, which the changer is waiting for. */
static enum key_state pin(struct key *key)
{
    atomic_fetch_add(&key->pins, 1);
    return atomic_load(&key->state);
}

/* Free entries form a circle, so the last one's successor is the first. */
static uint32_t take_free_index(struct key_table *table)
{
    struct key *last = entry_at(table, table->free_last);
    uint32_t first = last->next_free;
    last->next_free = entry_at(table, first)->next_free;
    table->free_count--;
    return first;
}

static void add_free_index(struct key_table *table, uint32_t index)
{
    struct key *last = entry_at(table, table->free_count++ ? table->free_last : index);
    entry_at(table, index)->next_free = last->next_free;
    last->next_free = index;
    table->free_last = index;
}

struct key *key_create(struct key_table *table, enum key_kind kind, const struct grant *grant)
{
    uint32_t index = next_fresh_index(table);

    if (index < table->capacity && table->free_count < QUARANTINE)
        table->used = index + 1;
    else if (table->free_count)
        index = take_free_index(table);
    else
        return NULL;
    struct key *key = entry_at(table, index);
    begin_change(table, key);
    uint32_t new_tag = (key->value + 1 + (uint32_t)(random_next(&table->random) % TAG_MASK)) & TAG_MASK;
    key->value = scramble(table, index, 0) << TAG_BITS | new_tag;
    key->kind = kind;
    key->qp_number = 0;
    key->grant = *grant;
    publish(key, kind == KEY_REGION ? KEY_VALID : KEY_UNBOUND);
    return key;
}

static void unbind(struct key *window)
{
    if (window->region)
        window->region->windows--;
    window->region = NULL;
}

bool key_destroy(struct key_table *table, struct key *key)
{
    /* begin_change fails the accesses of that moment, so a refusal that is certain comes first. */
    if (key->windows)
        return false;
    enum key_state state = begin_change(table, key);
    if (key->windows) {
        publish(key, state);
        return false;
    }
    unbind(key);
    add_free_index(table, index_of(table, key->value));
    publish(key, KEY_FREE);
    return true;
}

bool key_regrant(struct key_table *table, struct key *key, const struct grant *grant)
{
    if (key->windows)
        return false;
    begin_change(table, key);
    bool allowed = key->windows == 0;
    if (allowed)
        key->grant = *grant;
    publish(key, KEY_VALID);
    return allowed;
}

static enum cause check_identity(const struct key *key, enum key_state state, const struct key_request *request)
{
    if (state == KEY_CHANGING)
        return CAUSE_KEY_REVOKED;
    if (key->value != request->key || request->key == 0)
        return CAUSE_KEY_UNKNOWN;
    if (state != KEY_VALID)
        return CAUSE_KEY_REVOKED;
    return key->grant.pd == request->pd ? CAUSE_NONE : CAUSE_KEY_DOMAIN;
}

static enum cause check_access(const struct key *key, const struct key_request *request)
{
    const struct grant *grant = &key->grant;

    if (key->kind != KEY_REGION && !(request->rights & ACCESS_REMOTE_ANY))
        return CAUSE_KEY_KIND;
    if (key->kind == KEY_WINDOW_2 && key->qp_number != request->qp_number)
        return CAUSE_KEY_OTHER_QP;
    if (request->rights & ~grant->rights)
        return CAUSE_KEY_RIGHTS;
    if (request->any_range)
        return CAUSE_NONE;
    if (request->address < grant->iova || request->length > grant->length ||
        request->address - grant->iova > grant->length - request->length)
        return CAUSE_KEY_RANGE;
    return CAUSE_NONE;
}

static enum cause refuse(struct diagnosis *why, enum cause cause, const struct key *key,
                         const struct key_request *request)
{
    why->access.key = request->key;
    why->access.address = request->address;
    why->access.length = request->length;
    why->access.remote = request->rights & ACCESS_REMOTE_ANY;
    if (cause == CAUSE_KEY_RIGHTS)
        return diagnose(why, cause, key->grant.rights, request->rights);
    if (cause == CAUSE_KEY_RANGE)
        return diagnose(why, cause, key->grant.iova, key->grant.length);
    return diagnose(why, cause, 0, 0);
}

struct key *key_pin(struct key_table *table, const struct key_request *request, struct diagnosis *why)
{
    struct key *key = find(table, request->key);
    if (!key) {
        refuse(why, CAUSE_KEY_UNKNOWN, NULL, request);
        return NULL;
    }
    enum cause cause = check_identity(key, pin(key), request);
    if (!cause)
        cause = check_access(key, request);
    if (!cause)
        return key;
    refuse(why, cause, key, request);
    key_unpin(key);
    return NULL;
}

ALWAYS_INLINE struct key *key_pin_cached(struct key_table *table, struct key_cache *cache,
                                         const struct key_request *request)
{
    if (unlikely(cache->value != request->key))
        *cache = (struct key_cache){find(table, request->key), request->key};
    struct key *key = cache->entry;
    if (!key)
        return NULL;
    if (!check_identity(key, pin(key), request) && !check_access(key, request))
        return key;
    key_unpin(key);
    return NULL;
}

uint32_t key_covering(struct key_table *table, uint32_t pd, uint64_t address, uint64_t length)
{
    struct key_request request = {.address = address, .length = length};
    uint32_t found = 0;

    for (uint32_t index = 0; index < table->used && !found; index++) {
        struct key *key = entry_at(table, index);
        if (pin(key) == KEY_VALID && key->grant.pd == pd && check_access(key, &request) == CAUSE_NONE)
            found = key->value;
        key_unpin(key);
    }
    return found;
}

static enum window_state window_state_of(const struct key *key, enum key_state state)
{
    if (state == KEY_CHANGING || key->kind == KEY_REGION)
        return WINDOW_NONE;
    if (state == KEY_FREE)
        return WINDOW_DEALLOCATED;
    if (state == KEY_VALID)
        return WINDOW_BOUND;
    return key->qp_number ? WINDOW_INVALIDATED : WINDOW_NEVER_BOUND;
}

enum window_state key_find_window(struct key_table *table, uint32_t value, uint32_t *latest)
{
    struct key *key = find(table, value);
    if (!key)
        return WINDOW_NONE;
    enum window_state state = window_state_of(key, pin(key));
    if (state != WINDOW_NONE)
        *latest = key->value;
    key_unpin(key);
    return state;
}

/* Finds the region for a bind and counts the window against it, which keeps it from changing or going. */
static struct key *claim_region(struct key_table *table, const struct window_bind *bind, uint32_t pd,
                                struct diagnosis *why)
{
    bool writes = bind->rights & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
    struct key_request request = {.key = bind->region_key,
                                  .rights = IBV_ACCESS_MW_BIND | (writes ? IBV_ACCESS_LOCAL_WRITE : 0),
                                  .pd = pd,
                                  .address = bind->address,
                                  .length = bind->length};
    struct key *region = key_pin(table, &request, why);
    if (!region)
        return NULL;
    bool allowed = !(region->grant.rights & IBV_ACCESS_ZERO_BASED);
    if (allowed)
        region->windows++;
    else
        refuse(why, CAUSE_KEY_KIND, region, &request);
    key_unpin(region);
    return allowed ? region : NULL;
}

static enum cause check_window(const struct key *window, enum key_state state, const struct window_bind *bind,
                               uint32_t pd)
{
    if (state == KEY_FREE)
        return CAUSE_KEY_REVOKED;
    if (window->grant.pd != pd)
        return CAUSE_KEY_DOMAIN;
    if (window->kind == KEY_WINDOW_1)
        return bind->rights & IBV_ACCESS_ZERO_BASED ? CAUSE_KEY_KIND : CAUSE_NONE;
    return window->kind == KEY_REGION || state == KEY_VALID || bind->length == 0 ? CAUSE_KEY_KIND : CAUSE_NONE;
}

enum cause key_bind(struct key_table *table, const struct window_bind *bind, uint32_t pd, uint32_t qp_number,
                    struct diagnosis *why)
{
    struct key_request request = {.key = bind->rkey, .address = bind->address, .length = bind->length};
    struct key *window = find(table, bind->rkey), *region = NULL;
    if (!window)
        return refuse(why, CAUSE_KEY_UNKNOWN, NULL, &request);
    if (bind->length && !(region = claim_region(table, bind, pd, why)))
        return why->cause;

    enum key_state state = begin_change(table, window);
    enum cause cause = check_window(window, state, bind, pd);
    if (cause) {
        if (region)
            region->windows--;
        refuse(why, cause, window, &request);
        publish(window, state);
        return cause;
    }
    unbind(window);
    window->value = bind->rkey;
    window->region = region;
    window->qp_number = qp_number;
    window->grant = (struct grant){.iova = bind->rights & IBV_ACCESS_ZERO_BASED ? 0 : bind->address,
                                   .length = bind->length,
                                   .base = region ? (uintptr_t)key_memory(region, bind->address) : 0,
                                   .pd = pd,
                                   .rights = bind->rights};
    publish(window, region ? KEY_VALID : KEY_UNBOUND);
    return CAUSE_NONE;
}

static enum cause check_invalidation(const struct key *key, enum key_state state, const struct key_request *request,
                                     bool binder_only)
{
    /* Invalidating a window that is already unbound is allowed. */
    enum cause cause = check_identity(key, state == KEY_UNBOUND ? KEY_VALID : state, request);
    if (cause)
        return cause;
    if (key->kind != KEY_WINDOW_2)
        return CAUSE_KEY_KIND;
    return binder_only && state == KEY_VALID && key->qp_number != request->qp_number ? CAUSE_KEY_OTHER_QP : CAUSE_NONE;
}

enum cause key_invalidate(struct key_table *table, const struct key_request *request, bool remote,
                          struct diagnosis *why)
{
    struct key *key = find(table, request->key);
    if (!key)
        return refuse(why, CAUSE_KEY_UNKNOWN, NULL, request);

    /* Checking before begin_change keeps a bad request from failing a region's other users. */
    bool binder_only = remote || table->only_binder_invalidates;
    enum cause cause = check_invalidation(key, pin(key), request, binder_only);
    key_unpin(key);
    if (!cause) {
        enum key_state state = begin_change(table, key);
        cause = check_invalidation(key, state, request, binder_only);
        if (!cause)
            unbind(key);
        publish(key, cause ? state : KEY_UNBOUND);
    }
    return cause ? refuse(why, cause, key, request) : CAUSE_NONE;
}
