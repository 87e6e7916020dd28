/* The names behind a site's addresses. */
#include <dlfcn.h>
#include <link.h>
#include <sys/auxv.h>

#include "diag/check/site.h"

#ifdef BACKTRACE_HEADER
#include BACKTRACE_HEADER
#endif

struct visitor {
    bool (*visit)(const struct frame *frame, void *data);
    void *data;
    struct frame frame;
    bool has_source, stopped, finished;
};

static struct frame frame_at(const void *address)
{
    struct link_map *map;
    Dl_info info;

    if (!dladdr1(address, &info, (void **)&map, RTLD_DL_LINKMAP))
        return (struct frame){.module = "", .offset = (uintptr_t)address};
    return (struct frame){.function = info.dli_sname,
                          .module = map->l_name[0] ? map->l_name : (const char *)getauxval(AT_EXECFN),
                          .offset = (uintptr_t)address - map->l_addr};
}

static void visit_frame(struct visitor *visitor)
{
    const char *function = visitor->frame.function ?: "";

    visitor->finished = strncmp(function, "__libc_start", strlen("__libc_start")) == 0;
    if (visitor->finished)
        return;
    visitor->stopped = visitor->visit(&visitor->frame, visitor->data);
    visitor->finished = visitor->stopped || strcmp(function, "main") == 0;
}

#ifdef BACKTRACE_HEADER
static void ignore_error(void *data, const char *message, int error)
{
}

/* Called for each function that was inlined at the address, innermost first. */
static int take_source(void *data, uintptr_t address, const char *file, int line, const char *function)
{
    struct visitor *visitor = data;

    if (!file || !function)
        return 0;
    visitor->has_source = true;
    if (strstr(file, "infiniband/verbs.h"))
        return 0;
    visitor->frame.function = function;
    visitor->frame.file = file;
    visitor->frame.line = line;
    visit_frame(visitor);
    return visitor->finished;
}

static void take_symbol(void *data, uintptr_t address, const char *name, uintptr_t start, uintptr_t size)
{
    if (name)
        ((struct visitor *)data)->frame.function = name;
}

static void visit_source(struct visitor *visitor, const void *address)
{
    static struct backtrace_state *_Atomic state;

    if (!state)
        state = backtrace_create_state("/proc/thread-self/exe", true, ignore_error, NULL);
    if (state)
        backtrace_pcinfo(state, (uintptr_t)address, take_source, ignore_error, visitor);
    if (state && !visitor->has_source)
        backtrace_syminfo(state, (uintptr_t)address, take_symbol, ignore_error, visitor);
}
#else
static void visit_source(struct visitor *visitor, const void *address)
{
}
#endif

bool site_each_frame(const struct site *site, bool (*visit)(const struct frame *frame, void *data), void *data)
{
    struct visitor visitor = {.visit = visit, .data = data};

    for (unsigned i = 0; i < SITE_FRAMES && site->frames[i] && !visitor.finished; i++) {
        /* The return address may belong to the next line already. */
        const char *call = (const char *)site->frames[i] - 1;
        visitor.frame = frame_at(call);
        visitor.has_source = false;
        visit_source(&visitor, call);
        if (!visitor.has_source)
            visit_frame(&visitor);
    }
    return visitor.stopped;
}

const char *site_module(const struct site *site)
{
    return basename(frame_at(site->frames[0]).module);
}
