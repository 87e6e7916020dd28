/*
 * flush GID_INDEX global|persistent [SERVER]
 *
 * The client WRITEs to the server's region and FLUSHes it, then tries a FLUSH that the server must refuse. For
 * persistence the region maps a file, and the server prints how much of it each FLUSH left dirty. ON_DEMAND=explicit or
 * ON_DEMAND=implicit in the environment asks for such regions.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../support/peer.h"

enum { REGION_SIZE = 1 << 16, MESSAGE_SIZE = 10000, FLUSH_ID = 1 };

static void *map_file(void)
{
    int fd = open("flushed", O_CREAT | O_RDWR, 0600);
    CHECK_OK(ftruncate(fd, REGION_SIZE));
    void *memory = mmap(NULL, REGION_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static long dirty_kibibytes(const void *mapping)
{
    FILE *maps = MUST(fopen("/proc/self/smaps", "r"));
    char line[512];
    long dirty = -1;
    while (fgets(line, sizeof line, maps) && strtoul(line, NULL, 16) != (uintptr_t)mapping)
        ;
    while (fgets(line, sizeof line, maps) && sscanf(line, "Private_Dirty: %ld", &dirty) != 1)
        ;
    fclose(maps);
    return dirty;
}

static void serve(int peer, struct ibv_mr *mr, bool persistent)
{
    for (int level = IBV_FLUSH_RANGE; level <= IBV_FLUSH_MR; level++) {
        peer_barrier(peer);
        CHECK_PATTERN(mr->addr, MESSAGE_SIZE, level);
        if (persistent)
            printf("dirty: %ld KiB\n", dirty_kibibytes(mr->addr));
        peer_barrier(peer);
    }
}

static void post_flush(struct ibv_qp_ex *qp, struct remote_region remote, uint8_t placement, uint8_t level)
{
    ibv_wr_start(qp);
    qp->wr_id = FLUSH_ID;
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_flush(qp, remote.rkey, remote.address, MESSAGE_SIZE, placement, level);
    CHECK_OK(ibv_wr_complete(qp));
}

static void request(int peer, struct ibv_qp_ex *qp, struct ibv_mr *mr, struct remote_region remote, uint8_t placement)
{
    struct ibv_cq *cq = qp->qp_base.send_cq;
    for (int level = IBV_FLUSH_RANGE; level <= IBV_FLUSH_MR; level++) {
        pattern_fill(mr->addr, MESSAGE_SIZE, level);
        ibv_wr_start(qp);
        qp->wr_flags = 0;
        ibv_wr_rdma_write(qp, remote.rkey, remote.address);
        ibv_wr_set_sge(qp, mr->lkey, (uintptr_t)mr->addr, MESSAGE_SIZE);
        CHECK_OK(ibv_wr_complete(qp));
        post_flush(qp, remote, placement, level);
        CHECK_EQUAL(EXPECT_COMPLETION(cq, FLUSH_ID, IBV_WC_SUCCESS).opcode, IBV_WC_FLUSH);
        peer_barrier(peer);
        peer_barrier(peer);
    }
    post_flush(qp, remote, placement ^ (IBV_FLUSH_GLOBAL | IBV_FLUSH_PERSISTENT), IBV_FLUSH_RANGE);
    EXPECT_COMPLETION(cq, FLUSH_ID, IBV_WC_REM_ACCESS_ERR);
}

static struct ibv_mr *register_memory(struct ibv_pd *pd, void *memory, unsigned access)
{
    const char *on_demand = getenv("ON_DEMAND");
    struct ibv_device_attr_ex device;

    if (!on_demand)
        return MUST(ibv_reg_mr(pd, memory, REGION_SIZE, access));
    CHECK_OK(ibv_query_device_ex(pd->context, NULL, &device));
    CHECK(device.odp_caps.per_transport_caps.rc_odp_caps & IBV_ODP_SUPPORT_FLUSH);
    CHECK(device.odp_caps.per_transport_caps.rc_odp_caps & IBV_ODP_SUPPORT_ATOMIC_WRITE);
    if (!strcmp(on_demand, "explicit"))
        return MUST(ibv_reg_mr(pd, memory, REGION_SIZE, access | IBV_ACCESS_ON_DEMAND));
    struct ibv_mr *mr = MUST(ibv_reg_mr(pd, NULL, SIZE_MAX, access | IBV_ACCESS_ON_DEMAND));
    mr->addr = memory; /* for the rest of this program */
    return mr;
}

int main(int argc, char **argv)
{
    CHECK(argc >= 3);
    struct adapter adapter = adapter_open(atoi(argv[1]));
    bool persistent = !strcmp(argv[2], "persistent"), is_server = argc == 3;
    int peer = peer_meet(argv[3], PEER_PORT);

    unsigned right = persistent ? IBV_ACCESS_FLUSH_PERSISTENT : IBV_ACCESS_FLUSH_GLOBAL;
    void *memory = persistent && is_server ? map_file() : map_memory(REGION_SIZE);
    struct ibv_mr *mr = register_memory(adapter.pd, memory, FULL_ACCESS | (is_server ? right : 0));
    CHECK_OK(msync(memory, REGION_SIZE, MS_SYNC)); /* registering may dirty pages */
    struct ibv_cq *cq = MUST(ibv_create_cq(adapter.context, 8, NULL, NULL, 0));
    struct ibv_qp *qp = builder_qp_new(adapter.pd, cq, 4, IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_FLUSH);

    struct qp_address ours = qp_address(&adapter, qp), theirs;
    peer_exchange(peer, &ours, &theirs, sizeof ours);
    struct ibv_qp_attr attributes = qp_attributes(&adapter, qp, &theirs);
    attributes.qp_access_flags |= IBV_ACCESS_FLUSH_GLOBAL | IBV_ACCESS_FLUSH_PERSISTENT;
    qp_raise(qp, attributes, IBV_QPS_RTS);
    struct remote_region remote = peer_share(peer, mr);

    if (is_server)
        serve(peer, mr, persistent);
    else
        request(peer, MUST(ibv_qp_to_qp_ex(qp)), mr, remote, persistent ? IBV_FLUSH_PERSISTENT : IBV_FLUSH_GLOBAL);
    peer_barrier(peer);
    return 0;
}
