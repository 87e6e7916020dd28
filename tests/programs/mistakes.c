/* `mistakes NAME` makes one classic mistake, or one move that only looks like one. Without a name it lists them. */
#include "mistakes/mistakes.h"

#include <stdio.h>

void end_connect(struct end *end)
{
    qp_raise(end->qp, end->attributes, IBV_QPS_RTS);
    if (end->peer >= 0)
        peer_barrier(end->peer);
}

void end_close(struct end *end)
{
    if (end->qp)
        CHECK_OK(ibv_destroy_qp(end->qp));
    if (end->mr)
        region_free(end->mr);
    CHECK_OK(ibv_destroy_cq(end->cq));
    adapter_close(&end->adapter);
}

static void run(const struct mistake *mistake)
{
    pid_t child = 0;
    struct end end = {.peer = mistake->alone ? -1 : peer_fork(&child)};

    end.is_target = !mistake->alone && child == 0;
    end.adapter = adapter_open(0);
    end.cq = MUST(ibv_create_cq(end.adapter.context, 2 * DEPTH, NULL, NULL, 0));
    end.qp = qp_new(end.adapter.pd, mistake->type, end.cq, DEPTH);
    end.mr = region_new(end.adapter.pd, BUFFER_SIZE, FULL_ACCESS);

    struct qp_address ours = qp_address(&end.adapter, end.qp), theirs = ours;
    if (!mistake->alone) {
        peer_exchange(end.peer, &ours, &theirs, sizeof ours);
        end.remote = peer_share(end.peer, end.mr);
    }
    end.attributes = qp_attributes(&end.adapter, end.qp, &theirs);
    if (mistake->alone)
        end_connect(&end);
    mistake->run(&end);
    if (end.peer >= 0)
        peer_barrier(end.peer);
    end_close(&end);
    if (child && end.peer >= 0)
        peer_join(child);
}

int main(int argc, char **argv)
{
    const struct mistake *lists[] = {transfer_mistakes, local_mistakes, window_mistakes, cm_event_mistakes};

    for (size_t i = 0; i < LENGTH_OF(lists); i++) {
        for (const struct mistake *mistake = lists[i]; mistake->name; mistake++) {
            if (argc == 1) {
                puts(mistake->name);
            } else if (strcmp(argv[1], mistake->name) == 0) {
                run(mistake);
                puts("done");
                return 0;
            }
        }
    }
    if (argc > 1)
        FAIL("there is no mistake called %s", argv[1]);
    return 0;
}
