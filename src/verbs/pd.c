#include "verbs/pd.h"

#include <stdlib.h>

enum { QUEUE_ALIGNMENT = 64 };

/* Newer than our oldest headers. It permits memory that a confidential guest shares with a device, which we never need.
 */
enum { PARENT_DOMAIN_ALLOW_CC_UNPROTECTED_ALLOC = 1 << 2 };

/* Every verb is thread-safe, so a thread domain promises something that we have no use for. */
struct thread_domain {
    struct ibv_td ibv;
    struct object object;
};

static struct thread_domain *thread_domain_of(struct ibv_td *td)
{
    return CONTAINER_OF(td, struct thread_domain, ibv);
}

static int destroy_pd(struct object *object)
{
    return device_dealloc_pd(&CONTAINER_OF(object, struct pd, object)->ibv);
}

static int destroy_thread_domain(struct object *object)
{
    return thread_domain_dealloc(&CONTAINER_OF(object, struct thread_domain, object)->ibv);
}

static const struct object_class pd_class = {"protection domain", OBJECT_PD, LIMIT_PD, destroy_pd, NULL};
static const struct object_class parent_class = {"parent domain", OBJECT_PARENT_DOMAIN, LIMIT_PD, destroy_pd, NULL};
static const struct object_class td_class = {"thread domain", OBJECT_TD, LIMIT_OTHER, destroy_thread_domain, NULL};

struct ibv_pd *device_alloc_pd(struct ibv_context *context)
{
    CONTROL_SCOPE();
    struct pd *domain = OBJECT_NEW(struct pd, &pd_class, context);
    if (!domain)
        return NULL;
    domain->id = domain->object.handle;
    domain->ibv = (struct ibv_pd){context, domain->id};
    return &domain->ibv;
}

struct ibv_pd *parent_domain_alloc(struct ibv_context *context, struct ibv_parent_domain_init_attr *attr)
{
    CONTROL_SCOPE();
    const char *verb = "ibv_alloc_parent_domain";
    const uint32_t known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT |
                           PARENT_DOMAIN_ALLOW_CC_UNPROTECTED_ALLOC;
    bool allocates = attr->comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS;

    if (object_check(attr->pd, OBJECT_PD, verb) || (attr->td && object_check(attr->td, OBJECT_TD, verb)))
        return NULL;
    if (attr->pd->context != context || pd_of(attr->pd)->parent.pd || attr->comp_mask & ~known ||
        (allocates && !(attr->alloc && attr->free)))
        return REFUSE_NULL(EINVAL, verb, "pd, comp_mask or an allocator is not valid");
    struct pd *domain = OBJECT_NEW(struct pd, &parent_class, context);
    if (!domain)
        return NULL;
    domain->ibv = *attr->pd;
    domain->object.handle = attr->pd->handle;
    domain->id = pd_of(attr->pd)->id;
    domain->parent.pd = attr->pd;
    domain->parent.td = attr->td;
    domain->parent.alloc = allocates ? attr->alloc : NULL;
    domain->parent.free = allocates ? attr->free : NULL;
    domain->parent.pd_context = attr->comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT ? attr->pd_context : NULL;
    pd_of(attr->pd)->object.users++;
    if (attr->td)
        thread_domain_of(attr->td)->object.users++;
    return &domain->ibv;
}

int device_dealloc_pd(struct ibv_pd *pd)
{
    CONTROL_SCOPE();
    struct pd *domain = pd_of(pd);

    if (object_check(pd, OBJECT_PD, "ibv_dealloc_pd"))
        return errno;
    if (object_check_unused(&domain->object, "ibv_dealloc_pd"))
        return EBUSY;
    if (domain->parent.pd)
        pd_of(domain->parent.pd)->object.users--;
    if (domain->parent.td)
        thread_domain_of(domain->parent.td)->object.users--;
    OBJECT_DELETE(domain);
    return 0;
}

bool queue_memory_alloc(struct queue_memory *memory, struct pd *domain, size_t size)
{
    *memory = (struct queue_memory){IBV_ALLOCATOR_USE_DEFAULT, domain};
    if (domain && domain->parent.alloc)
        memory->bytes = domain->parent.alloc(&domain->ibv, domain->parent.pd_context, size, QUEUE_ALIGNMENT, 0);
    if (memory->bytes == IBV_ALLOCATOR_USE_DEFAULT)
        *memory = (struct queue_memory){malloc(size), NULL};
    if (!memory->bytes)
        errno = ENOMEM;
    return memory->bytes;
}

void queue_memory_free(struct queue_memory *memory)
{
    struct pd *domain = memory->allocator;
    if (!domain)
        free(memory->bytes);
    else if (memory->bytes)
        domain->parent.free(&domain->ibv, domain->parent.pd_context, memory->bytes, 0);
}

struct ibv_td *thread_domain_alloc(struct ibv_context *context, struct ibv_td_init_attr *attr)
{
    CONTROL_SCOPE();
    if (attr->comp_mask)
        return REFUSE_NULL(EINVAL, "ibv_alloc_td", "comp_mask must be 0");
    struct thread_domain *domain = OBJECT_NEW(struct thread_domain, &td_class, context);
    if (!domain)
        return NULL;
    domain->ibv.context = context;
    return &domain->ibv;
}

int thread_domain_dealloc(struct ibv_td *td)
{
    CONTROL_SCOPE();
    if (object_check(td, OBJECT_TD, "ibv_dealloc_td"))
        return errno;
    if (object_check_unused(&thread_domain_of(td)->object, "ibv_dealloc_td"))
        return EBUSY;
    OBJECT_DELETE(thread_domain_of(td));
    return 0;
}
