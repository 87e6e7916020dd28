#include "verbs/context.h"

#include <stdlib.h>

#include "diag/check/report.h"
#include "diag/message.h"
#include "verbs/faults.h"
#include "verbs/hotplug.h"
#include "verbs/leaks.h"
#include "verbs/operations.h"
#include "verbs/summary.h"

struct ibv_context *device_open(struct ibv_device *ibv)
{
    CONTROL_SCOPE();
    struct device *device = device_of_listing(ibv);

    if (!device_is_present(device))
        return REFUSE_NULL(ENOENT, "ibv_open_device", "%s has been removed by `uroce fault`", ibv->name);
    if (fault_on_device(VERB_OPEN_DEVICE, device, NULL))
        return NULL;
    struct context *context = calloc(1, sizeof *context);
    if (!context)
        return NULL;
    int error = adapter_start();
    if (!error)
        error = event_queue_open(&context->async);
    if (error) {
        free(context);
        errno = error;
        return NULL;
    }

    faults_check_devices();
    device_refresh(device);
    context->device = device;
    context->port_events.element = context;
    context->verbs = context_operations;
    context->verbs.context.device = ibv;
    /* There is no command descriptor, but programs dup() it to learn whether a context can be imported. */
    context->verbs.context.cmd_fd = context->verbs.context.async_fd = context->async.socket.program_fd;
    context->verbs.context.abi_compat = __VERBS_ABI_IS_EXTENDED;
    list_append(&device->contexts, &context->node);
    return &context->verbs.context;
}

/* As in the kernel, closing takes the remaining objects with it. */
int device_close(struct ibv_context *ibv)
{
    CONTROL_SCOPE();
    struct context *context = context_of(ibv);

    leaks_report(context, false);
    context->closing = true;
    for (enum object_kind kind = 0; kind < OBJECT_KINDS; kind++)
        LIST_EACH (struct object, object, &context->objects, node)
            if (object->class->kind == kind)
                object->class->destroy(object);
    /* An XRC target that another context has opened stays, and needs its own context. */
    if (context->objects.first)
        return 0;
    list_remove(&context->device->contexts, &context->node);
    if (!context->device->contexts.first)
        summary_print(context->device);
    event_queue_close(&context->async);
    free(context);
    return 0;
}

bool context_is_open(const struct ibv_context *ibv)
{
    for (unsigned i = 0; i < device_count(); i++)
        LIST_EACH (struct context, context, &device_at(i)->contexts, node)
            if (&context->verbs.context == ibv)
                return true;
    return false;
}

int device_at_exit(int status)
{
    messages_flush_at_exit();
    refusal_at_exit(status & 0xff);
    if (!settings()->check || status & 0xff)
        return status;
    leaks_report_at_exit();
    return findings_exit_status() ?: status;
}

void contexts_after_fork(void)
{
    for (unsigned i = 0; i < device_count(); i++) {
        LIST_EACH (struct context, context, &device_at(i)->contexts, node) {
            event_queue_renew(&context->async);
            LIST_EACH (struct object, object, &context->objects, node)
                if (object->class->inherit)
                    object->class->inherit(object);
        }
    }
}

static bool is_port_event(enum ibv_event_type type)
{
    return type == IBV_EVENT_PORT_ACTIVE || type == IBV_EVENT_PORT_ERR || type == IBV_EVENT_GID_CHANGE ||
           type == IBV_EVENT_LID_CHANGE;
}

int device_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    uint8_t type;

    /* A forked child has no port events until then. */
    control_lock();
    adapter_start();
    control_unlock();
    void *element = event_get(&context_of(context)->async, &type);
    if (!element)
        return -1;
    messages_flush();
    *event = (struct ibv_async_event){.event_type = type};
    if (is_port_event(type))
        event->element.port_num = DEVICE_PORT;
    else if (type != IBV_EVENT_DEVICE_FATAL)
        event->element.qp = element;
    return 0;
}

void device_ack_async_event(struct ibv_async_event *event)
{
    if (is_port_event(event->event_type) || event->event_type == IBV_EVENT_DEVICE_FATAL)
        return;
    if (event->event_type == IBV_EVENT_CQ_ERR) {
        struct cq *cq = cq_of(event->element.cq);
        event_acknowledge(&cq->object.context->async, &cq->async_events, 1);
    } else if (event->event_type == IBV_EVENT_SRQ_LIMIT_REACHED) {
        struct srq *srq = srq_of(event->element.srq);
        event_acknowledge(&srq->object.context->async, &srq->async_events, 1);
    } else {
        struct verbs_qp *vqp = verbs_qp_of(event->element.qp);
        event_acknowledge(&vqp->object.context->async, &vqp->async_events, 1);
    }
}
