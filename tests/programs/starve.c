/*
 * starve memory|kernel|descriptors: goes through the life of a connection many times, each in a new process in which a
 * later allocation fails, or a later mapping, thread or other kernel object, or one more descriptor is free. A call may
 * fail, but with an errno, and a second try must succeed.
 */
#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "starve/shortage.h"
#include "support/verbs.h"

enum { SIZE = 20000, DESCRIPTORS = 128, PORT = 7000 };

static const char *failed_call;

/* Ends the attempt if the condition is false. What it has made so far stays. */
#define NEED(condition)                                                                                                \
    do {                                                                                                               \
        errno = 0;                                                                                                     \
        if (!(condition)) {                                                                                            \
            failed_call = #condition;                                                                                  \
            return false;                                                                                              \
        }                                                                                                              \
    } while (0)

struct side {
    struct rdma_event_channel *channel;
    struct rdma_cm_id *id;
    struct ibv_comp_channel *completions;
    struct ibv_cq *cq;
    struct ibv_srq *srq;
    struct ibv_mr *mr;
};

static bool await(struct side *side, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;

    NEED(!rdma_get_cm_event(side->channel, &event));
    bool expected = event->event == type;
    int status = event->status;
    if (type == RDMA_CM_EVENT_CONNECT_REQUEST)
        side->id = event->id;
    rdma_ack_cm_event(event);
    NEED((errno = abs(status), expected));
    return true;
}

static bool furnish(struct side *side)
{
    /* For both sides of both attempts. Mapping it here could meet the shortage. */
    static uint8_t memories[4][SIZE];
    static size_t used;
    struct ibv_pd *pd = side->id->pd;

    NEED(side->completions = ibv_create_comp_channel(pd->context));
    NEED(side->cq = ibv_create_cq(pd->context, 4, NULL, side->completions, 0));
    NEED(!(errno = ibv_resize_cq(side->cq, 64)));
    NEED(side->srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {4, 1, 0}}));
    NEED(side->mr = ibv_reg_mr(pd, memories[used++], SIZE, FULL_ACCESS));
    struct ibv_qp_init_attr init = {NULL, side->cq, side->cq, side->srq, {4, 0, 1, 0, 0}, IBV_QPT_RC, 0};
    NEED(!rdma_create_qp(side->id, pd, &init));
    return true;
}

static void dismantle(struct side *side)
{
    rdma_destroy_qp(side->id);
    CHECK_OK(ibv_destroy_srq(side->srq));
    CHECK_OK(ibv_destroy_cq(side->cq));
    CHECK_OK(ibv_destroy_comp_channel(side->completions));
    CHECK_OK(ibv_dereg_mr(side->mr));
}

static void send_message(const struct side *from, const struct side *to)
{
    struct ibv_sge source = region_sge(from->mr, 0, SIZE);

    pattern_fill(from->mr->addr, SIZE, 1);
    CHECK_OK(post_srq_receive(to->srq, 1, region_sge(to->mr, 0, SIZE)));
    CHECK_OK(post_request(from->id->qp, make_request(IBV_WR_SEND, 2, &source, 0, 0)));
    EXPECT_COMPLETION(from->cq, 2, IBV_WC_SUCCESS);
    EXPECT_COMPLETION(to->cq, 1, IBV_WC_SUCCESS);
    CHECK_PATTERN(to->mr->addr, SIZE, 1);
}

static bool use_connection(uint16_t port)
{
    struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    struct rdma_conn_param parameters = {.retry_count = 7, .rnr_retry_count = 7};
    struct side server, client;
    struct rdma_cm_id *listener;

    NEED(server.channel = rdma_create_event_channel());
    NEED(client.channel = rdma_create_event_channel());
    NEED(!rdma_create_id(server.channel, &listener, NULL, RDMA_PS_TCP));
    NEED(!rdma_bind_addr(listener, (struct sockaddr *)&address));
    NEED(!rdma_listen(listener, 1));
    NEED(!rdma_create_id(client.channel, &client.id, NULL, RDMA_PS_TCP));
    NEED(!rdma_resolve_addr(client.id, NULL, (struct sockaddr *)&address, 2000));
    if (!await(&client, RDMA_CM_EVENT_ADDR_RESOLVED))
        return false;
    NEED(!rdma_resolve_route(client.id, 2000));
    if (!await(&client, RDMA_CM_EVENT_ROUTE_RESOLVED) || !furnish(&client))
        return false;
    NEED(!rdma_connect(client.id, &parameters));
    /* A request that the listener has no memory for is rejected or sent again. */
    struct pollfd channels[] = {{server.channel->fd, POLLIN, 0}, {client.channel->fd, POLLIN, 0}};
    CHECK(poll(channels, 2, TIMEOUT_SECONDS * 1000) > 0);
    if (!await(channels[0].revents ? &server : &client, RDMA_CM_EVENT_CONNECT_REQUEST) || !furnish(&server))
        return false;
    NEED(!rdma_accept(server.id, &parameters));
    if (!await(&client, RDMA_CM_EVENT_ESTABLISHED) || !await(&server, RDMA_CM_EVENT_ESTABLISHED))
        return false;
    send_message(&client, &server);
    NEED(!rdma_disconnect(client.id));
    if (!await(&server, RDMA_CM_EVENT_DISCONNECTED))
        return false;
    dismantle(&client);
    dismantle(&server);
    return true;
}

