/* Connection manager events that are not acknowledged, and waits that only look like a mistake. */
#include <arpa/inet.h>
#include <malloc.h>
#include <rdma/rdma_cma.h>
#include <semaphore.h>
#include <time.h>

#include "mistakes.h"

enum { RDMA_PORT = 7000 };

static struct sockaddr *address_of(const char *text)
{
    static struct sockaddr_in address;

    address = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(RDMA_PORT)};
    CHECK(inet_pton(AF_INET, text, &address.sin_addr) == 1);
    return (struct sockaddr *)&address;
}

static struct rdma_cm_event *take_event(struct rdma_cm_id *id)
{
    struct rdma_cm_event *event;
    CHECK_OK(rdma_get_cm_event(id->channel, &event));
    return event;
}

/* The ID has one event waiting. */
static struct rdma_cm_id *resolving_id(enum rdma_port_space space)
{
    struct rdma_cm_id *id;
    CHECK_OK(rdma_create_id(MUST(rdma_create_event_channel()), &id, NULL, space));
    CHECK_OK(rdma_resolve_addr(id, NULL, address_of("127.0.0.1"), 1000));
    return id;
}

static void destroy_unacknowledged(struct end *end)
{
    struct rdma_cm_id *id = resolving_id(RDMA_PS_TCP);
    CHECK_OK(rdma_ack_cm_event(take_event(id)));
    CHECK_OK(rdma_resolve_route(id, 1000));
    take_event(id);
    rdma_destroy_id(id);
}

static void migrate_unacknowledged(struct end *end)
{
    struct rdma_cm_id *id = resolving_id(RDMA_PS_TCP);
    take_event(id);
    rdma_migrate_id(id, MUST(rdma_create_event_channel()));
}

static void leave_unacknowledged(struct end *end)
{
    struct rdma_cm_id *id = resolving_id(RDMA_PS_UDP);
    CHECK_OK(rdma_ack_cm_event(take_event(id)));
    CHECK_OK(rdma_join_multicast(id, address_of("239.1.2.3"), NULL));
    take_event(id);
    rdma_leave_multicast(id, address_of("239.1.2.3"));
}

/* Correct: after the call the thread waits for longer than the warning takes, in the memory that the ID had. */
static void wait_after_destroy(struct end *end)
{
    struct rdma_cm_id *id = resolving_id(RDMA_PS_TCP);
    struct rdma_event_channel *channel = id->channel;
    size_t size = malloc_usable_size(id);
    struct timespec limit;

    CHECK_OK(rdma_ack_cm_event(take_event(id)));
    CHECK_OK(rdma_destroy_id(id));
    sem_t *semaphore = MUST(malloc(size));
    CHECK_OK(sem_init(semaphore, 0, 0));
    CHECK_OK(clock_gettime(CLOCK_REALTIME, &limit));
    limit.tv_sec += 3;
    CHECK(sem_timedwait(semaphore, &limit) != 0);
    free(semaphore);
    rdma_destroy_event_channel(channel);
}

/* Correct: a listener takes longer to answer than the warning about an unanswered connect takes. */
static void answer_slowly(enum rdma_port_space space)
{
    struct rdma_cm_id *id = resolving_id(space), *listener;

    CHECK_OK(rdma_create_id(MUST(rdma_create_event_channel()), &listener, NULL, space));
    CHECK_OK(rdma_bind_addr(listener, address_of("127.0.0.1")));
    CHECK_OK(rdma_listen(listener, 1));
    CHECK_OK(rdma_ack_cm_event(take_event(id)));
    CHECK_OK(rdma_resolve_route(id, 1000));
    CHECK_OK(rdma_ack_cm_event(take_event(id)));
    CHECK_OK(rdma_connect(id, &(struct rdma_conn_param){.qp_num = 5}));
    CHECK(!readable_within(id->channel->fd, 2500));

    struct rdma_cm_event *request = take_event(listener);
    CHECK_OK(rdma_reject(request->id, NULL, 0));
    CHECK_OK(rdma_ack_cm_event(request));
    CHECK_OK(rdma_ack_cm_event(take_event(id)));
}

static void slow_listener(struct end *end)
{
    answer_slowly(RDMA_PS_TCP);
}

static void slow_datagram_listener(struct end *end)
{
    answer_slowly(RDMA_PS_UDP);
}

const struct mistake cm_event_mistakes[] = {
    {"destroy-unacknowledged-id", destroy_unacknowledged, IBV_QPT_RC, true},
    {"migrate-unacknowledged-id", migrate_unacknowledged, IBV_QPT_RC, true},
    {"leave-unacknowledged-group", leave_unacknowledged, IBV_QPT_RC, true},
    {"wait-after-destroy", wait_after_destroy, IBV_QPT_RC, true},
    {"slow-listener", slow_listener, IBV_QPT_RC, true},
    {"slow-datagram-listener", slow_datagram_listener, IBV_QPT_RC, true},
    {0},
};
