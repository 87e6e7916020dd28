#include "verbs/pinning.h"

#include <errno.h>
#include <inttypes.h>
#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "diag/check/mappings.h"
#include "diag/check/pages.h"
#include "diag/check/report.h"
#include "diag/refuse.h"
#include "os/sys.h"
#include "verbs/profile.h"

/* The limit of a machine on which nobody has set one. No host with an adapter keeps it. */
#define STOCK_MEMLOCK_LIMIT (8 << 20)
#define INITIAL_USER_NAMESPACE 0xeffffffdU

/* Up to this size, faulting a range in is quicker than reading the list of mappings. */
enum { SMALL_REGION = 1 << 20 };

static _Atomic uint64_t pinned_bytes;

static int advise_pages(uintptr_t address, size_t length, int advice)
{
    return syscall(SYS_madvise, page_start(address), address - page_start(address) + length, advice) ? errno : 0;
}

int pinning_populate(uintptr_t address, size_t length, bool writable)
{
    return advise_pages(address, length, writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ);
}

/* EINVAL also comes from a kernel that is too old to populate, so a page of ours decides. */
static bool can_populate(void)
{
    return pinning_populate((uintptr_t)&pinned_bytes, 1, true) == 0;
}

/* What the default device asks: all of it is mapped, and its ends have the rights. That commits two pages at most. */
static bool ends_have_rights(uintptr_t address, size_t length, bool writable)
{
    if (advise_pages(address, length, MADV_WILLNEED) == ENOMEM)
        return false;
    if (!pinning_populate(address, 1, writable) && !pinning_populate(address + length - 1, 1, writable))
        return true;
    return !can_populate();
}

static int check_ends(const char *verb, const struct grant *grant)
{
    bool writable = grant->rights & IBV_ACCESS_LOCAL_WRITE;

    if (grant->rights & IBV_ACCESS_ON_DEMAND || grant->length == 0 ||
        ends_have_rights(grant->base, grant->length, writable))
        return 0;
    /* Registration caches ask for every right, and settle for fewer. */
    if (writable && ends_have_rights(grant->base, grant->length, false))
        return refuse_probe(EFAULT, verb,
                            "the %" PRIu64 " bytes at %p are read-only, but access has IBV_ACCESS_LOCAL_WRITE",
                            grant->length, (void *)grant->base);
    return refuse(EFAULT, verb, "the %" PRIu64 " bytes at %p are not all mapped and readable; check addr and length",
                  grant->length, (void *)grant->base);
}

/* Each of Linux's rules returns 0, or its errno and the reason in `why`. */

static int check_range(const struct grant *grant, uint64_t iova, struct text *why)
{
    if (grant->base - page_start(grant->base) != iova - page_start(iova))
        text_add(why, "iova 0x%" PRIx64 " and addr %p lie at different offsets in their pages", iova,
                 (void *)grant->base);
    else if (grant->length == 0 && grant->base == page_start(grant->base))
        text_add(why, "length is 0, so there is no page to pin");
    return why->bytes[0] ? EINVAL : 0;
}

struct rights_search {
    bool writes;
    struct mapping found;
};

static bool lacks_rights(const struct mapping *mapping, void *data)
{
    struct rights_search *search = data;

    search->found = *mapping;
    return search->writes ? !mapping->writable : !mapping->readable;
}

static int check_every_page(const struct grant *grant, struct text *why)
{
    /* A window may be given the right to write later. */
    struct rights_search search = {.writes = grant->rights & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)};

    if (grant->length <= SMALL_REGION && !pinning_populate(grant->base, grant->length, search.writes))
        return 0;
    if (!mappings_each(grant->base, grant->base + grant->length, lacks_rights, &search))
        return 0;
    text_add(why, "the page at %p is ", (void *)MAX(search.found.start, page_start(grant->base)));
    text_add(why, search.found.readable ? "read-only, but access has IBV_ACCESS_LOCAL_WRITE or IBV_ACCESS_MW_BIND"
                                        : "not readable, and every page of a region is pinned");
    return EFAULT;
}

