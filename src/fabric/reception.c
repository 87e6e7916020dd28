#include "fabric/reception.h"

#include <errno.h>

#include "fabric/local.h"
#include "os/settings.h"

static void caller_arrived(struct watch *watch)
{
    int connection = local_accept(watch->fd, NULL);

    /* After any other failure the listener may stay readable, and looking again would spin. */
    if (connection >= 0 || errno == EACCES)
        watch_again(watch);
    if (connection >= 0)
        CONTAINER_OF(watch, struct reception, watch)->serve(connection);
}

void reception_open(struct reception *reception, const char *name, void (*serve)(int connection))
{
    *reception = (struct reception){{local_listen(settings()->port, name), caller_arrived}, serve};
    if (reception->watch.fd >= 0 && watch_add_arrivals(&reception->watch))
        watch_close(&reception->watch);
}
