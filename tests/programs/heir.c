/*
 * heir query|use: opens the device while its port is down, and forks. The child prints "ready", and waits for the end
 * of its input, by when the test has brought the port up. Then it queries the port, or uses it.
 */
#include <sched.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/verbs.h"

static void check_active(const struct adapter *adapter)
{
    struct ibv_port_attr port;
    CHECK_OK(ibv_query_port(adapter->context, 1, &port));
    CHECK_EQUAL(port.state, IBV_PORT_ACTIVE);
    /* This fails if the query has started a thread. */
    CHECK(unshare(CLONE_THREAD) == 0 || errno == EPERM);
}

static void write_to_self(const struct adapter *adapter)
{
    struct ibv_qp *qp = looped_qp_new(adapter);

    CHECK_OK(post_request(qp, make_request(IBV_WR_RDMA_WRITE, 1, &(struct ibv_sge){0}, 0, 0)));
    EXPECT_COMPLETION(qp->send_cq, 1, IBV_WC_SUCCESS);
}

int main(int argc, char **argv)
{
    struct adapter adapter = adapter_open(0);
    int status;

    CHECK_EQUAL(argc, 2);
    CHECK_EQUAL(adapter.port.state, IBV_PORT_DOWN);
    if (fork()) {
        CHECK(wait(&status) > 0);
        return status != 0;
    }
    puts("ready");
    fflush(stdout);
    CHECK_EQUAL(getchar(), EOF);
    (strcmp(argv[1], "query") == 0 ? check_active : write_to_self)(&adapter);
    CHECK_EQUAL(next_event(adapter.context).event_type, IBV_EVENT_PORT_ACTIVE);
    return 0;
}
