#include "verbs/leaks.h"

#include <stdlib.h>
#include <unistd.h>

#include "diag/check/report.h"

enum { MAX_GROUPS = 20 };

struct origin {
    struct site site;
    pid_t process;
    bool exempt;
};

/* Objects of one class from one place. */
struct group {
    const struct object *first;
    uint64_t count;
};

static _Atomic bool any_made;

void leaks_note_creation(struct object *object)
{
    object->origin = check_looks_for(FINDING_LEAK) ? malloc(sizeof *object->origin) : NULL;
    if (!object->origin)
        return;
    *object->origin = (struct origin){site_here(), getpid(), false};
    any_made = true;
}

/* A QP that only sends must still name a receive CQ. Forgetting that one loses nothing. */
void leaks_exempt_spare_cq(const struct verbs_qp *vqp)
{
    if (vqp->receive_cq && vqp->receive_cq != vqp->send_cq && vqp->receive_cq->object.origin)
        vqp->receive_cq->object.origin->exempt = vqp->engine.qp.sq.posted && !vqp->engine.qp.rq.posted;
}

/* The target of one-sided requests cannot know when its peers are done, so exiting is a fair way to tear down. */
static bool only_serves(struct context *context)
{
    bool served = false;

    LIST_EACH (struct object, object, &context->objects, node) {
        if (object->class->kind != OBJECT_QP)
            continue;
        const struct verbs_qp *vqp = CONTAINER_OF(object, struct verbs_qp, object);
        if (vqp->engine.qp.sq.posted || vqp->engine.qp.rq.posted || vqp->srq)
            return false;
        served |= vqp->engine.qp.responder.started;
    }
    return served;
}

static void report(const struct group *group, bool at_exit)
{
    const struct object *object = group->first;
    struct finding finding = {FINDING_LEAK, {{"created", &object->origin->site}}, object->class};
    struct text text = {0};

    /* librdmacm keeps a protection domain for each device, which the program cannot free. */
    if (object->class->kind == OBJECT_PD && strstr(site_module(&object->origin->site), "librdmacm"))
        return;
    if (!finding_is_new(&finding))
        return;
    text_add_count(&text, group->count, object->class->name);
    text_add(&text, " %s left at %s. Destroy what is no longer needed.", group->count == 1 ? "was" : "were",
             at_exit ? "exit" : "ibv_close_device");
    finding_report(&finding, &text);
}

static bool belongs(const struct object *object, const struct group *group)
{
    return object->class == group->first->class &&
           memcmp(&object->origin->site, &group->first->origin->site, sizeof(struct site)) == 0;
}

void leaks_report(struct context *context, bool at_exit)
{
    struct group groups[MAX_GROUPS];
    unsigned count = 0;
    pid_t self = getpid();

    if (!any_made || (at_exit && only_serves(context)))
        return;
    LIST_EACH (struct object, object, &context->objects, node) {
        if (!object->origin || object->origin->process != self || object->origin->exempt)
            continue;
        unsigned i = 0;
        while (i < count && !belongs(object, &groups[i]))
            i++;
        if (i < count)
            groups[i].count++;
        else if (count < MAX_GROUPS)
            groups[count++] = (struct group){object, 1};
    }
    for (unsigned i = 0; i < count; i++)
        report(&groups[i], at_exit);
}

void leaks_report_at_exit(void)
{
    if (!any_made || !control_lock_within(MILLISECONDS(200)))
        return;
    for (unsigned i = 0; i < device_count(); i++)
        LIST_EACH (struct context, context, &device_at(i)->contexts, node)
            leaks_report(context, true);
    control_unlock();
}
