#include "os/settings.h"

#include <ctype.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/util.h"
#include "os/interfaces.h"

/* Returns where the text starts without its blanks, and shortens `length` to match. */
static const char *trim(const char *text, size_t *length)
{
    for (; *length && isspace((unsigned char)*text); --*length)
        text++;
    while (*length && isspace((unsigned char)text[*length - 1]))
        --*length;
    return text;
}

/* The position of `value` in a list that ends with NULL, or -1. */
static int find_keyword(const char *value, const char *const *keywords)
{
    for (int i = 0; keywords[i]; i++)
        if (strcasecmp(value, keywords[i]) == 0)
            return i;
    return -1;
}

static bool parse_switch(const char *value, bool *on)
{
    int found = find_keyword(value, (const char *const[]){"0", "1", "off", "on", "false", "true", "no", "yes", NULL});
    if (found >= 0)
        *on = found % 2;
    return found >= 0;
}

/* A decimal number from 1 to `maximum`, or 0. */
static unsigned parse_positive(const char *value, unsigned maximum)
{
    char *end;
    unsigned long long number = strtoull(value, &end, 10);
    return isdigit((unsigned char)*value) && !*end && number <= maximum ? (unsigned)number : 0;
}

static bool add_netdev(struct settings *settings, const char *name, size_t length)
{
    if (length >= IF_NAMESIZE || settings->netdev_count == MAX_DEVICES)
        return false;
    char *added = settings->netdevs[settings->netdev_count];
    memcpy(added, name, length);
    added[length] = '\0';
    for (unsigned i = 0; i < settings->netdev_count; i++)
        if (strcmp(settings->netdevs[i], added) == 0)
            return false;
    settings->netdev_count++;
    return true;
}

static bool parse_netdevs(struct settings *settings, const char *value)
{
    /* No interface's name has a blank in it. */
    static const char separators[] = ", \t";
    settings->netdev_count = 0;
    value += strspn(value, separators);
    while (*value) {
        size_t length = strcspn(value, separators);
        if (!add_netdev(settings, value, length))
            return false;
        value += length;
        value += strspn(value, separators);
    }
    return settings->netdev_count > 0;
}

static bool parse_devices(struct settings *settings, const char *value)
{
    settings->loopback_devices = parse_positive(value, MAX_DEVICES);
    return settings->loopback_devices != 0;
}

/* A name becomes a file's, and part of lists that libraries split at commas and colons. */
static bool parse_name(struct settings *settings, const char *value)
{
    static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
    size_t length = strlen(value);

    if (length > MAX_NAME_PREFIX || strspn(value, allowed) < length || strchr("-.", *value))
        return false;
    memcpy(settings->name, value, length + 1);
    return true;
}

static bool parse_wire(struct settings *settings, const char *value)
{
    return parse_switch(value, &settings->wire);
}

static bool parse_port(struct settings *settings, const char *value)
{
    settings->port = (uint16_t)parse_positive(value, UINT16_MAX);
    return settings->port != 0;
}

static bool parse_log(struct settings *settings, const char *value)
{
    int level = find_keyword(value, (const char *const[]){"off", "error", "warn", "info", "debug", "trace", NULL});
    bool on;
    if (strcasecmp(value, "warning") == 0)
        level = LOG_WARN;
    else if (parse_switch(value, &on))
        level = on ? LOG_INFO : LOG_OFF;
    if (level >= 0)
        settings->log = level;
    return level >= 0;
}

static bool parse_link(struct settings *settings, const char *value)
{
    int format = find_keyword(value, (const char *const[]){"roce", "ib", "opa", NULL});
    if (format >= 0)
        settings->link = format;
    return format >= 0;
}

static bool parse_adapter(struct settings *settings, const char *value)
{
    int adapter =
        find_keyword(value, (const char *const[]){"none", "connectx", "e810", "thor", "rxe", "portable", NULL});
    if (adapter >= 0)
        settings->adapter = adapter;
    return adapter >= 0;
}

static bool parse_extensions(struct settings *settings, const char *value)
{
    return parse_switch(value, &settings->extensions);
}

static bool parse_quirks(struct settings *settings, const char *value)
{
    return parse_switch(value, &settings->quirks);
}

static bool parse_check(struct settings *settings, const char *value)
{
    if (strcasecmp(value, "strict") == 0) {
        settings->check = CHECK_STRICT;
        return true;
    }
    bool on;
    if (!parse_switch(value, &on))
        return false;
    settings->check = on ? CHECK_ON : CHECK_OFF;
    return true;
}

