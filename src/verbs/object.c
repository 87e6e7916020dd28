/* The bookkeeping that all of a context's objects share. */
#include <stdlib.h>

#include "verbs/context.h"
#include "verbs/leaks.h"

/* The structures that programs hold. Each begins with its `context`, so an offset of 0 means that it has no handle. */
static const struct public_structure {
    const char *name;
    size_t handle_offset;
} structures[OBJECT_KINDS] = {
    [OBJECT_QP] = {"ibv_qp", offsetof(struct ibv_qp, handle)},
    [OBJECT_AH] = {"ibv_ah", offsetof(struct ibv_ah, handle)},
    [OBJECT_SRQ] = {"ibv_srq", offsetof(struct ibv_srq, handle)},
    [OBJECT_CQ] = {"ibv_cq", offsetof(struct ibv_cq, handle)},
    [OBJECT_CHANNEL] = {"ibv_comp_channel", 0},
    [OBJECT_MW] = {"ibv_mw", offsetof(struct ibv_mw, handle)},
    [OBJECT_MR] = {"ibv_mr", offsetof(struct ibv_mr, handle)},
    [OBJECT_DM] = {"ibv_dm", offsetof(struct ibv_dm, handle)},
    [OBJECT_XRCD] = {"ibv_xrcd", 0},
    [OBJECT_TD] = {"ibv_td", 0},
    [OBJECT_PD] = {"ibv_pd", offsetof(struct ibv_pd, handle)},
};

static uint32_t object_counts[OBJECT_KINDS];
static struct table objects_by_address;

static uint32_t next_handle(void)
{
    static uint32_t last;

    last = last == UINT32_MAX ? 1 : last + 1;
    return last;
}

void *object_new(size_t size, size_t offset, const struct object_class *class, struct ibv_context *context)
{
    if (object_counts[class->kind] >= class->limit)
        return REFUSE_NULL(ENOMEM, class->name, "the process has reached the limit of %u", class->limit);
    char *memory = calloc(1, size);
    if (!memory)
        return NULL;
    struct object *object = (void *)(memory + offset);
    object->class = class;
    object->context = context_of(context);
    object->handle = next_handle();
    list_append(&object->context->objects, &object->node);
    table_insert(&objects_by_address, &object->by_address, (uintptr_t)memory);
    object_counts[class->kind]++;
    leaks_note_creation(object);
    refusal_forget();
    return memory;
}

void object_delete(struct object *object, void *memory)
{
    int saved_errno = errno;
    list_remove(&object->context->objects, &object->node);
    table_remove(&objects_by_address, &object->by_address);
    object_counts[object->class->kind]--;
    free(object->origin);
    free(memory);
    errno = saved_errno;
}

struct object *object_find(const void *ibv)
{
    CONTROL_SCOPE();
    return TABLE_FIND(&objects_by_address, (uintptr_t)ibv, struct object, by_address);
}

/* The kind that a program takes the object for. */
static enum object_kind public_kind(const struct object *object)
{
    switch (object->class->kind) {
    case OBJECT_QP_HANDLE:
        return OBJECT_QP;
    case OBJECT_PARENT_DOMAIN:
        return OBJECT_PD;
    default:
        return object->class->kind;
    }
}

int object_check(const void *ibv, enum object_kind kind, const char *verb)
{
    CONTROL_SCOPE();
    const struct public_structure *structure = &structures[kind];
    const struct object *object = object_find(ibv);

    if (!ibv)
        return refuse(EINVAL, verb, "the %s is NULL", structure->name);
    if (!object || public_kind(object) != kind)
        return refuse(ENOENT, verb, "there is no %s at %p; it is a copy, has been destroyed or was never made",
                      structure->name, ibv);
    /* Closing a context destroys its objects, whatever the program has done to them. */
    if (object->context->closing)
        return 0;

    const struct ibv_context *context = *(struct ibv_context *const *)ibv;
    if (context != &object->context->verbs.context)
        return refuse(ENOENT, verb, "the %s at %p has been overwritten: its context is %p, but was %p", structure->name,
                      ibv, (const void *)context, (void *)&object->context->verbs.context);
    if (!structure->handle_offset)
        return 0;
    uint32_t handle = *(const uint32_t *)((const char *)ibv + structure->handle_offset);
    if (handle != object->handle)
        return refuse(ENOENT, verb, "the %s at %p has been overwritten: its handle is %#x, but was %#x",
                      structure->name, ibv, handle, object->handle);
    return 0;
}

int object_check_unused(const struct object *object, const char *verb)
{
    if (object->users == 0)
        return 0;
    /* fio and qperf tear down in the wrong order, and ignore the harmless result. */
    return refuse_harmless(EBUSY, verb, "the %s is still used by %u other object%s; destroy %s first",
                           object->class->name, object->users, object->users == 1 ? "" : "s",
                           object->users == 1 ? "that" : "those");
}
