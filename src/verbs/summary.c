#include "verbs/summary.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "base/util.h"
#include "os/log.h"
#include "verbs/context.h"

#define EXIT_TIMEOUT MILLISECONDS(500)

void summary_print(const struct device *device)
{
    static uint64_t printed_sums[MAX_DEVICES];
    char line[900];
    size_t length = 0;
    uint64_t sum = 0;

    if (!log_enabled(LOG_INFO))
        return;
    for (enum counter counter = 0; counter < COUNTER_COUNT && length < sizeof line; counter++) {
        uint64_t value = device_counter(device, counter);
        sum += value;
        if (value)
            length += snprintf(line + length, sizeof line - length, " %s=%" PRIu64, counter_names[counter], value);
    }
    if (sum && sum != printed_sums[device->port.index])
        log_print(LOG_INFO, "%s counters of process %d:%s", device->ibv.name, getpid(), line);
    printed_sums[device->port.index] = sum;
}

void device_summarize(void)
{
    if (!log_enabled(LOG_INFO) || !control_lock_within(EXIT_TIMEOUT))
        return;
    for (unsigned i = 0; i < device_count(); i++)
        summary_print(device_at(i));
    control_unlock();
}