static bool parse_receive_buffer(struct settings *settings, const char *value)
{
    settings->receive_buffer = parse_positive(value, INT_MAX);
    return settings->receive_buffer != 0;
}

#define TEXT_IN(field) .text_offset = offsetof(struct settings, field)

const struct setting setting_table[] = {
    {"UROCE_LOG", "log", "off, error, warn, info, debug or trace", .parse = parse_log},
    {"UROCE_NETDEV", "netdev", "auto, all, or up to 8 different interface names of at most 15 characters",
     .parse = parse_netdevs},
    {"UROCE_DEVICES", "devices", "a number from 1 to 8", .parse = parse_devices},
    {"UROCE_NAME", "name", "up to 14 letters, digits, '_', '-' or '.', not beginning with the last two",
     .parse = parse_name},
    {"UROCE_WIRE", "wire", "on or off", .parse = parse_wire},
    {"UROCE_PORT", "port", "a number from 1 to 65535", .parse = parse_port},
    {"UROCE_GROUP", "group", "the name or number of a Unix group", TEXT_IN(group)},
    {"UROCE_LINK", "link", "roce, ib or opa", .parse = parse_link},
    {"UROCE_ADAPTER", "adapter", "connectx, e810, thor, rxe, portable or none", .parse = parse_adapter},
    {"UROCE_EXTENSIONS", "extensions", "on or off", .parse = parse_extensions},
    {"UROCE_QUIRKS", "quirks", "on or off", .parse = parse_quirks},
    {"UROCE_CHECK", "check", "on, off or strict", .parse = parse_check},
    {"UROCE_CHECK_SKIP", "check-skip", "a list of kinds, shorter than 4096 bytes", TEXT_IN(check_skip)},
    {"UROCE_CHECK_SUPPRESS", "check-suppress", "a file name, shorter than 4096 bytes", TEXT_IN(check_suppress)},
    {"UROCE_CHECK_REPORT", "check-report", "a file name, shorter than 4096 bytes", TEXT_IN(check_report)},
    {"UROCE_FAULT", "fault", "a list of faults, shorter than 4096 bytes", TEXT_IN(fault)},
    {"UROCE_PCAP", "pcap", "a file name, shorter than 4096 bytes", TEXT_IN(pcap)},
    {"UROCE_RCVBUF", NULL, "a number of bytes", .parse = parse_receive_buffer},
    {0},
};

const struct setting *setting_of_option(const char *option)
{
    for (const struct setting *setting = setting_table; setting->variable; setting++)
        if (setting->option && strcmp(setting->option, option) == 0)
            return setting;
    return NULL;
}

bool setting_is_given(const char *variable)
{
    const char *value = getenv(variable) ?: "";
    size_t length = strlen(value);

    trim(value, &length);
    return length > 0;
}

static bool store(const struct setting *setting, const char *value, struct settings *settings)
{
    if (setting->parse)
        return setting->parse(settings, value);
    /* Text is copied, because programs overwrite their environment to set their title. */
    const char **field = (const char **)((char *)settings + setting->text_offset);
    *field = strdup(value);
    return *field != NULL;
}

bool setting_apply(const struct setting *setting, const char *name, const char *value, struct settings *settings)
{
    size_t length = value ? strlen(value) : 0;
    value = trim(value, &length);
    if (length == 0)
        return true;

    char trimmed[PATH_MAX];
    snprintf(trimmed, sizeof trimmed, "%.*s", (int)length, value);
    if (length < sizeof trimmed && store(setting, trimmed, settings))
        return true;
    snprintf(settings->error, sizeof settings->error, "%s cannot be '%.100s': expected %s", name, trimmed,
             setting->expected);
    return false;
}

bool settings_read(struct settings *settings)
{
    *settings = (struct settings){
        .netdevs = {"lo"}, .netdev_count = 1, .port = ROCE_PORT, .log = LOG_WARN, .extensions = true, .quirks = true};
    for (const struct setting *setting = setting_table; setting->variable; setting++)
        if (!setting_apply(setting, setting->variable, getenv(setting->variable), settings))
            return false;
    settings->error_is_of_interfaces = !interfaces_choose(settings);
    return !settings->error_is_of_interfaces;
}

static struct settings current;

static void read_current(void)
{
    settings_read(&current);
}

const struct settings *settings(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static _Atomic bool ready; /* spares the data path a call */

    if (!atomic_load_explicit(&ready, memory_order_acquire)) {
        pthread_once(&once, read_current);
        atomic_store_explicit(&ready, true, memory_order_release);
    }
    return &current;
}
