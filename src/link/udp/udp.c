#include "link/udp/udp.h"

#include <sys/mman.h>

#include "os/sys.h"

enum { MAX_CAPACITY = 2 << 20 };

/* Shorter silences are most likely loss, which a resend repairs. */
#define PROBE_AFTER MILLISECONDS(20)
/* Other traffic may keep a socket full for ever, and a dead peer must still be found out. */
#define OVERLOAD_TIMEOUT MILLISECONDS(10000)

/* Mapped, so that buffers cost nothing until they are used. Direct calls avoid memory hooks such as UCX's. */
struct udp_link *udp_new(uint8_t slot)
{
    struct udp_link *udp =
        (void *)syscall(SYS_mmap, NULL, sizeof *udp, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1L, 0L);
    if (udp == MAP_FAILED)
        return NULL;
    udp->slot = slot;
    udp->accounts.secret = sys_random();
    return udp;
}

static struct link_channel *find_channel(struct link *link, const struct path *path, uint8_t slot)
{
    struct udp_socket *socket = udp_find(udp_of(link), &path->source);
    return socket ? &socket->channel : NULL;
}

/* The peer is taken to have a buffer like ours. */
static uint32_t capacity(const struct link_channel *channel)
{
    return MIN(receive_buffer_window(udp_socket_of(channel)->buffer_size), MAX_CAPACITY);
}

static enum silence_cause explain_silence(struct link_channel *channel, const struct link_route *route,
                                          const struct path *path, uint8_t slot, uint64_t heard_at, uint64_t now)
{
    struct udp_link *udp = udp_of(channel->link);
    bool may_wait = now < heard_at + OVERLOAD_TIMEOUT;

    if (now < heard_at + PROBE_AFTER)
        return SILENCE_UNEXPLAINED;
    /* The answer may lie in our own socket. */
    if (may_wait && udp_has_backlog(udp, now))
        return SILENCE_UNREAD;
    enum silence_cause at_peer = SILENCE_UNEXPLAINED;
    if (link_find_port(route->links, &path->destination))
        at_peer = liveness_probe(udp, slot, now);
    if (at_peer == SILENCE_UNREAD)
        return SILENCE_UNREAD;
    if (may_wait && (at_peer == SILENCE_OVERFLOW || udp_has_overflowed(udp, now)))
        return SILENCE_OVERFLOW;
    return SILENCE_UNEXPLAINED;
}

const struct link_ops udp_ops = {
    .add_address = udp_add_address,
    .join_group = udp_join_group,
    .leave_group = udp_leave_group,
    .move_groups = udp_move_groups,
    .find_channel = find_channel,
    .capacity = capacity,
    .send = udp_send,
    .flush = udp_flush,
    .admit_staged = udp_admit_staged,
    .send_staged = udp_send_staged,
    .explain_silence = explain_silence,
    .receive = udp_receive,
    .drain = udp_drain,
    .pause = udp_pause,
    .is_polled = udp_is_polled,
    .prepare_ack = udp_prepare_ack,
    .record_ack = udp_record_ack,
    .forget_ack = udp_forget_ack,
    .prepare_sleep = udp_prepare_sleep,
    .wake = udp_wake,
    .request = CONTROL_PROBE,
    .serve = liveness_serve,
};
