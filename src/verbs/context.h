/* An open device, and the bookkeeping that all its objects share. The control lock covers all of it. */
#pragma once

#include <errno.h>

#include "base/table.h"
#include "diag/refuse.h"
#include "os/control.h"
#include "verbs/device.h"
#include "verbs/events.h"
#include "verbs/limits.h"
#include "verbs/verbs.h"

/* In order of severity. verbs/hotplug.h changes it. */
enum context_health { CONTEXT_WORKING, CONTEXT_FAILED, CONTEXT_DISASSOCIATED };

struct context {
    struct device *device;
    struct list_node node;
    struct list objects; /* oldest first */
    struct event_queue async;
    struct event_source port_events;
    enum context_health health;
    bool closing;
    struct verbs_context verbs;
};

/* In an order in which each may be destroyed once those before it are. */
enum object_kind {
    OBJECT_QP_HANDLE,
    OBJECT_QP,
    OBJECT_AH,
    OBJECT_SRQ,
    OBJECT_CQ,
    OBJECT_CHANNEL,
    OBJECT_MW,
    OBJECT_MR,
    OBJECT_DM,
    OBJECT_XRCD,
    OBJECT_PARENT_DOMAIN,
    OBJECT_TD,
    OBJECT_PD,
    OBJECT_KINDS,
};

struct object;

struct object_class {
    const char *name;
    enum object_kind kind;
    uint32_t limit; /* for the process */
    /* As the object's destroying verb, for a context that is closed with objects left. */
    int (*destroy)(struct object *object);
    /* In a forked child, where other threads' locks are never released. May be NULL. */
    void (*inherit)(struct object *object);
};

struct object {
    const struct object_class *class;
    struct context *context;
    struct list_node node;
    struct table_node by_address;
    uint32_t handle;       /* what the program's `handle` field must hold. Never 0; repeats after 2^32 objects */
    uint32_t users;        /* other objects that depend on this one */
    struct origin *origin; /* with --check */
};

static inline struct context *context_of(struct ibv_context *context)
{
    return CONTAINER_OF(context, struct context, verbs.context);
}

/*
 * Allocates a zeroed `type`, whose member `object` joins the context. NULL with ENOMEM if the class is at its limit.
 * The type must begin with the structure that the program holds. OBJECT_DELETE undoes it.
 */
#define OBJECT_NEW(type, class, context) ((type *)object_new(sizeof(type), offsetof(type, object), class, context))
#define OBJECT_DELETE(pointer) object_delete(&(pointer)->object, pointer)

void *object_new(size_t size, size_t offset, const struct object_class *class, struct ibv_context *context);
void object_delete(struct object *object, void *memory);

/* The object that begins at `ibv`, or NULL. It does not read that memory. Takes the control lock itself. */
struct object *object_find(const void *ibv);

/*
 * Linux knows an object only by its `context` and `handle`. So this refuses, with ENOENT, one in which either has
 * changed, or that is no live object of that kind. Returns 0 or the errno that it has set. Takes the control lock
 * itself.
 */
int object_check(const void *ibv, enum object_kind kind, const char *verb);

/* Refuses to destroy an object that others depend on. */
int object_check_unused(const struct object *object, const char *verb);

/* Whether this is the address of an open context. Needs the control lock. */
bool context_is_open(const struct ibv_context *ibv);

void contexts_after_fork(void);
