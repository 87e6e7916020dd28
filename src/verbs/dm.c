/* Device memory: a buffer of ours that the program reaches only by copying and through zero-based regions. */
#include <stdlib.h>

#include "verbs/faults.h"
#include "verbs/mr.h"
#include "verbs/profile.h"

enum { MAX_ALIGNMENT_SHIFT = 12 };

struct device_memory {
    struct ibv_dm ibv;
    struct object object;
    uint8_t *bytes;
    size_t length;
};

static size_t allocated;

static struct device_memory *memory_of(struct ibv_dm *dm)
{
    return CONTAINER_OF(dm, struct device_memory, ibv);
}

static int check_range(struct ibv_dm *dm, uint64_t offset, size_t length, int error, const char *verb)
{
    size_t size = memory_of(dm)->length;
    if (offset <= size && length <= size - offset)
        return 0;
    return refuse(error, verb, "%zu bytes at offset %llu do not fit in %zu", length, (unsigned long long)offset, size);
}

static int check_copy(struct ibv_dm *dm, uint64_t offset, size_t length, const char *verb)
{
    if (check_range(dm, offset, length, EFAULT, verb))
        return EFAULT;
    return (offset | length) % 4 ? refuse(EINVAL, verb, "as on an adapter, offset and length must be multiples of 4")
                                 : 0;
}

static int copy_in(struct ibv_dm *dm, uint64_t offset, const void *from, size_t length)
{
    int error = fault_in_call(VERB_MEMCPY_TO_DM, dm) ?: check_copy(dm, offset, length, "ibv_memcpy_to_dm");
    if (!error)
        memcpy(memory_of(dm)->bytes + offset, from, length);
    return error;
}

static int copy_out(void *to, struct ibv_dm *dm, uint64_t offset, size_t length)
{
    int error = check_copy(dm, offset, length, "ibv_memcpy_from_dm");
    if (!error)
        memcpy(to, memory_of(dm)->bytes + offset, length);
    return error;
}

static int destroy(struct object *object)
{
    return dm_free(&CONTAINER_OF(object, struct device_memory, object)->ibv);
}

static const struct object_class memory_class = {"device memory", OBJECT_DM, LIMIT_OTHER, destroy, NULL};

struct ibv_dm *dm_alloc(struct ibv_context *context, struct ibv_alloc_dm_attr *attr)
{
    CONTROL_SCOPE();
    size_t size = profile_get(PROFILE_MAX_DM_SIZE);

    if (profile_require("ibv_alloc_dm", PROFILE_DEVICE_MEMORY) ||
        profile_check_limit("ibv_alloc_dm", "length", attr->length, PROFILE_MAX_DM_SIZE))
        return NULL;
    if (attr->comp_mask || attr->length == 0 || attr->log_align_req > MAX_ALIGNMENT_SHIFT)
        return REFUSE_NULL(EINVAL, "ibv_alloc_dm", "the length must be 1 to %zu, and the alignment at most 2^%d", size,
                           MAX_ALIGNMENT_SHIFT);
    if (attr->length > size - allocated) {
        refuse_probe(ENOMEM, "ibv_alloc_dm", "only %zu bytes are left on %s", size - allocated,
                     profile_origin(PROFILE_MAX_DM_SIZE));
        return NULL;
    }
    struct device_memory *memory = OBJECT_NEW(struct device_memory, &memory_class, context);
    if (!memory)
        return NULL;
    memory->bytes = calloc(1, attr->length);
    if (!memory->bytes) {
        OBJECT_DELETE(memory);
        return NULL;
    }
    memory->length = attr->length;
    memory->ibv = (struct ibv_dm){context, copy_in, copy_out, IBV_DM_MASK_HANDLE, memory->object.handle};
    allocated += attr->length;
    return &memory->ibv;
}

int dm_free(struct ibv_dm *dm)
{
    CONTROL_SCOPE();
    struct device_memory *memory = memory_of(dm);

    if (object_check(dm, OBJECT_DM, "ibv_free_dm"))
        return errno;
    if (object_check_unused(&memory->object, "ibv_free_dm"))
        return EBUSY;
    allocated -= memory->length;
    free(memory->bytes);
    OBJECT_DELETE(memory);
    return 0;
}

struct ibv_mr *dm_register(struct ibv_pd *pd, struct ibv_dm *dm, uint64_t offset, size_t length, unsigned access)
{
    CONTROL_SCOPE();
    if (object_check(pd, OBJECT_PD, "ibv_reg_dm_mr") || object_check(dm, OBJECT_DM, "ibv_reg_dm_mr"))
        return NULL;
    if (check_range(dm, offset, length, EINVAL, "ibv_reg_dm_mr"))
        return NULL;
    if (!(access & IBV_ACCESS_ZERO_BASED))
        return REFUSE_NULL(EINVAL, "ibv_reg_dm_mr", "access must include IBV_ACCESS_ZERO_BASED");
    struct ibv_mr *mr = mr_create(pd, memory_of(dm)->bytes + offset, length, 0, access);
    if (!mr)
        return NULL;
    mr->addr = NULL;
    CONTAINER_OF(mr, struct mr, ibv)->device_memory = &memory_of(dm)->object;
    memory_of(dm)->object.users++;
    return mr;
}
