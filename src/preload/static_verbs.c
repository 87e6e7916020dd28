#include "preload/static_verbs.h"

#include <errno.h>
#include <link.h>
#include <stdatomic.h>
#include <string.h>

#include "os/log.h"

struct search {
    ElfW(Addr) caller;
    const char *file; /* set if the caller's file holds libibverbs */
};

static bool holds_address(const struct dl_phdr_info *object, ElfW(Addr) address)
{
    for (unsigned i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        if (segment->p_type == PT_LOAD && address - object->dlpi_addr - segment->p_vaddr < segment->p_memsz)
            return true;
    }
    return false;
}

/* Stripping removes the library's symbols, but not the start of its messages. */
static bool holds_libibverbs(const struct dl_phdr_info *object)
{
    static const char message[] = "libibverbs: Warning: ";
    for (unsigned i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        if (segment->p_type != PT_LOAD || (segment->p_flags & (PF_R | PF_W)) != PF_R)
            continue;
        /* NOLINTNEXTLINE(performance-no-int-to-ptr): the loader gives addresses as numbers */
        const void *start = (const void *)(object->dlpi_addr + segment->p_vaddr);
        if (memmem(start, segment->p_filesz, message, strlen(message)))
            return true;
    }
    return false;
}

static int inspect(struct dl_phdr_info *object, size_t size, void *data)
{
    struct search *search = data;
    if (!holds_address(object, search->caller))
        return 0;
    bool is_ours = holds_address(object, (ElfW(Addr))inspect);
    if (!is_ours && !strstr(object->dlpi_name, "libibverbs") && holds_libibverbs(object))
        search->file = object->dlpi_name[0] ? object->dlpi_name : program_invocation_name;
    return 1;
}

void static_verbs_check(const void *caller)
{
    static const void *_Atomic last_caller;
    if (atomic_exchange(&last_caller, caller) == caller)
        return;

    struct search search = {.caller = (ElfW(Addr))caller};
    dl_iterate_phdr(inspect, &search);
    if (search.file)
        log_print(LOG_WARN,
                  "%s has libibverbs statically linked into it, so it will not see the device; "
                  "link it dynamically, to libibverbs.so instead of libibverbs.a",
                  search.file);
}
