/*
 * Puts data into a peer's memory with UCX, gets it back and checks it, while a command of your choice breaks something.
 * It needs UCX 1.22, whose endpoints can move to another device when one fails.
 *
 *   cc -o failover failover.c -lucp -lucs
 *   ./failover                    the server, which runs until it is ended
 *   ./failover SERVER COMMAND     the client, which runs COMMAND halfway
 */
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define PORT "7472"

enum { SIZE = 4 << 20, ROUNDS = 10, CONNECT_TRIES = 3000 };

/* What the server tells the client. */
struct greeting {
    char worker[4096], key[1024];
    uint64_t address;
};

static ucp_context_h context;
static ucp_worker_h worker;

static void require(int condition, const char *what)
{
    if (condition)
        return;
    fprintf(stderr, "failover: cannot %s\n", what);
    exit(EXIT_FAILURE);
}

static void await(ucs_status_ptr_t request, const char *what)
{
    ucs_status_t status = UCS_PTR_STATUS(request);

    if (UCS_PTR_IS_PTR(request)) {
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
            ucp_worker_progress(worker);
        ucp_request_free(request);
    }
    require(status == UCS_OK, what);
}

/* The client keeps trying, so the two may start together. */
static int meet(const char *server)
{
    struct addrinfo *at, wanted = {.ai_flags = AI_PASSIVE, .ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
    require(getaddrinfo(server, PORT, &wanted, &at) == 0, "find the server");
    int fd = socket(AF_INET, SOCK_STREAM, 0);

    if (!server) {
        require(bind(fd, at->ai_addr, at->ai_addrlen) == 0 && listen(fd, 1) == 0, "listen");
        return accept(fd, NULL, NULL);
    }
    for (int tries = 0; connect(fd, at->ai_addr, at->ai_addrlen) < 0; usleep(10000))
        require(++tries < CONNECT_TRIES, "reach the server");
    return fd;
}

static void serve(void)
{
    static uint8_t memory[SIZE];
    ucp_mem_map_params_t region = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                   .address = memory,
                                   .length = sizeof memory};
    struct greeting greeting = {.address = (uintptr_t)memory};
    ucp_mem_h handle;
    ucp_address_t *address;
    void *key;
    size_t size;

    require(ucp_worker_get_address(worker, &address, &size) == UCS_OK && size <= sizeof greeting.worker, "be found");
    memcpy(greeting.worker, address, size);
    require(ucp_mem_map(context, &region, &handle) == UCS_OK && ucp_rkey_pack(context, handle, &key, &size) == UCS_OK &&
                size <= sizeof greeting.key,
            "register memory");
    memcpy(greeting.key, key, size);
    require(write(meet(NULL), &greeting, sizeof greeting) == sizeof greeting, "greet the client");
    for (;;)
        ucp_worker_progress(worker);
}

static void give_up(void *unused, ucp_ep_h endpoint, ucs_status_t status)
{
    require(0, "reach the server by any device");
}

static void visit(const char *server, const char *command)
{
    static uint8_t sent[SIZE], returned[SIZE];
    const ucp_request_param_t plain = {0};
    struct greeting greeting;
    ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                          UCP_EP_PARAM_FIELD_ERR_HANDLER,
                            .address = (ucp_address_t *)greeting.worker,
                            .err_mode = UCP_ERR_HANDLING_MODE_FAILOVER,
                            .err_handler.cb = give_up};
    ucp_ep_h endpoint;
    ucp_rkey_h key;

    require(recv(meet(server), &greeting, sizeof greeting, MSG_WAITALL) == sizeof greeting, "hear the server");
    require(ucp_ep_create(worker, &peer, &endpoint) == UCS_OK &&
                ucp_ep_rkey_unpack(endpoint, greeting.key, &key) == UCS_OK,
            "connect");
    for (int round = 0; round < ROUNDS; round++) {
        for (size_t at = 0; at < SIZE; at++)
            sent[at] = (uint8_t)(at % 251 + round);
        ucs_status_ptr_t put = ucp_put_nbx(endpoint, sent, SIZE, greeting.address, key, &plain);
        if (round == ROUNDS / 2)
            require(system(command) == 0, "run the command");
        await(put, "put");
        await(ucp_ep_flush_nbx(endpoint, &plain), "flush");
        await(ucp_get_nbx(endpoint, returned, SIZE, greeting.address, key, &plain), "get");
        require(memcmp(sent, returned, SIZE) == 0, "get back what was put");
    }
    printf("%d rounds of %d bytes came back intact\n", ROUNDS, SIZE);
}

int main(int argc, char **argv)
{
    const ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};

    require(argc == 1 || argc == 3, "use these arguments; give none, or a server and a command");
    require(ucp_init(&features, NULL, &context) == UCS_OK &&
                ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) == UCS_OK,
            "start UCX");
    if (argc == 1)
        serve();
    else
        visit(argv[1], argv[2]);
    return EXIT_SUCCESS;
}
