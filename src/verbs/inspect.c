#include "verbs/inspect.h"

#include <stdio.h>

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
        for (enum counter counter = 0; counter < COUNTER_COUNT; counter++)
            entry->counters[counter] = port_counter(&device->port, counter);
    }
}

static unsigned force_ports(const char *name, bool down)
{
    unsigned count = 0;

    for (unsigned i = 0; i < device_count(); i++) {
        struct device *device = device_at(i);
        if (*name && strcmp(name, device->ibv.name) != 0 && strcmp(name, device->netdev.name) != 0)
            continue;
        device->forced_down = down;
        device_refresh(device);
        count++;
    }
    return count;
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

const struct inspect_ops device_inspect_ops = {report_devices, force_ports, list_resources, has_address};
