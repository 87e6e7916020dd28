#include "broker/bindings.h"

#include <errno.h>
#include <stdlib.h>

#include "base/table.h"
#include "broker/slots.h"
#include "os/sys.h"

struct record {
    struct cm_binding binding;
    struct client *client;
    uint64_t awaited_until; /* 0 before the first request that found it not listening */
    struct table_node by_port, by_handle;
    struct list_node of_client;
};

static struct table ports, handles;

static uint64_t handle_key(const struct client *client, uint32_t handle)
{
    return (uint64_t)client->slot << 32 | handle;
}

static int choose_port(struct cm_binding *binding)
{
    uint32_t start = (uint32_t)sys_random() % EPHEMERAL_PORTS;
    for (uint32_t i = 0; i < EPHEMERAL_PORTS; i++) {
        binding->port = (uint16_t)(FIRST_EPHEMERAL_PORT + (start + i) % EPHEMERAL_PORTS);
        if (!table_find(&ports, cm_service_id(binding->space, binding->port)) &&
            !slots_listener_not_rejoined(binding->space, binding->port))
            return 0;
    }
    return EADDRNOTAVAIL;
}

static int check_port(const struct cm_binding *binding, const struct record *replaced)
{
    TABLE_EACH (struct record, other, &ports, cm_service_id(binding->space, binding->port), by_port) {
        int error = other == replaced ? 0 : cm_binding_conflict(binding, &other->binding);
        /* Whoever has seen a process end may count on its ports being free. */
        if (error && !client_is_gone(other->client))
            return error;
    }
    return 0;
}

static struct record *add_record(struct client *client, uint32_t handle)
{
    struct record *record = calloc(1, sizeof *record);
    if (!record || !client_charge(client)) {
        free(record);
        return NULL;
    }
    record->client = client;
    list_append(&client->bindings, &record->of_client);
    table_insert(&handles, &record->by_handle, handle_key(client, handle));
    return record;
}

int binding_set(struct client *client, struct cm_binding *binding)
{
    struct record *record = TABLE_FIND(&handles, handle_key(client, binding->handle), struct record, by_handle);
    int error = binding->port ? check_port(binding, record) : choose_port(binding);
    if (error)
        return error;
    if (!record && !(record = add_record(client, binding->handle)))
        return ENOMEM;
    record->binding = *binding;
    table_remove(&ports, &record->by_port);
    table_insert(&ports, &record->by_port, cm_service_id(binding->space, binding->port));
    return 0;
}

static void drop_record(struct record *record)
{
    table_remove(&ports, &record->by_port);
    table_remove(&handles, &record->by_handle);
    list_remove(&record->client->bindings, &record->of_client);
    record->client->record_count--;
    free(record);
}

void binding_drop(struct client *client, uint32_t handle)
{
    struct record *record = TABLE_FIND(&handles, handle_key(client, handle), struct record, by_handle);
    if (!record)
        return;
    if (record->binding.flags & BINDING_LISTENING) {
        client->closed.service = cm_service_id(record->binding.space, record->binding.port);
        client->closed.until = 0;
    }
    drop_record(record);
}

void bindings_drop_all(struct client *client)
{
    LIST_EACH (struct record, record, &client->bindings, of_client)
        drop_record(record);
}

struct client *binding_find_listener(uint16_t space, uint16_t port, const struct gid *address, uint32_t *handle)
{
    TABLE_EACH (struct record, record, &ports, cm_service_id(space, port), by_port) {
        if (cm_binding_accepts(&record->binding, address)) {
            *handle = record->binding.handle;
            return record->client;
        }
    }
    return NULL;
}

bool binding_port_is_open(uint16_t space, uint16_t port)
{
    TABLE_EACH (struct record, record, &ports, cm_service_id(space, port), by_port)
        if (record->binding.flags & BINDING_LISTENING)
            return true;
    return false;
}

bool binding_await_listener(uint16_t space, uint16_t port, uint64_t now, uint64_t timeout)
{
    TABLE_EACH (struct record, record, &ports, cm_service_id(space, port), by_port) {
        if (record->binding.flags & BINDING_LISTENING)
            continue;
        if (!record->awaited_until)
            record->awaited_until = now + timeout;
        if (now < record->awaited_until)
            return true;
    }
    return false;
}
