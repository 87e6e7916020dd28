#include "link/fault/host.h"

#include <netdb.h>
#include <stdio.h>

#include "os/lab_state.h"
#include "os/netdev.h"
#include "os/sys.h"

/* A lab's host2 is an address on the first rail, but as a peer it stands for the whole host, unlike host2-rail0. */
static void add_other_rails(struct fault_peer *peer)
{
    unsigned host, rail;

    if (peer->count != 1 || strchr(peer->host, '-') || !lab_locate(&peer->addresses[0], &host, &rail))
        return;
    int state = lab_open_state();
    if (state < 0)
        return;
    sys_close(state);
    for (; peer->count < LAB_MAX_RAILS; peer->count++)
        peer->addresses[peer->count] = gid_from_ipv4(&(uint32_t){htonl(LAB_SUBNET << 16 | peer->count << 8 | host)});
}

static bool resolve(struct fault_peer *peer, struct fault_error *error)
{
    struct addrinfo *found;
    int failure = getaddrinfo(peer->host, NULL, &(struct addrinfo){.ai_socktype = SOCK_DGRAM}, &found);

    if (failure) {
        snprintf(error->text, sizeof error->text, "peer=%s: %s", peer->host, gai_strerror(failure));
        return false;
    }
    const struct addrinfo *entry = found;
    for (; entry && peer->count < MAX_PEER_ADDRESSES; entry = entry->ai_next)
        gid_from_sockaddr(&peer->addresses[peer->count++], entry->ai_addr);
    bool has_room = !entry;
    freeaddrinfo(found);
    add_other_rails(peer);
    if (!has_room)
        snprintf(error->text, sizeof error->text, "peer=%s: it has more than %d addresses; give one, or a subnet",
                 peer->host, MAX_PEER_ADDRESSES);
    return has_room;
}

bool fault_spec_resolve(struct fault_spec *spec, struct fault_error *error)
{
    struct fault_target *target;

    for (unsigned i = 0; (target = fault_spec_target(spec, i)); i++)
        if (target->peer.host[0] && !resolve(&target->peer, error))
            return false;
    return true;
}
