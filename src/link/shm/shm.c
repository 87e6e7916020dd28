/* What both ends of the shared-memory link use. */
#include "link/shm/shm.h"

#include <stdio.h>
#include <sys/epoll.h>
#include <sys/mman.h>

#include "os/descriptor.h"
#include "os/sys.h"

enum { RING_FORMAT_VERSION = 1, DISPATCH_BATCH = 64 };

static int epoll_fd = -1;

/* If any of this fails, everything still works over UDP. */
void shm_start(uint8_t slot, link_receiver *receiver)
{
    epoll_fd = descriptor_adopt((int)syscall(SYS_epoll_create1, EPOLL_CLOEXEC));
    shm_start_receiving(slot, receiver);
}

struct shm_name shm_name(uint8_t slot)
{
    struct shm_name name;
    snprintf(name.text, sizeof name.text, "ring.%d/%u", RING_FORMAT_VERSION, slot);
    return name;
}

bool shm_watch_add(struct shm_watch *watch)
{
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = watch};
    return watch->fd >= 0 && syscall(SYS_epoll_ctl, epoll_fd, EPOLL_CTL_ADD, watch->fd, &event) == 0;
}

void shm_watch_close(struct shm_watch *watch)
{
    if (watch->fd < 0)
        return;
    syscall(SYS_epoll_ctl, epoll_fd, EPOLL_CTL_DEL, watch->fd, &(struct epoll_event){0});
    descriptor_close(watch->fd);
    watch->fd = -1;
}

int shm_descriptor(void)
{
    return epoll_fd;
}

/* A callback frees no watch but its own, so the rest of a batch stays valid. */
bool shm_dispatch(void)
{
    struct epoll_event events[DISPATCH_BATCH];
    long count = epoll_fd < 0 ? 0 : syscall(SYS_epoll_pwait, epoll_fd, events, DISPATCH_BATCH, 0, NULL, 0);
    for (long i = 0; i < count; i++) {
        struct shm_watch *watch = events[i].data.ptr;
        watch->ready(watch);
    }
    return count > 0;
}

/* Direct calls, because memory hooks such as UCX's take locks of their own and may call back into verbs. */
struct ring *shm_map(int fd)
{
    void *ring = (void *)syscall(SYS_mmap, NULL, sizeof(struct ring), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0L);
    if (ring == MAP_FAILED)
        return NULL;
    syscall(SYS_madvise, ring, sizeof(struct ring), MADV_DONTFORK);
    return ring;
}

void shm_unmap(struct ring *ring)
{
    if (ring)
        syscall(SYS_munmap, ring, sizeof *ring);
}

void shm_forget(void)
{
    epoll_fd = -1;
    shm_forget_inbound();
}
