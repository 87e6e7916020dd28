#include "link/fault/host.h"

#include <netdb.h>
#include <stdio.h>

#include "os/netdev.h"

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
