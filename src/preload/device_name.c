#include "preload/device_name.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/util.h"
#include "os/control.h"
#include "os/log.h"
#include "os/sys.h"
#include "preload/loader.h"
#include "verbs/device.h"

enum { NAME_SIZE = IBV_SYSFS_NAME_MAX, COMMAND_LINE_SIZE = 4096 };

/* The notes are written under the control lock, and `process` last. */
static struct {
    _Atomic pid_t process; /* that the notes are about; a child of fork has not looked for anything */
    unsigned device_count;
    bool listed_by_verbs;
    char missing[NAME_SIZE];
    atomic_bool opened, warned;
} search;

/* Variables that choose devices, and a part of the file name of the library that reads each. */
static const struct selector {
    const char *variable, *library;
    bool is_prefix;  /* a name stands for all that begin with it */
    bool needs_port; /* an item without ":PORT" is an interface or a keyword */
} selectors[] = {
    {"UCX_NET_DEVICES", "libuct_ib", .needs_port = true},
    {"NCCL_IB_HCA", "nccl", .is_prefix = true},
    {"FI_VERBS_DEVICE_NAME", "libfabric", .is_prefix = true},
    {"OMPI_MCA_btl_openib_if_include", "mca_btl_openib", .is_prefix = false},
};

static void copy_name(char name[NAME_SIZE], const char *text, size_t length)
{
    snprintf(name, NAME_SIZE, "%.*s", (int)MIN(length, NAME_SIZE), text);
    for (; *name; name++)
        if (iscntrl((unsigned char)*name))
            *name = '?';
}

static bool matches_device(const char *pattern, bool is_prefix)
{
    for (unsigned i = 0; i < search.device_count; i++) {
        const char *name = device_at(i)->ibv.name;
        if (is_prefix ? strncmp(pattern, name, strlen(pattern)) == 0 : fnmatch(pattern, name, 0) == 0)
            return true;
    }
    return false;
}

/* Whether Linux's drivers, udev or uroce would give such a name. */
static bool is_usual_name(const char *name)
{
    static const char *const patterns[] = {
        "mlx[45]_*",    "mthca[0-9]*", "rxe[0-9_]*",  "siw[0-9_]*", "irdma[0-9]*",     "bnxt_re*",
        "hfi1_[0-9]*",  "qib[0-9]*",   "qedr[0-9]*",  "efa_[0-9]*", "erdma_[0-9]*",    "hns_[0-9]*",
        "ionic_[0-9]*", "mana_[0-9]*", "cxgb4_[0-9]", "ibp[0-9]*",  "roce[ops][0-9]*", "uroce[0-9]*",
    };
    for (size_t i = 0; i < ARRAY_SIZE(patterns); i++)
        if (fnmatch(patterns[i], name, 0) == 0)
            return !strchr(name, '.');
    return false;
}

/* The value that `word` gives to an option that commonly names the device, or NULL. */
static const char *device_option_value(const char *previous, const char *word)
{
    static const char *const options[] = {"-d", "--ib-dev", "--ib-device", "--dev", "--device"};
    for (size_t i = 0; i < ARRAY_SIZE(options); i++) {
        size_t length = strlen(options[i]);
        if (strcmp(previous, options[i]) == 0)
            return word;
        if (strncmp(word, options[i], length) != 0)
            continue;
        if (word[length] == '=')
            return word + length + 1;
        if (length == 2 && word[length])
            return word + length;
    }
    return NULL;
}

