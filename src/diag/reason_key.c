/* The words for accesses to memory that were refused. */
#include <inttypes.h>

#include "diag/reason.h"
#include "link/fault/fault.h"

/* Looking at this many takes about as long as formatting a message. */
enum { FEW_KEYS = 256 };

static void add_rights(struct text *text, uint64_t rights)
{
    static const char *const names[] = {"LOCAL_WRITE",  "REMOTE_WRITE",    "REMOTE_READ", "REMOTE_ATOMIC",
                                        "MW_BIND",      "ZERO_BASED",      "ON_DEMAND",   "HUGETLB",
                                        "FLUSH_GLOBAL", "FLUSH_PERSISTENT"};
    const char *separator = "";

    for (unsigned bit = 0; bit < ARRAY_SIZE(names); bit++) {
        if (rights >> bit & 1) {
            text_add(text, "%sIBV_ACCESS_%s", separator, names[bit]);
            separator = " | ";
        }
    }
}

static const char *key_name(const struct diagnosis *why)
{
    return why->access.remote ? "rkey" : "lkey";
}

static bool has_remote_key(const struct send_wqe *request)
{
    unsigned traits = wr_table[request->opcode].traits;
    return traits & WR_RD_ATOMIC || request->opcode == IBV_WR_RDMA_WRITE ||
           request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static bool key_exists(const struct qp *qp, uint32_t value)
{
    struct diagnosis why;
    struct key *key = key_pin(qp->keys, &(struct key_request){.key = value, .pd = qp->pd, .any_range = true}, &why);

    if (key)
        key_unpin(key);
    return key || (why.cause != CAUSE_KEY_UNKNOWN && why.cause != CAUSE_KEY_REVOKED);
}

bool reason_rkey_is_local(const struct qp *qp, const struct send_wqe *request)
{
    bool same_process =
        qpn_slot(qp->attr.dest_qp_num) == qpn_slot(qp->number) && gid_equal(&qp->path.source, &qp->path.destination);
    return has_remote_key(request) && !same_process && key_exists(qp, request->remote.rkey);
}

static bool starts_inside(const struct diagnosis *why)
{
    return why->access.address >= why->actual && why->access.address - why->actual <= why->expected;
}

static bool ends_inside(const struct diagnosis *why)
{
    return why->access.address < why->actual && why->actual - why->access.address < why->access.length;
}

void reason_add_advice(struct text *text, const struct key_search *search, bool searches)
{
    const struct diagnosis *why = &search->why;
    uint64_t address = why->access.address, length = why->access.length;
    uint32_t intended = searches ? key_covering(search->keys, search->pd, address, length) : 0;

    if (why->cause == CAUSE_KEY_UNKNOWN) {
        if (intended)
            text_add(text, "; the region that holds 0x%" PRIx64 " has %s 0x%x", address, key_name(why), intended);
    } else if (intended) {
        text_add(text, "The region that holds it has %s 0x%x", key_name(why), intended);
    } else if (starts_inside(why) || ends_inside(why)) {
        text_add(text, "Check the offset and the length, or register more");
    } else if (searches && key_covering(search->keys, search->pd, __builtin_bswap64(address), length)) {
        text_add(text, "With its bytes swapped the address fits: convert it from network order");
    } else if (address < why->expected) {
        text_add(text, "It looks like an offset: add the region's address");
    } else if (why->access.remote) {
        text_add(text, "remote_addr must be an address in the target's process");
    } else {
        text_add(text, "Register this buffer, or use the one that was registered");
    }
}

static void add_or_defer_advice(struct text *text, const struct error_context *error)
{
    struct key_search search = {error->qp->keys, error->qp->pd, *error->why};

    if (search.keys->used <= FEW_KEYS)
        reason_add_advice(text, &search, true);
    else
        *error->search = search;
}

static void add_unknown_key(struct text *text, const struct error_context *error)
{
    const struct diagnosis *why = error->why;
    const struct send_wqe *request = error->request;
    uint32_t key = why->access.key;

    if (key == FAULT_BAD_RKEY && why->access.remote) {
        text_add(text, "the rkey is 0x%x, as an access error injected by --fault makes it", key);
        return;
    }
    text_add(text, "%s 0x%x is not the key of any region. ", key_name(why), key);
    if (key == 0)
        text_add(text, "It was probably never set");
    else if (key_exists(error->qp, __builtin_bswap32(key)))
        text_add(text, "With its bytes swapped it is one: convert it from network order");
    else if (request && has_remote_key(request) && request->remote.rkey == key)
        text_add(text, "It is the request's rkey, but sg_list needs the lkey of the local buffer");
    else if (why->access.remote)
        text_add(text, "The requester must use the rkey that the target gave it, not a key of its own");
    else
        text_add(text, "Register the buffer and use its lkey, not a key from the peer");
    add_or_defer_advice(text, error);
}

static const char *access_name(const struct packet *packet)
{
    enum operation operation = packet ? opcode_table[packet->opcode].operation : OPERATION_READ;

    if (operation == OPERATION_WRITE)
        return "write";
    return operation == OPERATION_READ ? "read" : "access";
}

static void add_range(struct text *text, const struct error_context *error)
{
    const struct diagnosis *why = error->why;
    uint64_t start = why->actual, size = why->expected, address = why->access.address;

    text_add(text, "the %s at 0x%" PRIx64 " ", why->access.remote ? access_name(error->packet) : "buffer", address);
    if (starts_inside(why)) {
        text_add(text, "ends ");
        text_add_count(text, address - start + why->access.length - size, "byte");
        text_add(text, " past");
    } else if (ends_inside(why)) {
        text_add(text, "starts ");
        text_add_count(text, start - address, "byte");
        text_add(text, " before");
    } else {
        text_add(text, "lies outside");
    }
    text_add(text, " its region (%s 0x%x: %" PRIu64 " bytes at 0x%" PRIx64 "). ", key_name(why), why->access.key, size,
             start);
    add_or_defer_advice(text, error);
}

static void add_wrong_kind(struct text *text, const struct error_context *error)
{
    const struct send_wqe *request = error->request;
    uint32_t key = error->why->access.key;

    if (request && request->opcode == IBV_WR_BIND_MW)
        text_add(text,
                 "key 0x%x cannot take this bind. A type 2 window must be invalidated first and needs a length; "
                 "neither a region nor a type 1 window may be zero-based",
                 key);
    else if (error->why->access.remote || (request && request->opcode == IBV_WR_LOCAL_INV))
        text_add(text, "key 0x%x cannot be invalidated. Only a type 2 memory window's can", key);
    else
        text_add(text, "lkey 0x%x is the rkey of a memory window. Use the lkey of its region", key);
}

/* Adds what became of a memory window, if the key that was refused is one of that window's. */
static bool add_mw_key(struct text *text, const struct error_context *error)
{
    uint32_t key = error->why->access.key, latest = 0;
    enum window_state state = key_find_window(error->qp->keys, key, &latest);

    if (state == WINDOW_NONE)
        return false;
    text_add(text, "rkey 0x%x ", key);
    if (state == WINDOW_DEALLOCATED)
        text_add(text, "is the stale key of a memory window that was deallocated. Keep a window until all work on it "
                       "has completed");
    else if (state == WINDOW_NEVER_BOUND)
        text_add(text, "belongs to a memory window that was never bound. Bind it, wait for the completion, and use "
                       "the key that the bind gave it");
    else if (state == WINDOW_INVALIDATED)
        text_add(text, "is the stale key of a memory window that was invalidated. Bind it again, wait for the "
                       "completion, and use the key that the bind gave it");
    else if (key == ibv_inc_rkey(latest))
        text_add(text,
                 "is the next key of a memory window that is still bound with rkey 0x%x. Wait for the new bind to "
                 "complete before using its key",
                 latest);
    else
        text_add(text,
                 "is a stale key of a memory window, whose last bind gave it rkey 0x%x. Each bind changes the key: "
                 "use the new one, and finish all work under the old one first",
                 latest);
    return true;
}

void reason_add_access(struct text *text, const struct error_context *error)
{
    const struct diagnosis *why = error->why;
    const char *name = key_name(why);
    uint32_t key = why->access.key, number = error->qp->number;

    if ((why->cause == CAUSE_KEY_UNKNOWN || why->cause == CAUSE_KEY_REVOKED) && add_mw_key(text, error))
        return;
    switch (why->cause) {
    case CAUSE_KEY_UNKNOWN:
        add_unknown_key(text, error);
        break;
    case CAUSE_KEY_REVOKED:
        text_add(text, "%s 0x%x was deregistered or invalidated. Keep a region until all work on it has completed",
                 name, key);
        break;
    case CAUSE_KEY_DOMAIN:
        text_add(text,
                 "%s 0x%x belongs to another protection domain than QP 0x%x. Register the memory with the QP's pd",
                 name, key, number);
        break;
    case CAUSE_KEY_RIGHTS:
        text_add(text, "%s 0x%x lacks ", name, key);
        add_rights(text, why->expected & ~why->actual);
        text_add(text, ". Add that to the access flags of the region or window");
        break;
    case CAUSE_QP_RIGHTS:
        text_add(text, "the qp_access_flags of QP 0x%x lack ", number);
        add_rights(text, why->expected & ~why->actual);
        text_add(text, ". The QP needs it as well as the region: set it on the way to INIT");
        break;
    case CAUSE_KEY_RANGE:
        add_range(text, error);
        break;
    case CAUSE_KEY_OTHER_QP:
        text_add(text, "rkey 0x%x is a type 2 window that another QP bound", key);
        if (why->access.remote)
            text_add(text, ". Bind it through QP 0x%x", number);
        else
            text_add(text, ", and %s lets only that QP invalidate it. Post the request there",
                     rule_origins.invalidation);
        break;
    case CAUSE_KEY_KIND:
        add_wrong_kind(text, error);
        break;
    default:
        text_add(text,
                 "the memory is registered, but has been unmapped or protected since. Keep it until ibv_dereg_mr");
    }
}
