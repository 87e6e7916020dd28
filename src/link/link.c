#include "link/link.h"

#include "link/counters.h"
#include "link/fault/stage.h"
#include "link/knock.h"
#include "link/shm/shm.h"
#include "link/udp/udp.h"
#include "os/clock.h"
#include "os/settings.h"

/* Shorter silences are most likely loss, which a probe mends. */
#define KNOCK_AFTER MILLISECONDS(20)
/* Other traffic may keep us behind for ever, and a dead peer must still be found out. */
#define BACKLOG_PATIENCE MILLISECONDS(10000)

void link_start(uint8_t slot, link_receiver *receiver)
{
    udp_start(slot, receiver);
    shm_start(slot, receiver);
    knock_start(slot);
}

bool link_prepare(const struct path *path, unsigned scope)
{
    return shm_prepare(&path->destination, scope);
}

bool link_find_route(struct link_route *route, const struct path *path, uint32_t dest_qp)
{
    route->socket = udp_find(&path->source);
    route->shared = shm_find(path, qpn_slot(dest_qp));
    route->position = 0;
    return route->socket;
}

bool link_is_shared(const struct link_route *route)
{
    return route->shared && shm_is_connected(route->shared);
}

uint32_t link_capacity(const struct link_route *route)
{
    return link_is_shared(route) ? SHM_CAPACITY : udp_capacity(route->socket);
}

static const struct packet *take_held_ack(struct link_route *route, struct packet *ack)
{
    bool held = route->ack_state == ACK_HELD;

    route->ack_state = ACK_NOT_HELD;
    return held && packet_parse(ack, route->ack, sizeof route->ack) == PARSE_OK ? ack : NULL;
}

int link_send_unstaged(struct link_route *route, const struct path *path, const struct packet *run,
                       const struct span *payload)
{
    if (route->ack_state == ACK_AWAITED && run->opcode == OPCODE_ACKNOWLEDGE) {
        packet_build(route->ack, run);
        route->ack_state = ACK_HELD;
        return 1;
    }
    int taken = route->shared ? shm_send(route, path, run, payload) : SHM_NOT_CONNECTED;
    if (taken != SHM_NOT_CONNECTED)
        return taken;
    struct packet ack;
    return udp_send(route->socket, route->lane, path, run, payload, take_held_ack(route, &ack));
}

int link_send(struct link_route *route, const struct path *path, const struct packet *run, const struct span *payload)
{
    return stage_is_on() ? stage_send(route, path, run, payload) : link_send_unstaged(route, path, run, payload);
}

void link_hold_ack(struct link_route *route)
{
    route->ack_state = stage_is_on() ? ACK_NOT_HELD : ACK_AWAITED;
}

void link_release_ack(struct link_route *route, const struct path *path)
{
    static const struct span nothing;
    struct packet ack;

    if (take_held_ack(route, &ack))
        link_send_unstaged(route, path, &ack, &nothing);
}

bool link_peer_is_behind(const struct link_route *route, const struct path *path, uint32_t dest_qp, uint64_t heard_at)
{
    if (link_is_shared(route))
        return shm_is_unread(route->shared, route->position);
    uint64_t now = clock_now();
    if (now < heard_at + KNOCK_AFTER)
        return false;
    /* The answer may lie in our own socket. */
    if (udp_has_backlog(now) && now < heard_at + BACKLOG_PATIENCE)
        return true;
    return udp_find(&path->destination) && knock_is_unanswered(qpn_slot(dest_qp), now);
}

unsigned link_receive(uint64_t now)
{
    if (stage_is_on())
        stage_release(now);
    return shm_receive(now) + udp_receive(now);
}

int link_prepare_sleep(struct pollfd fds[LINK_MAX_DESCRIPTORS], bool listening, uint64_t until)
{
    if (!shm_prepare_sleep(listening))
        return -1;
    fds[0] = (struct pollfd){.fd = shm_descriptor(), .events = POLLIN};
    return 1 + udp_list_descriptors(fds + 1, listening ? NEVER : until);
}

void link_wake(const struct pollfd *fds, int count, uint64_t now)
{
    if (count <= 0)
        return;
    shm_wake(fds[0].revents);
    udp_wake(fds + 1, count - 1, now);
}

void link_before_fork(void)
{
    stage_before_fork();
    shm_before_fork();
}

void link_after_fork(bool in_child)
{
    shm_after_fork(in_child);
    stage_after_fork(in_child);
    if (!in_child)
        return;
    udp_forget_sockets();
    udp_forget_batches();
    counters_clear();
}