static size_t read_command_line(char words[COMMAND_LINE_SIZE])
{
    int fd = (int)syscall(SYS_openat, AT_FDCWD, "/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    ssize_t size = sys_read(fd, words, COMMAND_LINE_SIZE - 1);
    sys_close(fd);
    if (size < 0)
        return 0;
    words[size] = '\0';
    return (size_t)size;
}

/* Finds an argument that is a usual name for a device, but not the name of one of ours. */
static bool find_in_arguments(bool any_argument, char name[NAME_SIZE])
{
    char words[COMMAND_LINE_SIZE] = "";
    const char *end = words + read_command_line(words), *previous = words;

    for (const char *word = words + strlen(words) + 1; word < end; previous = word, word += strlen(word) + 1) {
        const char *value = device_option_value(previous, word);
        if (!value && any_argument)
            value = strchr(word, '=') ? strchr(word, '=') + 1 : word;
        if (!value)
            continue;
        copy_name(name, value, strcspn(value, ":,"));
        if (is_usual_name(name) && !matches_device(name, false))
            return true;
    }
    return false;
}

/* Libraries also look in sysfs for their own vendor's devices, which nobody has asked for. */
static bool is_in_arguments(const char *name)
{
    char words[COMMAND_LINE_SIZE];
    size_t size = read_command_line(words);
    return memmem(words, size, name, strlen(name));
}

/* True if the variable's list names RDMA devices and none is ours. A list that begins with ^ excludes. */
static bool find_in_variable(const struct selector *selector, char name[NAME_SIZE])
{
    const char *list = getenv(selector->variable);
    if (!list || *list == '^')
        return false;
    bool is_prefix = selector->is_prefix && *list != '=';
    bool found = false;

    for (const char *item = list; *(item += strspn(item, "=,")); item += strcspn(item, ",")) {
        char candidate[NAME_SIZE];
        size_t length = strcspn(item, ":,");
        copy_name(candidate, item, length);
        if (matches_device(candidate, is_prefix))
            return false;
        if (found || (selector->needs_port && item[length] != ':' && !is_usual_name(candidate)))
            continue;
        strcpy(name, candidate);
        found = true;
    }
    return found;
}

struct device_list_text {
    char text[MAX_DEVICES * (NAME_SIZE + IF_NAMESIZE + 8)];
};

static struct device_list_text list_devices(void)
{
    struct device_list_text list = {""};
    for (unsigned i = 0; i < search.device_count; i++) {
        size_t used = strlen(list.text);
        snprintf(list.text + used, sizeof list.text - used, "%s%s (on %s)", i ? ", " : "", device_at(i)->ibv.name,
                 settings()->netdevs[i]);
    }
    return list;
}

static void warn_once(const char *name, const char *where)
{
    if (!atomic_exchange(&search.warned, true))
        log_print(LOG_WARN,
                  "there is no device called %s, only %s; use such a name %s, rename them with --name, or add devices "
                  "with --netdev",
                  name, list_devices().text, where);
}

static void check_variable(const struct selector *selector)
{
    char name[NAME_SIZE], where[64];
    snprintf(where, sizeof where, "in %s", selector->variable);
    if (find_in_variable(selector, name))
        warn_once(name, where);
}

static void note_search(void)
{
    search.device_count = device_count();
    if (search.device_count)
        search.process = getpid();
}

void device_name_note_list(const void *caller)
{
    /* This takes the loader's lock, which comes before ours. */
    const char *library = loader_file_name(caller);
    /* librdmacm lists the devices for itself, and chooses by address. */
    if (strstr(library, "librdmacm"))
        return;

    int saved_errno = errno;
    CONTROL_SCOPE();
    search.listed_by_verbs = true;
    note_search();
    char name[NAME_SIZE];
    if (find_in_arguments(false, name))
        warn_once(name, "on the command line");
    for (size_t i = 0; i < ARRAY_SIZE(selectors); i++)
        if (strstr(library, selectors[i].library))
            check_variable(&selectors[i]);
    errno = saved_errno;
}

void device_name_note_open(void)
{
    search.opened = true;
}

void device_name_note_sysfs_list(void)
{
    CONTROL_SCOPE();
    note_search();
}

void device_name_note_sysfs_miss(const char *name, size_t length)
{
    CONTROL_SCOPE();
    copy_name(search.missing, name, length);
    note_search();
}

void device_name_explain_failure(void)
{
    char name[NAME_SIZE];

    if (!search.process || search.opened || search.process != getpid())
        return;
    if (find_in_arguments(true, name))
        warn_once(name, "on the command line");
    else if (search.missing[0] && is_in_arguments(search.missing))
        warn_once(search.missing, "on the command line");
    else if (search.listed_by_verbs && !atomic_exchange(&search.warned, true))
        log_print(LOG_WARN,
                  "the program listed the devices and failed without opening one. If it wants a device by name, "
                  "there is only %s; give it such a name, or add devices with --netdev",
                  list_devices().text);
}
