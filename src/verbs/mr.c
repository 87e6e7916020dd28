#include "verbs/mr.h"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <limits.h>
#include <sys/mman.h>

#include "diag/check/check.h"
#include "diag/check/pages.h"
#include "diag/check/report.h"
#include "diag/reason.h"
#include "os/guard.h"
#include "os/sys.h"
#include "os/thread.h"
#include "transport/memory.h"
#include "verbs/pd.h"
#include "verbs/pinning.h"
#include "verbs/profile.h"

enum {
    KNOWN_ACCESS = ACCESS_REMOTE_ANY | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED |
                   IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE,
};

static struct key_table keys;

static struct key *map_key_block(void)
{
    void *memory =
        mmap(NULL, KEY_BLOCK_SIZE * sizeof(struct key), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

struct key_table *mr_keys(void)
{
    if (keys.capacity)
        return &keys;
    struct key *block = map_key_block();
    if (!block)
        return NULL;
    key_table_init(&keys, block, KEY_BLOCK_SIZE, sys_random(), thread_yield);
    keys.only_binder_invalidates = profile_get(PROFILE_ONLY_BINDER_INVALIDATES);
    if (profile_is_on())
        rule_origins = (struct rule_origins){profile_origin(PROFILE_MAX_MSG_SIZE),
                                             profile_origin(PROFILE_ONLY_BINDER_INVALIDATES)};
    guard_install(memory_is_touching, memory_recover, short_copy_recovery);
    return &keys;
}

/* A thread sanitizer would take our writes for races with the program, which on an adapter it never sees. */
__attribute__((constructor)) static void use_libc_memcpy(void)
{
    if (!dlsym(RTLD_DEFAULT, "__tsan_init")) {
        dlerror();
        return;
    }
    void *copy = dlsym(dlopen(LIBC_SO, RTLD_NOW | RTLD_NOLOAD), "memcpy");
    if (copy)
        memory_copy = (void *(*)(void *, const void *, size_t))copy;
}

void mrs_after_fork(void)
{
    key_table_unpin_all(&keys);
    keys.random ^= sys_random();
    memlock_after_fork();
}

bool mr_persist(void *memory, uint64_t length)
{
    uintptr_t start = (uintptr_t)memory & ~(uintptr_t)(getpagesize() - 1);

    /* All of an implicit region. msync would round its length to 0, and reports the holes after it has done the rest.
     */
    if (length > SSIZE_MAX)
        return syscall(SYS_msync, start, SSIZE_MAX, MS_SYNC) == 0 || errno == ENOMEM;
    return syscall(SYS_msync, start, (uintptr_t)memory - start + length, MS_SYNC) == 0;
}

static int check_access(const char *verb, unsigned access)
{
    if (access & ~(unsigned)KNOWN_ACCESS)
        return refuse(EINVAL, verb, "access has unknown bits %#x", access & ~(unsigned)KNOWN_ACCESS);
    if (access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) && !(access & IBV_ACCESS_LOCAL_WRITE))
        return refuse(EINVAL, verb, "remote write and atomic access need IBV_ACCESS_LOCAL_WRITE as well");
    if (access & IBV_ACCESS_ON_DEMAND && profile_require(verb, PROFILE_ODP))
        return errno;
    if (access & (ACCESS_FLUSH_GLOBAL | ACCESS_FLUSH_PERSISTENT) && profile_require(verb, PROFILE_FLUSH))
        return errno;
    if (access & IBV_ACCESS_HUGETLB && profile_get(PROFILE_REFUSES_HUGETLB))
        return refuse(EOPNOTSUPP, verb, "%s does not take IBV_ACCESS_HUGETLB", profile_origin(PROFILE_REFUSES_HUGETLB));
    return 0;
}

/* Returns 0, or an errno that has been explained. `charged` gets what to pass to memlock_release. */
static int check_memory(const char *verb, const struct grant *grant, uint64_t iova, size_t *charged)
{
    bool is_implicit = grant->rights & IBV_ACCESS_ON_DEMAND && grant->length == SIZE_MAX;

    if (!is_implicit && profile_check_limit(verb, "length", grant->length, PROFILE_MAX_MR_SIZE))
        return errno;
    return pinning_register(verb, grant, iova, charged);
}

static void follow_pages(const struct key *key)
{
    if (key->grant.rights & IBV_ACCESS_ON_DEMAND || !key->grant.length || !check_looks_for(FINDING_STALE_MR))
        return;
    struct site site = site_here();
    pages_follow(key, &site);
}

static struct mr *mr_of(struct ibv_mr *ibv)
{
    return CONTAINER_OF(ibv, struct mr, ibv);
}

static int destroy_mr(struct object *object)
{
    return device_dereg_mr(&CONTAINER_OF(object, struct mr, object)->ibv);
}

static const struct object_class mr_class = {"memory region", OBJECT_MR, LIMIT_MR, destroy_mr, NULL};

struct key *mr_make_key(enum key_kind kind, const struct grant *grant)
{
    struct key *block = mr_keys() && key_table_wants_block(&keys) ? map_key_block() : NULL;
    if (block)
        key_table_add_block(&keys, block);
    struct key *key = keys.capacity ? key_create(&keys, kind, grant) : NULL;
    if (!key)
        errno = ENOMEM;
    return key;
}

static struct grant grant_for(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access)
{
    return (struct grant){.iova = access & IBV_ACCESS_ZERO_BASED ? 0 : iova,
                          .length = length,
                          .base = (uintptr_t)address,
                          .pd = pd_of(pd)->id,
                          .rights = access};
}

struct ibv_mr *mr_create(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access)
{
    CONTROL_SCOPE();
    struct grant grant = grant_for(pd, address, length, iova, access);

