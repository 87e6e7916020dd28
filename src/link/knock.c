#include "link/knock.h"

#include <errno.h>
#include <stdio.h>

#include "fabric/local.h"
#include "link/shm/shm.h"
#include "link/udp/udp.h"
#include "os/clock.h"
#include "os/descriptor.h"
#include "os/settings.h"

/* How long a running process may take to answer, and the least time between two knocks. */
#define ANSWER_TIME MILLISECONDS(10)

static struct shm_watch door;
static struct knock {
    struct shm_watch watch;
    uint64_t time;
} knocks[256];

static struct shm_name door_name(uint8_t slot)
{
    struct shm_name name;
    snprintf(name.text, sizeof name.text, "door/%u", slot);
    return name;
}

/* A process that cannot answer must not seem to be stopped, so it gives up its door. */
static void answer(struct shm_watch *watch)
{
    /* What the knocker has sent may still be unread. */
    if (udp_has_backlog(clock_now()))
        return;
    int fd = local_accept(watch->fd, NULL);
    if (fd < 0 && errno != EAGAIN && errno != EACCES)
        shm_watch_close(watch);
    descriptor_close(fd);
}

void knock_start(uint8_t slot)
{
    for (size_t i = 0; i < ARRAY_SIZE(knocks); i++)
        knocks[i] = (struct knock){{-1, shm_watch_close}, 0};
    door = (struct shm_watch){local_listen(settings()->port, door_name(slot).text), answer};
    if (!shm_watch_add(&door))
        shm_watch_close(&door);
}

bool knock_is_unanswered(uint8_t slot, uint64_t now)
{
    struct knock *knock = &knocks[slot];

    if (now < knock->time + ANSWER_TIME)
        return false;
    if (knock->watch.fd >= 0 && !local_is_hung_up(knock->watch.fd))
        return true;
    shm_watch_close(&knock->watch);
    knock->time = now;
    knock->watch.fd = local_connect(settings()->port, door_name(slot).text, NULL);
    if (!shm_watch_add(&knock->watch))
        shm_watch_close(&knock->watch);
    return false;
}