static bool use_other_objects(void)
{
    struct ibv_device **devices;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_ah_attr address = {.is_global = 1, .port_num = 1};

    NEED(devices = ibv_get_device_list(NULL));
    NEED(devices[0] || (errno = ENODEV, false));
    NEED(context = ibv_open_device(devices[0]));
    NEED(pd = ibv_alloc_pd(context));
    NEED(!ibv_query_gid(context, 1, 0, &address.grh.dgid));
    NEED(ibv_create_ah(pd, &address));
    NEED(ibv_alloc_mw(pd, IBV_MW_TYPE_2));
    NEED(ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){.length = 64}));
    NEED(ibv_open_xrcd(context,
                       &(struct ibv_xrcd_init_attr){IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT}));
    NEED(cq = ibv_create_cq(context, 1, NULL, NULL, 0));
    NEED(qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){NULL, cq, cq, NULL, {1, 1, 1, 1, 0}, IBV_QPT_UD, 0}));
    NEED(!(errno = ibv_attach_mcast(qp, &(union ibv_gid){.raw = {[10] = 0xff, 0xff, 239, 1, 1, 1}}, 0)));
    CHECK_OK(ibv_close_device(context));
    ibv_free_device_list(devices);
    return true;
}

static void limit_descriptors(rlim_t count)
{
    struct rlimit limit;
    CHECK_OK(getrlimit(RLIMIT_NOFILE, &limit));
    limit.rlim_cur = count;
    CHECK_OK(setrlimit(RLIMIT_NOFILE, &limit));
}

enum outcome { OUTCOME_MET_SHORTAGE = 0, OUTCOME_HAD_ENOUGH = 10 };

static enum outcome run_short_of(const char *resource, int amount)
{
    uint16_t port = (uint16_t)(PORT + 2 * amount);
    atomic_int *countdown = !strcmp(resource, "memory")   ? &heap_countdown
                            : !strcmp(resource, "kernel") ? &kernel_countdown
                                                          : NULL;

    alarm(TIMEOUT_SECONDS);
    if (countdown) {
        *countdown = amount;
    } else {
        limit_descriptors(DESCRIPTORS);
        while (dup(STDERR_FILENO) >= 0)
            continue;
        for (int i = 1; i < amount; i++)
            close(DESCRIPTORS - i);
    }
    if (use_other_objects() && use_connection(port)) {
        bool had_enough = countdown ? *countdown > 0 : dup(STDERR_FILENO) >= 0;
        return had_enough ? OUTCOME_HAD_ENOUGH : OUTCOME_MET_SHORTAGE;
    }
    if (!errno)
        FAIL("%s failed without an errno", failed_call);
    heap_countdown = kernel_countdown = 0;
    limit_descriptors((rlim_t)2 * DESCRIPTORS);
    const char *first = failed_call;
    if (!use_other_objects() || !use_connection(port + 1))
        FAIL("after %s failed, %s fails for no reason: %m", first, failed_call);
    return OUTCOME_MET_SHORTAGE;
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    for (int amount = 1;; amount++) {
        int status;
        pid_t child = fork();
        if (child == 0)
            exit(run_short_of(argv[1], amount));
        CHECK_EQUAL(waitpid(child, &status, 0), child);
        if (WIFEXITED(status) && WEXITSTATUS(status) == OUTCOME_HAD_ENOUGH)
            return printf("%d rounds\n", amount) < 0;
        if (status)
            FAIL("round %d ended with wait status %#x", amount, status);
    }
}
