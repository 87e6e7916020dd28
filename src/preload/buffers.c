/* Buffers and registration as rdma-core 65 offers them. Our oldest headers have none of these types. */
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "diag/refuse.h"
#include "preload/hook.h"
#include "verbs/faults.h"

/* What programs hold as a struct ibv_buf. */
struct buffer {
    struct ibv_pd *pd;
    void *memory;
    size_t size;
};

/* struct ibv_mr_init_attr. Older callers' ends sooner, so a member may be read only if `mask` announces it. */
struct mr_request {
    size_t length;
    unsigned access;
    uint64_t mask, iova;
    void *address;
    int fd;
    uint64_t fd_offset;
    void *dma_handle;
    const struct buffer *buffer;
};
enum { REQUEST_HAS_IOVA = 1, REQUEST_HAS_ADDRESS = 2, REQUEST_HAS_BUFFER = 32 };

EXPORT(void *, ibv_alloc_buf, struct ibv_pd *pd, size_t size, struct buffer **handle)
{
    struct buffer *buffer = fault_in_call(VERB_ALLOC_BUF, pd) ? NULL : malloc(sizeof *buffer);
    if (!buffer)
        return NULL;
    *buffer = (struct buffer){pd, mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), size};
    if (buffer->memory == MAP_FAILED) {
        free(buffer);
        return NULL;
    }
    *handle = buffer;
    return buffer->memory;
}

EXPORT(void, ibv_free_buf, struct buffer *buffer)
{
    if (buffer)
        munmap(buffer->memory, buffer->size);
    free(buffer);
}

/* No buffer of ours is a DMA-buf. */
EXPORT(int, ibv_export_buf_dmabuf_fd, struct buffer *buffer)
{
    return hook_fail(ENODATA);
}

static bool holds(const struct buffer *buffer, const struct ibv_pd *pd, const void *address, size_t length)
{
    if (!buffer || buffer->pd != pd)
        return false;
    size_t offset = (uintptr_t)address - (uintptr_t)buffer->memory;
    return offset <= buffer->size && length <= buffer->size - offset;
}

static struct ibv_mr *register_mr(struct ibv_pd *pd, const struct mr_request *request, const char *verb)
{
    if (fault_in_call(VERB_REG_MR, pd))
        return NULL;
    if (request->mask & ~(uint64_t)(REQUEST_HAS_IOVA | REQUEST_HAS_ADDRESS | REQUEST_HAS_BUFFER))
        return REFUSE_NULL(EOPNOTSUPP, verb, "comp_mask may name only an address, an IOVA and a buffer");
    if (!(request->mask & REQUEST_HAS_ADDRESS))
        return REFUSE_NULL(EINVAL, verb, "comp_mask must name an address");
    if (request->mask & REQUEST_HAS_BUFFER && !holds(request->buffer, pd, request->address, request->length))
        return REFUSE_NULL(EINVAL, verb, "the range must lie in a buffer that was allocated from the same PD");
    uint64_t iova = request->mask & REQUEST_HAS_IOVA ? request->iova : (uintptr_t)request->address;
    return device_reg_mr(pd, request->address, request->length, iova, request->access);
}

EXPORT(struct ibv_mr *, ibv_reg_mr_ex, struct ibv_pd *pd, const struct mr_request *request)
{
    return register_mr(pd, request, "ibv_reg_mr_ex");
}

EXPORT(struct ibv_mr *, ibv_reg_buf_mr, struct ibv_pd *pd, const struct buffer *buffer, void *address, size_t length,
       int access)
{
    struct mr_request request = {length, (unsigned)access, REQUEST_HAS_ADDRESS | REQUEST_HAS_BUFFER, .address = address,
                                 .buffer = buffer};
    return register_mr(pd, &request, "ibv_reg_buf_mr");
}
