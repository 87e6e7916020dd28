#include "broker/requests.h"

#include <errno.h>
#include <unistd.h>

#include "broker/bindings.h"
#include "broker/group.h"
#include "broker/orphans.h"
#include "broker/reservation.h"
#include "broker/slots.h"
#include "fabric/local.h"
#include "fabric/trust.h"
#include "os/clock.h"
#include "os/descriptor.h"

static int answer_first_request(struct client *client, struct broker_message *message, int *given)
{
    /* Every client can read the others' packets, so all must have agreed to the same group. */
    client->is_refused = message->group != trust_group() + 1;
    if (client->is_refused)
        return BROKER_OTHER_GROUP;
    client->checks_icrc = message->checks_icrc;
    if (message->request == BROKER_SYNC)
        return 0;
    if (message->request == BROKER_REJOIN)
        return slot_reclaim(client, message->slot);
    if (message->request != BROKER_JOIN)
        return EINVAL;
    int error = slots_recovering() ? EAGAIN : slot_allocate(client, given);
    message->slot = client->slot;
    return error;
}

static int answer_from_group(const struct client *client, const struct broker_message *message, int *given)
{
    if (slots_recovering())
        return EAGAIN;
    struct group *group = group_join(&message->address, client->slot, -1);
    if (!group)
        return errno == EADDRINUSE && slots_any_not_rejoined() ? EBUSY : errno;
    *given = message->request == BROKER_GET_STORE ? dup(group->store) : group_socket(group, client->slot);
    return *given < 0 ? errno : 0;
}

static int bind_port(struct client *client, struct cm_binding *binding)
{
    bool is_new = slot_is_restored(client->slot);

    if (is_new && slots_recovering())
        return EAGAIN;
    if (is_new && slots_listener_not_rejoined(binding->space, binding->port))
        return EADDRINUSE;
    return binding_set(client, binding);
}

/* Returns an errno for the reply, and may set `given` to a descriptor that goes with it. */
static int answer(struct client *client, struct broker_message *message, int *given)
{
    if (!client->slot)
        return answer_first_request(client, message, given);
    switch (message->request) {
    case BROKER_OPEN_CHANNEL:
        return client_open_channel(client, given);
    case BROKER_GET_STORE:
    case BROKER_GET_SOCKET:
        return answer_from_group(client, message, given);
    case BROKER_BIND:
        return bind_port(client, &message->binding);
    case BROKER_SYNC:
        groups_pass_on();
        return 0;
    default:
        return EINVAL;
    }
}

static void reply(struct client *client, struct broker_message *message)
{
    int given = -1;
    message->error = answer(client, message, &given);
    int error = local_send(client->connection.fd, message, sizeof *message, message->error ? -1 : given);
    descriptor_close(given);
    if (error != ETOOMANYREFS)
        return;
    message->error = error;
    local_send(client->connection.fd, message, sizeof *message, -1);
}

static void serve_unanswered(struct client *client, struct broker_message *message)
{
    if (message->request == BROKER_RESTORED)
        slot_restored(client->slot, clock_now());
    else if (message->request == BROKER_UNBIND)
        binding_drop(client, message->binding.handle);
    else if (message->request == BROKER_SET_RECORD)
        orphans_set_record(client, &message->record);
}

void request_serve(struct client *client, struct broker_message *message, int passed)
{
    if (client->slot && message->request == BROKER_RESTORE_STORE) {
        group_join(&message->address, client->slot, passed);
        return;
    }
    if (message->request == BROKER_KEEP_CAPTURE) {
        descriptor_close(client->capture);
        client->capture = passed;
        return;
    }
    if (message->request == BROKER_KEEP_ACKS) {
        descriptor_close(client->acks);
        client->acks = passed;
        return;
    }
    if (message->request == BROKER_RESERVE) {
        reservation_add(passed);
        return;
    }
    descriptor_close(passed);
    if (message->request <= BROKER_SYNC)
        reply(client, message);
    else if (client->slot)
        serve_unanswered(client, message);
}
