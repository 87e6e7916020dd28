/* Direct calls, because memory hooks such as UCX's take locks of their own and may call back into verbs. */
#include "link/shared_file.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>

#include "os/block_signals.h"
#include "os/descriptor.h"
#include "os/sys.h"

int shared_file_new(const char *name, size_t size)
{
    BLOCK_SIGNALS_SCOPE();
    int fd = descriptor_adopt((int)syscall(SYS_memfd_create, name, MFD_CLOEXEC | MFD_ALLOW_SEALING));

    if (fd >= 0 && (syscall(SYS_ftruncate, fd, size) ||
                    syscall(SYS_fcntl, fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))) {
        descriptor_close(fd);
        return -1;
    }
    return fd;
}

void *shared_file_map(int fd, size_t size)
{
    long seals = syscall(SYS_fcntl, fd, F_GET_SEALS);

    if (seals < 0 || !(seals & F_SEAL_SHRINK) || (size_t)syscall(SYS_lseek, fd, 0L, SEEK_END) != size)
        return NULL;
    /* Most of it is never used. mlockall, huge pages and a core dump would each commit it all. */
    void *memory = (void *)syscall(SYS_mmap, NULL, size, PROT_NONE, MAP_SHARED, fd, 0L);
    if (memory == MAP_FAILED)
        return NULL;
    syscall(SYS_munlock, memory, size);
    syscall(SYS_madvise, memory, size, MADV_NOHUGEPAGE);
    syscall(SYS_madvise, memory, size, MADV_DONTDUMP);
    syscall(SYS_madvise, memory, size, MADV_DONTFORK);
    if (syscall(SYS_mprotect, memory, size, PROT_READ | PROT_WRITE) == 0)
        return memory;
    shared_file_unmap(memory, size);
    return NULL;
}

void *shared_file_grow(void *memory, size_t size, size_t new_size)
{
    int saved_errno = errno;
    void *grown = (void *)syscall(SYS_mremap, memory, size, new_size, MREMAP_MAYMOVE);

    errno = saved_errno;
    return grown == MAP_FAILED ? NULL : grown;
}

void shared_file_unmap(void *memory, size_t size)
{
    if (memory)
        syscall(SYS_munmap, memory, size);
}

void shared_file_discard(void *memory, size_t size)
{
    uintptr_t page = (uintptr_t)getpagesize(), start = ((uintptr_t)memory + page - 1) & ~(page - 1);
    uintptr_t end = ((uintptr_t)memory + size) & ~(page - 1);

    if (start < end)
        syscall(SYS_madvise, start, end - start, MADV_REMOVE);
}
