#include "diag/check/site.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <inttypes.h>
#include <link.h>
#include <pthread.h>
#include <sys/auxv.h>

#ifdef BACKTRACE_HEADER
#include BACKTRACE_HEADER
#endif

enum { MAX_OWN_FRAMES = 10, FRAMES_SHOWN = 3 };

/* This library's code lies between its ELF header and its zeroed data. */
extern const char own_start[] __asm__("__ehdr_start") __attribute__((visibility("hidden")));
static char own_end[1];

struct site site_here(void)
{
    void *frames[MAX_OWN_FRAMES + SITE_FRAMES];
    int count = backtrace(frames, ARRAY_SIZE(frames)), first = 0;
    struct site site = {0};

    /* A sanitizer's frame may come before ours. */
    for (int i = 0; i < count && i <= first + 1; i++)
        if ((const char *)frames[i] >= own_start && (const char *)frames[i] < own_end)
            first = i + 1;
    memcpy(site.frames, frames + first, (size_t)MIN(count - first, SITE_FRAMES) * sizeof *frames);
    return site;
}

struct description {
    struct text *text;
    unsigned shown;
    bool has_source, finished;
    const char *symbol; /* of a frame without source */
};

static void separate(struct description *description)
{
    if (description->shown++)
        text_add(description->text, " < ");
    description->finished = description->shown == FRAMES_SHOWN;
}

static const char *module_of(const void *address, uintptr_t *offset)
{
    struct link_map *map;
    Dl_info info;

    *offset = (uintptr_t)address;
    if (!dladdr1(address, &info, (void **)&map, RTLD_DL_LINKMAP))
        return "";
    *offset -= map->l_addr;
    return map->l_name[0] ? map->l_name : (const char *)getauxval(AT_EXECFN);
}

#ifdef BACKTRACE_HEADER
static void ignore_error(void *data, const char *message, int error)
{
}

/* Called for each function that was inlined at the address, innermost first. */
static int add_source(void *data, uintptr_t address, const char *file, int line, const char *function)
{
    struct description *description = data;

    if (!file || !function)
        return 0;
    description->has_source = true;
    if (strncmp(function, "__libc_start", strlen("__libc_start")) == 0)
        return description->finished = true;
    if (strstr(file, "infiniband/verbs.h"))
        return 0;
    separate(description);
    text_add(description->text, "%s (%s:%d)", function, basename(file), line);
    description->finished |= strcmp(function, "main") == 0;
    return description->finished;
}

static void note_symbol(void *data, uintptr_t address, const char *name, uintptr_t start, uintptr_t size)
{
    ((struct description *)data)->symbol = name;
}

static void describe_source(struct description *description, const void *address)
{
    static struct backtrace_state *_Atomic state;

    if (!state)
        state = backtrace_create_state("/proc/thread-self/exe", true, ignore_error, NULL);
    if (state)
        backtrace_pcinfo(state, (uintptr_t)address, add_source, ignore_error, description);
    if (state && !description->has_source)
        backtrace_syminfo(state, (uintptr_t)address, note_symbol, ignore_error, description);
}
#else
static void describe_source(struct description *description, const void *address)
{
}
#endif

void site_describe(struct text *text, const struct site *site)
{
    struct description description = {.text = text};
    int cancel_state;

    /* libbacktrace opens files, and our caller may hold a queue's lock. */
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    for (unsigned i = 0; i < SITE_FRAMES && site->frames[i] && !description.finished; i++) {
        /* The return address may belong to the next line already. */
        const char *call = (const char *)site->frames[i] - 1;
        description.has_source = false;
        description.symbol = NULL;
        describe_source(&description, call);
        if (description.has_source)
            continue;
        uintptr_t offset;
        const char *module = module_of(call, &offset);
        separate(&description);
        if (description.symbol)
            text_add(text, "%s (%s+0x%" PRIxPTR ")", description.symbol, module, offset);
        else
            text_add(text, "%s+0x%" PRIxPTR, module, offset);
        description.finished |= description.symbol && strcmp(description.symbol, "main") == 0;
    }
    pthread_setcancelstate(cancel_state, NULL);
}

const char *site_module(const struct site *site)
{
    return basename(module_of(site->frames[0], &(uintptr_t){0}));
}
