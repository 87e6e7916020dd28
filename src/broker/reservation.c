#include "broker/reservation.h"

#include <stdlib.h>
#include <unistd.h>

#include "os/control.h"
#include "os/descriptor.h"

/* The rest of the descriptors are for clients. */
enum { SHARE_OF_DESCRIPTORS = 8 };

static long count;

static void end(struct watch *watch)
{
    watch_close(watch);
    free(watch);
    count--;
}

void reservation_add(int fd)
{
    struct watch *watch = count < sysconf(_SC_OPEN_MAX) / SHARE_OF_DESCRIPTORS ? malloc(sizeof *watch) : NULL;
    if (!watch) {
        descriptor_close(fd);
        return;
    }
    *watch = (struct watch){fd, end};
    count++;
    if (watch_add(watch))
        end(watch);
}

bool reservations_any(void)
{
    return count > 0;
}
