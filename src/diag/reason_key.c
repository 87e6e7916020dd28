/* The words for accesses to memory that were refused. */
#include <inttypes.h>

#include "diag/reason.h"
#include "link/fault/fault.h"
#include "os/log.h"

enum { FEW_KEYS = 4096 };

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
    return traits & WR_ANSWERED || request->opcode == IBV_WR_RDMA_WRITE ||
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

/* The key of the region that the program probably meant, or 0. */
static uint32_t intended_key(const struct incident *incident, uint64_t address)
{
    static struct log_limit limit;

    /* A long search holds up all traffic, and thousands of QPs may fail together. */
    if (incident->qp->keys->used > FEW_KEYS && !log_limit_allows(&limit))
        return 0;
    return key_covering(incident->qp->keys, incident->qp->pd, address, incident->why->access.length);
}

static void add_unknown_key(struct text *text, const struct incident *incident)
{
    const struct diagnosis *why = incident->why;
    const struct send_wqe *request = incident->request;
    uint32_t key = why->access.key, intended = intended_key(incident, why->access.address);

    if (key == SPOILT_KEY && why->access.remote) {
        text_add(text, "the rkey is 0x%x, as an access error injected by --fault makes it", key);
        return;
    }
    text_add(text, "%s 0x%x is not the key of any region. ", key_name(why), key);
    if (key == 0)
        text_add(text, "It was probably never set");
    else if (key_exists(incident->qp, __builtin_bswap32(key)))
        text_add(text, "With its bytes swapped it is one: convert it from network order");
    else if (request && has_remote_key(request) && request->remote.rkey == key)
        text_add(text, "It is the request's rkey, but sg_list needs the lkey of the local buffer");
    else if (why->access.remote)
        text_add(text, "The requester must use the rkey that the target gave it, not a key of its own");
    else
        text_add(text, "Register the buffer and use its lkey, not a key from the peer");
    if (intended)
        text_add(text, "; the region that holds 0x%" PRIx64 " has %s 0x%x", why->access.address, key_name(why),
                 intended);
}

static const char *access_name(const struct packet *packet)
{
    enum operation operation = packet ? opcode_table[packet->opcode].operation : OPERATION_READ;
    return operation == OPERATION_WRITE ? "write" : operation == OPERATION_READ ? "read" : "access";
}

static void add_range(struct text *text, const struct incident *incident)
{
    const struct diagnosis *why = incident->why;
    uint64_t start = why->actual, size = why->expected, address = why->access.address;
    bool starts_inside = address >= start && address - start <= size;
    bool ends_inside = address < start && start - address < why->access.length;
    uint32_t intended = intended_key(incident, address);

    text_add(text, "the %s at 0x%" PRIx64 " ", why->access.remote ? access_name(incident->packet) : "buffer", address);
    if (starts_inside || ends_inside) {
        text_add(text, starts_inside ? "ends " : "starts ");
        text_add_count(text, starts_inside ? address - start + why->access.length - size : start - address, "byte");
        text_add(text, starts_inside ? " past" : " before");
    } else {
        text_add(text, "lies outside");
    }
    text_add(text, " its region (%s 0x%x: %" PRIu64 " bytes at 0x%" PRIx64 "). ", key_name(why), why->access.key, size,
             start);
    if (intended)
        text_add(text, "The region that holds it has %s 0x%x", key_name(why), intended);
    else if (starts_inside || ends_inside)
        text_add(text, "Check the offset and the length, or register more");
    else if (intended_key(incident, __builtin_bswap64(address)))
        text_add(text, "With its bytes swapped the address fits: convert it from network order");
    else if (address < size)
        text_add(text, "It looks like an offset: add the region's address");
    else
        text_add(text, why->access.remote ? "remote_addr must be an address in the target's process"
                                          : "Register this buffer, or use the one that was registered");
}

static void add_wrong_kind(struct text *text, const struct incident *incident)
{
    const struct send_wqe *request = incident->request;
    uint32_t key = incident->why->access.key;

    if (request && request->opcode == IBV_WR_BIND_MW)
        text_add(text,
                 "key 0x%x cannot take this bind. A type 2 window must be invalidated first and needs a length; "
                 "neither a region nor a type 1 window may be zero-based",
                 key);
    else if (incident->why->access.remote || (request && request->opcode == IBV_WR_LOCAL_INV))
        text_add(text, "key 0x%x cannot be invalidated. Only a type 2 memory window's can", key);
    else
        text_add(text, "lkey 0x%x is the rkey of a memory window. Use the lkey of its region", key);
}

/* Adds what became of a memory window, if the key that was refused is one of that window's. */
static bool add_window_key(struct text *text, const struct incident *incident)
{
    uint32_t key = incident->why->access.key, latest = 0;
    enum window_state state = key_find_window(incident->qp->keys, key, &latest);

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

void reason_add_access(struct text *text, const struct incident *incident)
{
    const struct diagnosis *why = incident->why;
    const char *name = key_name(why);
    uint32_t key = why->access.key, number = incident->qp->number;

    if ((why->cause == CAUSE_KEY_UNKNOWN || why->cause == CAUSE_KEY_REVOKED) && add_window_key(text, incident))
        return;
    switch (why->cause) {
    case CAUSE_KEY_UNKNOWN:
        add_unknown_key(text, incident);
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
        add_range(text, incident);
        break;
    case CAUSE_KEY_OTHER_QP:
        text_add(text, "rkey 0x%x is a type 2 window that another QP bound. Bind it through QP 0x%x", key, number);
        break;
    case CAUSE_KEY_KIND:
        add_wrong_kind(text, incident);
        break;
    default:
        text_add(text,
                 "the memory is registered, but has been unmapped or protected since. Keep it until ibv_dereg_mr");
    }
}
