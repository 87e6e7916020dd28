/* The code that is common to all links, with links that only count. */
#include "link/link.h"
#include "script.h"

struct fake_link {
    struct link link;
    struct link_channel channel;
    bool connected;
    unsigned sent, flushed_queues;
};

static const struct packet packet = {.opcode = OPCODE_SEND_ONLY, .dest_qp = PEER_QP};
static const struct span no_payload;

static struct fake_link *fake_of(struct link *link)
{
    return CONTAINER_OF(link, struct fake_link, link);
}

static struct link_channel *find_channel(struct link *link, const struct path *path, uint8_t slot)
{
    return link_find_port(link->links, &path->source) ? &fake_of(link)->channel : NULL;
}

static bool is_connected(const struct link_channel *channel)
{
    return fake_of(channel->link)->connected;
}

static uint32_t capacity(const struct link_channel *channel)
{
    return channel->link->ops->shared ? 2000 : 1000;
}

static int count_run(struct link_channel *channel, struct link_route *route, const struct path *path,
                     const struct packet *run, const struct span *payload)
{
    if (!is_connected(channel))
        return LINK_NOT_CONNECTED;
    fake_of(channel->link)->sent++;
    if (channel->link->ops->flush)
        link_note_unflushed(route->links, route->tx_queue);
    return (int)packet_count(run);
}

static bool flush(struct link *link, unsigned tx_queues, const struct timespec *limit)
{
    fake_of(link)->flushed_queues |= tx_queues;
    return true;
}

static const struct link_ops shared_ops = {.shared = true,
                                           .find_channel = find_channel,
                                           .is_connected = is_connected,
                                           .capacity = capacity,
                                           .send = count_run};
static const struct link_ops batching_ops = {
    .find_channel = find_channel, .capacity = capacity, .send = count_run, .flush = flush};

struct end {
    struct links links;
    struct fake_link shared, batching;
    struct port port;
    struct path path;
    struct link_route route;
};

static struct end ends[2];

static void add_fake(struct links *links, struct fake_link *fake, const struct link_ops *ops, bool connected)
{
    *fake = (struct fake_link){.channel = {&fake->link}, .connected = connected};
    links_add(links, &fake->link, ops);
}

static struct end *open_end(unsigned index, uint8_t tx_queue)
{
    struct end *end = &ends[index];

    links_init(&end->links, NULL);
    add_fake(&end->links, &end->shared, &shared_ops, false);
    add_fake(&end->links, &end->batching, &batching_ops, true);
    end->path = host_path(LINK_ROCE, false, 1, 2);
    end->route = (struct link_route){.tx_queue = tx_queue};
    assert_false(link_find_route(&end->links, &end->route, &end->path, PEER_QP));
    assert_int_equal(link_add_address(&end->links, &end->port, &end->path.source, 0), 0);
    assert_true(link_find_route(&end->links, &end->route, &end->path, PEER_QP));
    return end;
}

static void send_one(struct end *end)
{
    assert_int_equal(link_send(&end->route, &end->path, &packet, &no_payload), 1);
}

static void packets_take_the_first_link_that_is_connected(void **state)
{
    struct end *end = open_end(0, 0);

    end->shared.connected = true;
    send_one(end);
    assert_true(end->shared.sent == 1 && end->batching.sent == 0);
    assert_true(link_is_shared(&end->route));
    assert_int_equal(link_capacity(&end->route), 2000);

    end->shared.connected = false;
    send_one(end);
    assert_true(end->shared.sent == 1 && end->batching.sent == 1);
    assert_true(link_is_local(&end->route) && !link_is_shared(&end->route));
    assert_int_equal(link_capacity(&end->route), 1000);
    link_flush(&end->links);
}

static void one_thread_has_unflushed_packets_in_two_workers(void **state)
{
    for (unsigned first = 0; first < 2; first++) {
        send_one(open_end(0, 3));
        send_one(open_end(1, 5));
        struct end *early = &ends[first], *late = &ends[1 - first];

        link_flush(&early->links);
        assert_int_equal(early->batching.flushed_queues, 1U << early->route.tx_queue);
        assert_int_equal(late->batching.flushed_queues, 0);
        assert_true(!link_has_unflushed(&early->links) && link_has_unflushed(&late->links));
        link_flush(&late->links);
        assert_int_equal(late->batching.flushed_queues, 1U << late->route.tx_queue);
        assert_false(link_has_unflushed(&late->links));
    }
}

static void a_copied_route_keeps_its_own_qp(void **state)
{
    struct end *end = open_end(0, 1);
    struct link_route route = {.position = 64, .tx_queue = 2, .qp_number = 3, .qp_ordinal = 4, .draws.generation = 5};

    link_copy_route(&route, &end->route);
    assert_ptr_equal(link_current_channel(&route), &end->batching.channel);
    assert_true(route.tx_queue == 2 && route.qp_number == 3 && route.qp_ordinal == 4);
    assert_true(route.position == 0 && route.draws.generation == 0);
}

static void a_forked_child_has_no_link_and_sends_nothing_of_its_parent(void **state)
{
    struct end *end = open_end(0, 0);
    struct pollfd fds[LINK_MAX_DESCRIPTORS];

    send_one(end);
    links_before_fork(&end->links);
    links_after_fork(&end->links, true);
    link_flush(&end->links);
    assert_false(link_flush_all(&end->links, NULL));
    assert_int_equal(end->batching.flushed_queues, 0);
    assert_null(link_find_port(&end->links, &end->path.source));
    assert_false(link_find_route(&end->links, &end->route, &end->path, PEER_QP));
    assert_int_equal(link_receive(&end->links, 0), 0);
    assert_int_equal(link_prepare_sleep(&end->links, fds, true, NEVER), 1);
    assert_int_equal(fds[0].fd, -1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(packets_take_the_first_link_that_is_connected),
                                       cmocka_unit_test(one_thread_has_unflushed_packets_in_two_workers),
                                       cmocka_unit_test(a_copied_route_keeps_its_own_qp),
                                       cmocka_unit_test(a_forked_child_has_no_link_and_sends_nothing_of_its_parent)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
