/*
 * `hazards NAME faulty|fixed` runs a program that works on the default device and may fail on an adapter, or its
 * corrected twin. It exits with WRONG_RESULT if it sees the failure itself.
 */
#include "hazards/hazards.h"

#include <stdio.h>

bool faulty;
struct rig rig;

void rig_connect(struct options options)
{
    struct ibv_qp **qps[] = {&rig.requester, &rig.responder};
    struct ibv_cq *cqs[] = {rig.cq, rig.responder_cq};

    for (int i = 0; i < 2; i++) {
        struct ibv_qp_init_attr init = {.send_cq = cqs[i],
                                        .recv_cq = cqs[i],
                                        .srq = i ? options.srq : NULL,
                                        .qp_type = IBV_QPT_RC,
                                        .cap = {DEPTH, DEPTH, 2, 2, 64},
                                        .sq_sig_all = options.signal_all};
        *qps[i] = MUST(ibv_create_qp(rig.adapter.pd, &init));
    }
    for (int i = 0; i < 2; i++) {
        struct qp_address peer = qp_address(&rig.adapter, *qps[!i]);
        struct ibv_qp_attr attributes = qp_attributes(&rig.adapter, *qps[i], &peer);
        attributes.path_mtu = options.path_mtu ?: attributes.path_mtu;
        qp_raise(*qps[i], attributes, IBV_QPS_RTS);
    }
}

void post_between(enum ibv_wr_opcode opcode, struct ibv_sge local, const struct ibv_mr *remote, size_t offset,
                  unsigned flags)
{
    struct ibv_send_wr request = make_request(opcode, opcode, &local, (uintptr_t)remote->addr + offset, remote->rkey);

    request.send_flags |= flags;
    CHECK_OK(post_request(rig.requester, request));
}

void await_success(struct ibv_cq *cq, int count)
{
    while (count--)
        CHECK_EQUAL(next_completion(cq).status, IBV_WC_SUCCESS);
}

void expect_result(bool is_right, const char *what)
{
    if (is_right)
        return;
    fprintf(stderr, "wrong result: %s\n", what);
    exit(WRONG_RESULT);
}

static void run(const struct hazard *hazard)
{
    rig.adapter = adapter_open(atoi(getenv("GID_INDEX") ?: "0"));
    rig.channel = MUST(ibv_create_comp_channel(rig.adapter.context));
    rig.cq = MUST(ibv_create_cq(rig.adapter.context, 2 * DEPTH, NULL, rig.channel, 0));
    rig.responder_cq = MUST(ibv_create_cq(rig.adapter.context, 2 * DEPTH, NULL, NULL, 0));
    rig.local = region_new(rig.adapter.pd, REGION_SIZE, FULL_ACCESS);
    rig.remote = region_new(rig.adapter.pd, REGION_SIZE, FULL_ACCESS | IBV_ACCESS_MW_BIND);
    hazard->run();
}

/* What is left at the end is no part of any hazard, so the tests skip that kind of finding. */
int main(int argc, char **argv)
{
    const struct hazard *lists[] = {page_hazards, registration_hazards, order_hazards, sleep_hazards, habit_hazards};

    if (argc < 3 || (strcmp(argv[2], "faulty") != 0 && strcmp(argv[2], "fixed") != 0))
        FAIL("usage: hazards NAME faulty|fixed [SERVER]");
    faulty = strcmp(argv[2], "faulty") == 0;
    rig.server = argv[3];
    for (size_t i = 0; i < LENGTH_OF(lists); i++) {
        for (const struct hazard *hazard = lists[i]; hazard->name; hazard++) {
            if (strcmp(argv[1], hazard->name) == 0) {
                run(hazard);
                return 0;
            }
        }
    }
    FAIL("there is no hazard called %s", argv[1]);
}
