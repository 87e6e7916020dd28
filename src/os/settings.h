/* The UROCE_* variables. The command's options only set these, so children inherit them. */
#pragma once

#include <net/if.h>

#include "wire/path.h"

enum { MAX_DEVICES = 8, MAX_NAME_PREFIX = 14 };

enum log_level { LOG_OFF, LOG_ERROR, LOG_WARN, LOG_INFO, LOG_DEBUG, LOG_TRACE };
enum adapter {
    ADAPTER_NONE,
    ADAPTER_CONNECTX,
    ADAPTER_E810,
    ADAPTER_THOR,
    ADAPTER_RXE,
    ADAPTER_PORTABLE,
    ADAPTER_COUNT
};
enum check_mode { CHECK_OFF, CHECK_ON, CHECK_STRICT };

struct settings {
    char netdevs[MAX_DEVICES][IF_NAMESIZE]; /* each device's interface, from UROCE_NETDEV; "lo" by default */
    unsigned netdev_count;
    unsigned loopback_devices;      /* UROCE_DEVICES, or 0 */
    char name[MAX_NAME_PREFIX + 1]; /* UROCE_NAME, or empty */
    bool wire;                      /* UROCE_WIRE */
    uint16_t port;                  /* UROCE_PORT */
    enum log_level log;             /* UROCE_LOG; LOG_WARN by default */
    enum link_format link;          /* UROCE_LINK */
    enum adapter adapter;           /* UROCE_ADAPTER; verbs/profile.h says what it means */
    bool extensions;                /* UROCE_EXTENSIONS; on by default */
    bool quirks;                    /* UROCE_QUIRKS; on by default */
    enum check_mode check;          /* UROCE_CHECK */
    const char *check_skip;         /* UROCE_CHECK_SKIP, or NULL */
    const char *check_suppress;     /* UROCE_CHECK_SUPPRESS, or NULL */
    const char *check_report;       /* UROCE_CHECK_REPORT, or NULL */
    const char *fault;              /* UROCE_FAULT, or NULL */
    const char *pcap;               /* UROCE_PCAP, or NULL */
    const char *group;              /* UROCE_GROUP, or NULL; fabric/trust.h looks it up */
    unsigned receive_buffer;        /* UROCE_RCVBUF: stands in for a lower net.core.rmem_max and wmem_max; 0 if unset */
    bool error_is_of_interfaces;    /* all variables are valid, but they leave the devices no interfaces */
    char error[256];                /* why a variable was refused, or empty; no device is offered then */
};

/* Reads the environment on the first call. Thread-safe. */
const struct settings *settings(void);

/* One variable, and the option that sets it. */
struct setting {
    const char *variable;
    const char *option;   /* NULL if there is none */
    const char *expected; /* what a valid value is, to follow "expected" in a message */
    /* `value` is trimmed and not empty. Returns false if it is not valid. */
    bool (*parse)(struct settings *settings, const char *value);
    size_t text_offset; /* without `parse`, any text is valid, and the pointer here in struct settings gets a copy */
};

/* Ends with a NULL variable. */
extern const struct setting setting_table[];

/* NULL if there is none. `option` has no dashes. */
const struct setting *setting_of_option(const char *option);

/* Whether the variable holds anything but blanks. */
bool setting_is_given(const char *variable);

/*
 * Parses one value, ignoring blanks around it and the case of keywords. NULL or blank changes nothing. A refusal
 * returns false and fills in `error`, which calls the setting `name`.
 */
bool setting_apply(const struct setting *setting, const char *name, const char *value, struct settings *settings);

/* Reads the environment afresh. Returns false if `error` was filled in. The strings are never freed. */
bool settings_read(struct settings *settings);
