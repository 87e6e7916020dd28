#include "preload/libfabric_port.h"

#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>
#include <stdatomic.h>
#include <string.h>

#include "os/control.h"
#include "os/log.h"
#include "ucma/rdma_cm.h"

struct command {
    struct rdma_ucm_cmd_hdr header;
    union {
        struct rdma_ucm_bind_ip bind_ip;
        struct rdma_ucm_bind bind;
        struct rdma_ucm_listen listen;
        struct rdma_ucm_destroy_id destroy;
    };
};

/* The control lock covers all but `enabled`. */
static struct {
    atomic_bool enabled;
    in_port_t port; /* that was bound and has had no listener yet, or 0 */
    bool is_bound;  /* `id` has it now */
    uint32_t id;
} wanted;

void libfabric_port_enable(void)
{
    wanted.enabled = true;
}

/* The port's place in an address whose port libfabric forgets, or NULL. */
static in_port_t *loopback_port(void *address)
{
    struct sockaddr_in *ipv4 = address;
    struct sockaddr_in6 *ipv6 = address;
    if (ipv4->sin_family == AF_INET && ipv4->sin_addr.s_addr == htonl(INADDR_LOOPBACK))
        return &ipv4->sin_port;
    if (ipv6->sin6_family == AF_INET6 && IN6_IS_ADDR_LOOPBACK(&ipv6->sin6_addr))
        return &ipv6->sin6_port;
    return NULL;
}

static ssize_t bind_id(int fd, struct command *command, size_t size, uint32_t id, void *address)
{
    in_port_t *port = loopback_port(address);
    if (!port)
        return rdma_cm_write(fd, command, size);

    CONTROL_SCOPE();
    if (!*port && !wanted.is_bound) {
        *port = wanted.port;
        wanted.port = 0;
    }
    ssize_t result = rdma_cm_write(fd, command, size);
    if (result < 0 || !*port)
        return result;
    if (wanted.port && wanted.port != *port && !wanted.is_bound)
        log_print(LOG_WARN,
                  "libfabric forgets the port of a loopback address, and only the last one asked for can be restored: "
                  "%u, not %u; listen on each port before asking for the next, or use 127.0.0.2",
                  ntohs(*port), ntohs(wanted.port));
    wanted.port = *port;
    wanted.is_bound = true;
    wanted.id = id;
    return result;
}

static void release(uint32_t id, bool has_listened)
{
    CONTROL_SCOPE();
    if (!wanted.is_bound || wanted.id != id)
        return;
    wanted.is_bound = false;
    if (has_listened)
        wanted.port = 0;
}

ssize_t libfabric_port_write(int fd, const void *data, size_t size)
{
    struct command command = {0};
    if (!wanted.enabled || size > sizeof command)
        return rdma_cm_write(fd, data, size);
    memcpy(&command, data, size);

    if (command.header.cmd == RDMA_USER_CM_CMD_BIND_IP)
        return bind_id(fd, &command, size, command.bind_ip.id, &command.bind_ip.addr);
    if (command.header.cmd == RDMA_USER_CM_CMD_BIND)
        return bind_id(fd, &command, size, command.bind.id, &command.bind.addr);
    /* Before the ID goes, because another thread may get its number at once. */
    if (command.header.cmd == RDMA_USER_CM_CMD_DESTROY_ID)
        release(command.destroy.id, false);
    if (command.header.cmd == RDMA_USER_CM_CMD_LISTEN)
        release(command.listen.id, true);
    return rdma_cm_write(fd, data, size);
}