    if (check_access("ibv_reg_mr", access))
        return NULL;
    struct mr *mr = OBJECT_NEW(struct mr, &mr_class, pd->context);
    if (!mr)
        return NULL;
    mr->key = mr_make_key(KEY_REGION, &grant);
    if (!mr->key) {
        OBJECT_DELETE(mr);
        return NULL;
    }
    mr->ibv = (struct ibv_mr){pd->context, pd, address, length, mr->object.handle, mr->key->value, mr->key->value};
    pd_of(pd)->object.users++;
    return &mr->ibv;
}

struct ibv_mr *device_reg_mr(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access)
{
    if (object_check(pd, OBJECT_PD, "ibv_reg_mr"))
        return NULL;
    struct grant grant = grant_for(pd, address, length, iova, access);
    size_t charged;
    if (check_access("ibv_reg_mr", access) || check_memory("ibv_reg_mr", &grant, iova, &charged))
        return NULL;

    CONTROL_SCOPE();
    struct ibv_mr *ibv = mr_create(pd, address, length, iova, access);
    if (!ibv) {
        memlock_release(charged);
        return NULL;
    }
    mr_of(ibv)->charged = charged;
    follow_pages(mr_of(ibv)->key);
    return ibv;
}

static int check_reregistration(const struct mr *mr, int flags, struct ibv_pd *pd, bool has_range, int access)
{
    const char *verb = "ibv_rereg_mr";

    if (!flags || flags & ~IBV_REREG_MR_FLAGS_SUPPORTED)
        return refuse(EINVAL, verb, "flags %#x are empty or unknown", flags);
    if (flags & IBV_REREG_MR_CHANGE_TRANSLATION && !has_range)
        return refuse(EINVAL, verb, "IBV_REREG_MR_CHANGE_TRANSLATION needs addr and length");
    if (!pd || pd_of(pd)->object.context != mr->object.context)
        return refuse(EINVAL, verb, "pd is missing, or of another context");
    if (access && !(flags & IBV_REREG_MR_CHANGE_ACCESS))
        return refuse(EINVAL, verb, "access must be 0 without IBV_REREG_MR_CHANGE_ACCESS");
    return mr->device_memory ? refuse(EINVAL, verb, "a region of device memory cannot change") : 0;
}

/* A region that does not move keeps its pages, whether or not they are stale. */
static int regrant(struct mr *mr, const struct grant *grant, bool moves)
{
    const char *verb = "ibv_rereg_mr";
    bool pins_again = moves || (grant->rights ^ mr->key->grant.rights) & IBV_ACCESS_ON_DEMAND;
    size_t charged = 0;

    memlock_release(mr->charged);
    int error = check_memory(verb, grant, grant->base, &charged);
    if (!error && !key_regrant(&keys, mr->key, grant))
        error = refuse(EBUSY, verb, "memory windows are bound to the region");
    if (error) {
        memlock_release(charged);
        memlock_restore(mr->charged);
        return error;
    }
    mr->charged = charged;
    if (pins_again) {
        pages_forget(mr->key);
        follow_pages(mr->key);
    }
    return 0;
}

int device_rereg_mr(struct ibv_mr *ibv, int flags, struct ibv_pd *pd, void *address, size_t length, int access)
{
    CONTROL_SCOPE();
    const char *verb = "ibv_rereg_mr";
    struct mr *mr = mr_of(ibv);
    bool moves = flags & IBV_REREG_MR_CHANGE_TRANSLATION;

    if (object_check(ibv, OBJECT_MR, verb) || profile_require(verb, PROFILE_REREGISTRATION))
        return IBV_REREG_MR_ERR_CMD;
    if (!(flags & IBV_REREG_MR_CHANGE_PD))
        pd = ibv->pd;
    else if (pd && object_check(pd, OBJECT_PD, verb))
        return IBV_REREG_MR_ERR_CMD;
    if (check_reregistration(mr, flags, pd, address && length, access))
        return IBV_REREG_MR_ERR_INPUT;
    struct grant grant = mr->key->grant;
    unsigned rights = flags & IBV_REREG_MR_CHANGE_ACCESS ? (unsigned)access : grant.rights;
    grant = moves ? grant_for(pd, address, length, (uintptr_t)address, rights)
                  : grant_for(pd, ibv->addr, ibv->length, grant.iova, rights);
    if (check_access(verb, rights) || regrant(mr, &grant, moves))
        return IBV_REREG_MR_ERR_CMD;
    pd_of(ibv->pd)->object.users--;
    pd_of(pd)->object.users++;
    ibv->pd = pd;
    ibv->addr = (void *)grant.base;
    ibv->length = grant.length;
    return 0;
}

int device_dereg_mr(struct ibv_mr *ibv)
{
    CONTROL_SCOPE();
    struct mr *mr = mr_of(ibv);

    if (object_check(ibv, OBJECT_MR, "ibv_dereg_mr"))
        return errno;
    if (!key_destroy(&keys, mr->key))
        return refuse(EBUSY, "ibv_dereg_mr", "memory windows are bound to the region");
    check_deregistration(ibv->lkey);
    pages_forget(mr->key);
    memlock_release(mr->charged);
    pd_of(ibv->pd)->object.users--;
    if (mr->device_memory)
        mr->device_memory->users--;
    OBJECT_DELETE(mr);
    return 0;
}

static int prefetch(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, const struct ibv_sge *sge)
{
    bool writable = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
    struct key_request request = {.key = sge->lkey,
                                  .rights = IBV_ACCESS_ON_DEMAND | (writable ? IBV_ACCESS_LOCAL_WRITE : 0),
                                  .pd = pd_of(pd)->id,
                                  .address = sge->addr,
                                  .length = sge->length};
    struct diagnosis why;

    struct key *key = key_pin(&keys, &request, &why);
    if (!key && why.cause == CAUSE_KEY_RIGHTS)
        return why.actual & IBV_ACCESS_ON_DEMAND ? EPERM : EINVAL;
    if (!key && why.cause == CAUSE_KEY_RANGE)
        return EFAULT;
    if (!key)
        return why.cause == CAUSE_KEY_DOMAIN ? EPERM : ENOENT;
    uintptr_t memory = (uintptr_t)key_memory(key, sge->addr);
    key_unpin(key);
    if (advice == IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT)
        return 0;
    /* Only advice: a kernel that cannot populate is no error. */
    int error = pinning_populate(memory, sge->length, writable);
    return error == ENOMEM || error == EFAULT ? EFAULT : 0;
}

int mr_advise(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags, struct ibv_sge *list, uint32_t count)
{
    CONTROL_SCOPE();
    if (object_check(pd, OBJECT_PD, "ibv_advise_mr") || profile_require("ibv_advise_mr", PROFILE_ODP))
        return errno;
    if (advice > IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT)
        return refuse(EOPNOTSUPP, "ibv_advise_mr", "advice %d is unknown", advice);
    if (flags & ~(uint32_t)IBV_ADVISE_MR_FLAG_FLUSH)
        return refuse(EINVAL, "ibv_advise_mr", "flags %#x are unknown", flags);
    for (uint32_t i = 0; i < count; i++) {
        int error = prefetch(pd, advice, &list[i]);
        if (error)
            return refuse(error, "ibv_advise_mr", "element %u is not in an on-demand region with those rights", i);
    }
    return 0;
}
