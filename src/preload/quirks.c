/* What certain libraries take for granted, though verbs do not promise it. Other programs get none of it. */
#include "preload/quirks.h"

#include <ifaddrs.h>

#include "os/log.h"
#include "preload/hook.h"
#include "preload/libfabric_port.h"
#include "preload/loader.h"
#include "verbs/cq.h"
#include "verbs/qp.h"

enum { UCX_NO_KEY = 0xff, MAX_LIBRARIES = 2 };

enum quirk { QUIRK_EMPTY_FENCE, QUIRK_EVENT_ON_ARM, QUIRK_HIDE_LOOPBACK, QUIRK_RESTORE_PORT, QUIRK_COUNT };

static const struct {
    const char *libraries[MAX_LIBRARIES]; /* parts of file names; "libverbs-" is libfabric's provider as a plug-in */
    const char *effect;
} quirks[QUIRK_COUNT] = {
    [QUIRK_EMPTY_FENCE] = {{"libuct_ib"}, "a READ of address 0 with the key 0xff is sent empty"},
    [QUIRK_EVENT_ON_ARM] = {{"libuct_ib", "mca_btl_openib"}, "arming a CQ that is not empty raises an event"},
    [QUIRK_HIDE_LOOPBACK] = {{"libfabric", "libverbs-"}, "getifaddrs hides the loopback flag of a device's interface"},
    [QUIRK_RESTORE_PORT] = {{"libfabric", "libverbs-"},
                            "binding port 0 of a loopback address takes the port that was last bound and released"},
};

/* Whether the library with this file name gets the quirk. Logs the first time that it does. */
static bool quirk_applies(enum quirk quirk, const char *library)
{
    static atomic_bool logged[QUIRK_COUNT][MAX_LIBRARIES];

    for (unsigned i = 0; i < MAX_LIBRARIES && quirks[quirk].libraries[i]; i++) {
        if (!strstr(library, quirks[quirk].libraries[i]))
            continue;
        if (!settings()->quirks)
            return false;
        if (!atomic_exchange(&logged[quirk][i], true))
            log_print(LOG_INFO, "quirk for %s: %s (--quirks off disables it)", library, quirks[quirk].effect);
        return true;
    }
    return false;
}

static bool is_keyless_fence(const struct ibv_send_wr *wr)
{
    return wr && wr->opcode == IBV_WR_RDMA_READ && wr->wr.rdma.rkey == UCX_NO_KEY && !wr->wr.rdma.remote_addr &&
           !wr->next;
}

/*
 * UCX 1.22 fences by reading 8 bytes through a key that only Mellanox's driver can make, and elsewhere posts the READ
 * with its placeholder for "no key". It never looks at the bytes, so an empty READ, which needs no key, does as well.
 */
static int post_for_ucx(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr)
{
    if (!is_keyless_fence(wr))
        return post_send(qp, wr, bad_wr);
    struct ibv_send_wr empty = *wr;
    empty.num_sge = 0;
    int error = post_send(qp, &empty, bad_wr);
    if (error)
        *bad_wr = wr;
    return error;
}

/* A library that sleeps after arming, without polling again, needs an event for completions since its last poll. */
static int arm_for_sleeper(struct ibv_cq *cq, int solicited_only)
{
    int error = cq_request_notification(cq, solicited_only);
    cq_notify_of_unpolled(cq_of(cq));
    return error;
}

void quirks_apply(struct ibv_context *context, const void *caller)
{
    const char *library = loader_file_name(caller);

    if (quirk_applies(QUIRK_EMPTY_FENCE, library))
        context->ops.post_send = post_for_ucx;
    if (quirk_applies(QUIRK_EVENT_ON_ARM, library))
        context->ops.req_notify_cq = arm_for_sleeper;
}

static bool has_device(const char *interface)
{
    for (unsigned i = 0; i < settings()->netdev_count; i++)
        if (strcmp(settings()->netdevs[i], interface) == 0)
            return true;
    return false;
}

/* libfabric's verbs provider skips loopback interfaces. */
static void hide_loopback(struct ifaddrs *list)
{
    for (struct ifaddrs *entry = list; entry; entry = entry->ifa_next)
        if (has_device(entry->ifa_name))
            entry->ifa_flags &= ~(unsigned)IFF_LOOPBACK;
}

/* libfabric opens the device through librdmacm, so this is the call by which we recognise it. */
HOOK(int, getifaddrs, struct ifaddrs **list)
{
    int result = NEXT(getifaddrs)(list);
    if (result != 0)
        return result;

    const char *library = loader_file_name(__builtin_return_address(0));
    if (quirk_applies(QUIRK_HIDE_LOOPBACK, library))
        hide_loopback(*list);
    if (quirk_applies(QUIRK_RESTORE_PORT, library))
        libfabric_port_enable();
    return 0;
}
