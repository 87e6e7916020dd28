#include "verbs/pd.h"

#include <stdlib.h>

#include "verbs/profile.h"

enum { QUEUE_ALIGNMENT = 64 };

/* Newer than our oldest headers. It permits memory that a confidential guest shares with a device, which we never need.
 */
enum { PARENT_DOMAIN_ALLOW_CC_UNPROTECTED_ALLOC = 1 << 2 };

/* Every verb is thread-safe, so a thread domain promises something that we have no use for. */
struct td {
    struct ibv_td ibv;
    struct object object;
};

static struct td *td_of(struct ibv_td *td)
{
    return CONTAINER_OF(td, struct td, ibv);
}

static int destroy_pd(struct object *object)
{
    return device_dealloc_pd(&CONTAINER_OF(object, struct pd, object)->ibv);
}

static int destroy_td(struct object *object)
{
    return td_dealloc(&CONTAINER_OF(object, struct td, object)->ibv);
}

static const struct object_class pd_class = {"protection domain", OBJECT_PD, LIMIT_PD, destroy_pd, NULL};
static const struct object_class parent_class = {"parent domain", OBJECT_PARENT_DOMAIN, LIMIT_PD, destroy_pd, NULL};
static const struct object_class td_class = {"thread domain", OBJECT_TD, LIMIT_OTHER, destroy_td, NULL};

struct ibv_pd *device_alloc_pd(struct ibv_context *context)
{
    CONTROL_SCOPE();
    struct pd *pd = OBJECT_NEW(struct pd, &pd_class, context);
    if (!pd)
        return NULL;
    pd->id = pd->object.handle;
    pd->ibv = (struct ibv_pd){context, pd->id};
    return &pd->ibv;
}

struct ibv_pd *parent_domain_alloc(struct ibv_context *context, struct ibv_parent_domain_init_attr *attr)
{
    CONTROL_SCOPE();
    const char *verb = "ibv_alloc_parent_domain";
    const uint32_t known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT |
                           PARENT_DOMAIN_ALLOW_CC_UNPROTECTED_ALLOC;
    bool allocates = attr->comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS;

    if (profile_require(verb, PROFILE_PARENT_DOMAINS))
        return NULL;
    if (object_check(attr->pd, OBJECT_PD, verb) || (attr->td && object_check(attr->td, OBJECT_TD, verb)))
        return NULL;
    if (attr->pd->context != context || pd_of(attr->pd)->parent.pd || attr->comp_mask & ~known ||
        (allocates && !(attr->alloc && attr->free)))
        return REFUSE_NULL(EINVAL, verb, "pd, comp_mask or an allocator is not valid");
    struct pd *pd = OBJECT_NEW(struct pd, &parent_class, context);
    if (!pd)
        return NULL;
    pd->ibv = *attr->pd;
    pd->object.handle = attr->pd->handle;
    pd->id = pd_of(attr->pd)->id;
    pd->parent.pd = attr->pd;
    pd->parent.td = attr->td;
    pd->parent.alloc = allocates ? attr->alloc : NULL;
    pd->parent.free = allocates ? attr->free : NULL;
    pd->parent.pd_context = attr->comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT ? attr->pd_context : NULL;
    pd_of(attr->pd)->object.users++;
    if (attr->td)
        td_of(attr->td)->object.users++;
    return &pd->ibv;
}

int device_dealloc_pd(struct ibv_pd *ibv)
{
    CONTROL_SCOPE();
    struct pd *pd = pd_of(ibv);

    if (object_check(ibv, OBJECT_PD, "ibv_dealloc_pd"))
        return errno;
    if (object_check_unused(&pd->object, "ibv_dealloc_pd"))
        return EBUSY;
    if (pd->parent.pd)
        pd_of(pd->parent.pd)->object.users--;
    if (pd->parent.td)
        td_of(pd->parent.td)->object.users--;
    OBJECT_DELETE(pd);
    return 0;
}

bool queue_memory_alloc(struct queue_memory *memory, struct pd *pd, size_t size)
{
    *memory = (struct queue_memory){IBV_ALLOCATOR_USE_DEFAULT, pd};
    if (pd && pd->parent.alloc)
        memory->bytes = pd->parent.alloc(&pd->ibv, pd->parent.pd_context, size, QUEUE_ALIGNMENT, 0);
    if (memory->bytes == IBV_ALLOCATOR_USE_DEFAULT)
        *memory = (struct queue_memory){malloc(size), NULL};
    if (!memory->bytes)
        errno = ENOMEM;
    return memory->bytes;
}

void queue_memory_free(struct queue_memory *memory)
{
    struct pd *pd = memory->allocator;
    if (!pd)
        free(memory->bytes);
    else if (memory->bytes)
        pd->parent.free(&pd->ibv, pd->parent.pd_context, memory->bytes, 0);
}

struct ibv_td *td_alloc(struct ibv_context *context, struct ibv_td_init_attr *attr)
{
    CONTROL_SCOPE();
    if (profile_require("ibv_alloc_td", PROFILE_PARENT_DOMAINS))
        return NULL;
    if (attr->comp_mask)
        return REFUSE_NULL(EINVAL, "ibv_alloc_td", "comp_mask must be 0");
    struct td *td = OBJECT_NEW(struct td, &td_class, context);
    if (!td)
        return NULL;
    td->ibv.context = context;
    return &td->ibv;
}

int td_dealloc(struct ibv_td *td)
{
    CONTROL_SCOPE();
    if (object_check(td, OBJECT_TD, "ibv_dealloc_td"))
        return errno;
    if (object_check_unused(&td_of(td)->object, "ibv_dealloc_td"))
        return EBUSY;
    OBJECT_DELETE(td_of(td));
    return 0;
}
