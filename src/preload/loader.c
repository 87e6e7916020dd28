#include "preload/loader.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "os/control.h"
#include "preload/hook.h"

typedef void *dlopen_function(const char *file, int flags);
typedef void *context_allocator(struct ibv_device *device, int fd, size_t size, void *offset, uint32_t driver);

static dlopen_function *real_dlopen(void)
{
    static void *_Atomic next;
    return hook_next(&next, "dlopen");
}

static const char *last_component(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

void *loader_redirect(const char **file)
{
    /* The loader knows a library that is already loaded by its SONAME. */
    if (*file && strncmp(last_component(*file), "libibverbs.so", strlen("libibverbs.so")) == 0)
        *file = "liburoce.so";
    return real_dlopen();
}

/* The handle is never closed, because the table that we borrow points into the library. */
static context_allocator *find_context_allocator(void)
{
    void *library = real_dlopen()("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD);
    context_allocator *found = library ? dlsym(library, "_verbs_init_and_alloc_context") : NULL;
    dlerror(); /* a miss is not the program's error */
    return found;
}

/* The real verbs_context grows at its front, so its ibv_context is found by the device pointer that it starts with. */
static struct verbs_context *make_real_context(context_allocator *allocate)
{
    enum { WORDS = 1024 };
    static void *device[WORDS];
    void **words = allocate((struct ibv_device *)device, -1, sizeof device, NULL, 0);
    for (unsigned i = 0; words && i < WORDS; i++)
        if (words[i] == device)
            return CONTAINER_OF(&words[i], struct verbs_context, context);
    return NULL;
}

struct verbs_ex_private *loader_default_operations(void)
{
    /* This takes the loader's lock, which a constructor that calls a verb holds before ours. */
    context_allocator *allocate = find_context_allocator();

    CONTROL_SCOPE();
    static struct verbs_context *real;
    if (!real && allocate)
        real = make_real_context(allocate);
    return real ? real->priv : NULL;
}

const char *loader_file_name(const void *address)
{
    Dl_info found;
    return dladdr(address, &found) && found.dli_fname ? last_component(found.dli_fname) : "";
}