/* The capability counts only in the initial user namespace. */
static bool may_lock_any_amount(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};
    struct stat status;

    if (syscall(SYS_capget, &header, sets) || !(sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK)))
        return false;
    return stat("/proc/thread-self/ns/user", &status) || status.st_ino == INITIAL_USER_NAMESPACE;
}

/* It counts the bytes whatever the result. */
static int charge(uint64_t bytes, struct text *why)
{
    uint64_t total = atomic_fetch_add(&pinned_bytes, bytes) + bytes;
    struct rlimit limit;

    if (getrlimit(RLIMIT_MEMLOCK, &limit) || total <= limit.rlim_cur ||
        (limit.rlim_cur == STOCK_MEMLOCK_LIMIT && !profile_is_on()) || may_lock_any_amount())
        return 0;
    text_add(why,
             "pinning %" PRIu64 " KiB more would make %" PRIu64 " KiB, but ulimit -l is %" PRIu64
             " KiB; raise it, or pin less",
             bytes >> 10, total >> 10, (uint64_t)limit.rlim_cur >> 10);
    return limit.rlim_cur ? ENOMEM : EPERM;
}

int memlock_charge(size_t bytes, const char *verb)
{
    struct text why = {0};
    int error = charge(page_end(bytes), &why);

    if (!error)
        return 0;
    memlock_release(bytes);
    return refuse(error, verb, "%s pins its queues too: %s", profile_title(settings()->adapter), why.bytes);
}

/* A forked child also releases what its parent was charged for. */
void memlock_release(size_t bytes)
{
    uint64_t total = pinned_bytes;

    while (!atomic_compare_exchange_weak(&pinned_bytes, &total, total - MIN(total, page_end(bytes))))
        continue;
}

void memlock_restore(size_t bytes)
{
    pinned_bytes += page_end(bytes);
}

void memlock_after_fork(void)
{
    pinned_bytes = 0;
}

/* Returns the errno under --adapter, and otherwise 0. */
static int enforce(enum finding_kind kind, int error, const char *verb, const struct text *why)
{
    if (!error)
        return 0;
    if (profile_is_on())
        return refuse(error, verb, "Linux refuses this for %s: %s", profile_title(settings()->adapter), why->bytes);

    struct site site = site_here();
    struct finding finding = {.kind = kind, .places = {{"registered", &site}}};
    struct text text = {0};
    if (finding_is_new(&finding)) {
        text_add(&text, "Linux would refuse this %s with %s: %s.", verb, strerrorname_np(error), why->bytes);
        finding_report(&finding, &text);
    }
    return 0;
}

/* The rules come in Linux's order, which decides the errno. */
int pinning_register(const char *verb, const struct grant *grant, uint64_t iova, size_t *charged)
{
    *charged = 0;
    if (grant->base + grant->length < grant->base || grant->iova + grant->length < grant->iova)
        return refuse(EINVAL, verb, "the range wraps around the address space");
    if (!profile_is_on() && !settings()->check)
        return check_ends(verb, grant);

    struct text range = {0}, limit = {0}, rights = {0};
    if (enforce(FINDING_BAD_REGISTRATION, check_range(grant, iova, &range), verb, &range))
        return errno;
    if (grant->rights & IBV_ACCESS_ON_DEMAND)
        return 0;
    size_t bytes = page_end(grant->base + grant->length) - page_start(grant->base);
    if (enforce(FINDING_MEMLOCK, charge(bytes, &limit), verb, &limit) || check_ends(verb, grant) ||
        enforce(FINDING_BAD_REGISTRATION, check_every_page(grant, &rights), verb, &rights)) {
        memlock_release(bytes);
        return errno;
    }
    *charged = bytes;
    return 0;
}
