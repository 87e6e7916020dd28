#include "verbs/inspect.h"

#include <stdio.h>
#include <strings.h>

#include "verbs/hotplug.h"
#include "verbs/resources.h"

static void report_devices(struct process_report *report)
{
    report->device_count = device_count();
    for (unsigned i = 0; i < device_count(); i++) {
        const struct device *device = device_at(i);
        struct device_report *entry = &report->devices[i];
        snprintf(entry->name, sizeof entry->name, "%.15s", device->ibv.name);
        memcpy(entry->netdev, device->netdev.name, sizeof entry->netdev);
        entry->down = device->port.down;
        entry->forced_down = device->forced_down;
        entry->failed = device_has_failed(device);
        entry->removed = !device_is_present(device);
        for (enum counter counter = 0; counter < COUNTER_COUNT; counter++)
            entry->counters[counter] = port_counter(&device->port, counter);
    }
}

static bool is_called(const struct device *device, const char *name)
{
    return !*name || strcasecmp(name, device->ibv.name) == 0 || strcasecmp(name, device->netdev.name) == 0;
}

/* Returns NULL, or why the device is left as it is. */
static const char *change_device(struct device *device, enum inspection_question question)
{
    if (question == INSPECT_PORT_DOWN || question == INSPECT_PORT_UP) {
        device->forced_down = question == INSPECT_PORT_DOWN;
        device_refresh(device);
        return NULL;
    }
    if (question == INSPECT_ADD_DEVICE) {
        if (device_is_present(device) && !device_has_failed(device))
            return "has neither failed nor been removed";
        return hotplug_add(device) ? "cannot be added: out of memory" : NULL;
    }
    if (!device_is_present(device))
        return "has been removed already";
    if (question == INSPECT_REMOVE_DEVICE)
        hotplug_remove(device);
    else
        hotplug_fail(device);
    return NULL;
}

static void change_devices(const struct inspection_request *request, struct inspection_reply *reply)
{
    snprintf(reply->refusal, sizeof reply->refusal, "it has no device of that name; 'uroce stat' lists its devices");
    for (unsigned i = 0; i < device_count(); i++) {
        struct device *device = device_at(i);
        if (!is_called(device, request->text))
            continue;
        const char *reason = change_device(device, request->question);
        if (reason)
            snprintf(reply->refusal, sizeof reply->refusal, "%s %s", device->ibv.name, reason);
        else
            reply->count++;
    }
    if (reply->count)
        reply->refusal[0] = '\0';
}

static bool list_resources(const char *interface, struct resources *list)
{
    for (unsigned i = 0; i < device_count(); i++)
        if (strcmp(interface, device_at(i)->label) == 0)
            return resources_of_device(device_at(i), list);
    return true;
}

static bool has_address(const struct gid *address)
{
    return device_with_gid(address, NULL);
}

const struct inspect_ops device_inspect_ops = {report_devices, change_devices, list_resources, has_address};
