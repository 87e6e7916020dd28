/*
 * connections CASE                        one of the checks in connections/cases.c
 * connections serve ADDRESS PORT          accepts until killed, unless the private data says "reject"
 * connections ignore ADDRESS PORT         listens until killed, and reads no event
 * connections hoard ADDRESS 0             binds free ports until that fails, and keeps them until killed
 * connections hold|reject ADDRESS PORT    connects once, and waits to be disconnected or rejected
 * connections cycle ADDRESS PORT COUNT    connects and disconnects
 * connections crowd ADDRESS PORT COUNT    makes that many connections, and never answers their disconnects
 *
 * Each prints a line for every step, for the test to wait for.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "connections/common.h"

static void answer_request(const struct received *request)
{
    struct rdma_cm_id *id = request->event.id;

    if (strcmp(request->data, "reject") == 0) {
        CHECK_OK(rdma_reject(id, "no thanks", sizeof "no thanks"));
        id_free(id);
        return;
    }
    id_add_qp(id);
    /* The client may have died since it asked. */
    if (rdma_accept(id, &(struct rdma_conn_param){.private_data = "welcome", .private_data_len = sizeof "welcome"}))
        id_free(id);
}

static void serve(struct rdma_event_channel *channel, const char *address, int port)
{
    listener_new(channel, address, port, 16);
    puts("listening");
    for (;;) {
        struct received received = next_cm_event(channel);
        puts(rdma_event_str(received.event.event));
        if (received.event.event == RDMA_CM_EVENT_CONNECT_REQUEST)
            answer_request(&received);
        else if (received.event.event != RDMA_CM_EVENT_ESTABLISHED)
            id_free(received.event.id);
    }
}

static void ignore(struct rdma_event_channel *channel, const char *address, int port)
{
    listener_new(channel, address, port, 16);
    puts("listening");
    for (;;)
        pause();
}

static void hoard(struct rdma_event_channel *channel, const char *address)
{
    int count = 0;
    while (rdma_bind_addr(id_new(channel, RDMA_PS_TCP), address_of(address, 0)) == 0)
        count++;
    printf("%d ports, then refused: %m\n", count);
    for (;;)
        pause();
}

static void crowd(struct rdma_event_channel *channel, const char *address, int port, int count)
{
    for (int i = 0; i < count; i++) {
        struct rdma_cm_id *id = id_new(channel, RDMA_PS_TCP);
        id_resolve(id, address, port);
        id_add_qp(id);
        CHECK_OK(rdma_connect(id, &(struct rdma_conn_param){0}));
        EXPECT_EVENT(channel, ESTABLISHED, 0);
    }
    puts("all connected");
    for (int i = 0; i < count; i++)
        EXPECT_EVENT(channel, DISCONNECTED, 0);
    puts("all disconnected");
    for (;;)
        pause();
}

static void run_client(struct rdma_event_channel *channel, const char *mode, const char *address, int port)
{
    struct rdma_cm_id *id = id_new(channel, RDMA_PS_TCP);

    id_resolve(id, address, port);
    id_add_qp(id);
    CHECK_OK(rdma_connect(id, &(struct rdma_conn_param){.private_data = mode, .private_data_len = strlen(mode)}));
    struct received answer = next_cm_event(channel);
    printf("%s %d %s\n", rdma_event_str(answer.event.event), answer.event.status, answer.data);
    if (answer.event.event == RDMA_CM_EVENT_ESTABLISHED) {
        if (strcmp(mode, "cycle") == 0)
            CHECK_OK(rdma_disconnect(id));
        puts(rdma_event_str(EXPECT_EVENT(channel, DISCONNECTED, 0).event.event));
    }
    id_free(id);
}

int main(int argc, char **argv)
{
    setlinebuf(stdout);
    if (argc == 2 && run_case(argv[1]))
        return 0;
    if (argc < 4)
        FAIL("usage: see the top of this file");

    struct rdma_event_channel *channel = MUST(rdma_create_event_channel());
    if (strcmp(argv[1], "serve") == 0)
        serve(channel, argv[2], atoi(argv[3]));
    if (strcmp(argv[1], "ignore") == 0)
        ignore(channel, argv[2], atoi(argv[3]));
    if (strcmp(argv[1], "hoard") == 0)
        hoard(channel, argv[2]);
    if (strcmp(argv[1], "crowd") == 0 && argc > 4)
        crowd(channel, argv[2], atoi(argv[3]), atoi(argv[4]));
    for (int count = argc > 4 ? atoi(argv[4]) : 1; count > 0; count--)
        run_client(channel, argv[1], argv[2], atoi(argv[3]));
    rdma_destroy_event_channel(channel);
    return 0;
}
