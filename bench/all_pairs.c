/*
 * all_pairs PROCESSES MESSAGES SIZE
 *
 * Each process SENDs MESSAGES of SIZE bytes to every other, a few at a time, and checks those that it gets. As soon as
 * it has finished, it prints "mapping DEVICE:INODE:OFFSET BYTES" for each of its shared mappings, with the bytes that
 * the kernel has committed. Several processes may print the same mapping.
 */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/verbs.h"

enum { MAX_PROCESSES = 256, BURST = 8, RECEIVES = 2 * BURST, BATCH = 64 };

static unsigned processes, messages, size, rank;
static struct ibv_mr *inbound, *outbound;
static struct {
    struct ibv_qp *qp;
    unsigned received;
} peers[MAX_PROCESSES];

/* Shared by all the processes. */
static struct {
    pthread_barrier_t barrier;
    struct qp_address addresses[]; /* by owner, then by peer */
} * meeting;

static uint64_t seed(unsigned from, unsigned to, unsigned message)
{
    return ((uint64_t)message * processes + from) * processes + to;
}

static size_t receive_offset(unsigned peer, unsigned message)
{
    return ((size_t)peer * RECEIVES + message % RECEIVES) * size;
}

static void expect_message(unsigned peer, unsigned message)
{
    CHECK_OK(post_receive(peers[peer].qp, peer, region_sge(inbound, receive_offset(peer, message), size)));
}

static struct ibv_cq *connect_all(void)
{
    struct adapter adapter = adapter_open(0);
    struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(adapter.context));
    struct ibv_cq *cq = MUST(ibv_create_cq(adapter.context, (int)processes * (RECEIVES + 1), NULL, channel, 0));

    inbound = region_new(adapter.pd, (size_t)processes * RECEIVES * size, IBV_ACCESS_LOCAL_WRITE);
    outbound = region_new(adapter.pd, (size_t)processes * BURST * size, 0);
    for (unsigned peer = 0; peer < processes; peer++) {
        peers[peer].qp = qp_new(adapter.pd, IBV_QPT_RC, cq, RECEIVES);
        meeting->addresses[rank * processes + peer] = qp_address(&adapter, peers[peer].qp);
    }
    pthread_barrier_wait(&meeting->barrier);
    for (unsigned peer = 0; peer < processes; peer++) {
        struct qp_address *address = &meeting->addresses[peer * processes + rank];
        struct ibv_qp_attr attributes = qp_attributes(&adapter, peers[peer].qp, address);
        attributes.timeout = 20; /* a process may wait long for a core */
        qp_raise(peers[peer].qp, attributes, IBV_QPS_RTS);
        for (unsigned i = 0; i < RECEIVES; i++)
            expect_message(peer, i);
    }
    pthread_barrier_wait(&meeting->barrier);
    return cq;
}

/* Only the last is signalled. */
static void send_burst(unsigned peer, unsigned first)
{
    for (unsigned i = 0; i < BURST; i++) {
        size_t offset = ((size_t)peer * BURST + i) * size;
        struct ibv_sge sge = region_sge(outbound, offset, size);
        struct ibv_send_wr request = make_request(IBV_WR_SEND, peer, &sge, 0, 0);

        request.send_flags = i == BURST - 1 ? IBV_SEND_SIGNALED : 0;
        pattern_fill(region_at(outbound, offset), size, seed(rank, peer, first + i));
        CHECK_OK(post_request(peers[peer].qp, request));
    }
}

static void check_message(unsigned peer)
{
    unsigned message = peers[peer].received++;

    CHECK_PATTERN(region_at(inbound, receive_offset(peer, message)), size, seed(peer, rank, message));
    expect_message(peer, message + RECEIVES);
}

static bool all_received(unsigned count)
{
    for (unsigned peer = 0; peer < processes; peer++)
        if (peer != rank && peers[peer].received < count)
            return false;
    return true;
}

/* There are many more processes than cores, so none of them spins. */
static void finish_bursts(struct ibv_cq *cq, unsigned messages_so_far)
{
    struct ibv_wc completions[BATCH];

    for (unsigned sending = processes - 1; sending || !all_received(messages_so_far);) {
        CHECK_OK(ibv_req_notify_cq(cq, 0));
        int count = ibv_poll_cq(cq, BATCH, completions);
        CHECK(count >= 0);
        if (!count)
            next_cq_event(cq->channel);
        for (int i = 0; i < count; i++) {
            CHECK_EQUAL(completions[i].status, IBV_WC_SUCCESS);
            if (completions[i].opcode == IBV_WC_RECV)
                check_message(completions[i].wr_id);
            else
                sending--;
        }
    }
}

/* Unlike the resident set, mincore also counts the pages that this process has never touched. */
static size_t committed_bytes(void *start, size_t length)
{
    size_t page = sysconf(_SC_PAGESIZE), bytes = 0;
    unsigned char *resident = MUST(malloc(length / page));

    CHECK_OK(mincore(start, length, resident));
    for (size_t i = 0; i < length / page; i++)
        bytes += (resident[i] & 1) * page;
    free(resident);
    return bytes;
}

static void print_shared_mappings(void)
{
    FILE *maps = MUST(fopen("/proc/self/maps", "r"));
    char *start, *end, access[8], offset[32], device[32], inode[32];

    while (fscanf(maps, "%p-%p %7s %31s %31s %31s%*[^\n]", (void **)&start, (void **)&end, access, offset, device,
                  inode) == 6)
        if (access[3] == 's' && start != (char *)meeting)
            dprintf(STDOUT_FILENO, "mapping %s:%s:%s %zu\n", device, inode, offset,
                    committed_bytes(start, end - start));
    CHECK(feof(maps));
    fclose(maps);
}

static void run_rank(void)
{
    CHECK_OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
    struct ibv_cq *cq = connect_all();

    for (unsigned sent = 0; sent < messages; sent += BURST) {
        for (unsigned step = 1; step < processes; step++)
            send_burst((rank + step) % processes, sent);
        finish_bursts(cq, sent + BURST);
    }
    print_shared_mappings();
    pthread_barrier_wait(&meeting->barrier);
}

int main(int argc, char **argv)
{
    pthread_barrierattr_t attr;

    if (argc != 4)
        FAIL("usage: all_pairs PROCESSES MESSAGES SIZE");
    processes = strtoul(argv[1], NULL, 10);
    messages = strtoul(argv[2], NULL, 10);
    size = strtoul(argv[3], NULL, 10);
    CHECK(processes > 1 && processes <= MAX_PROCESSES && messages % BURST == 0 && size);

    meeting = mmap(NULL, sizeof *meeting + sizeof(struct qp_address[processes][processes]), PROT_READ | PROT_WRITE,
                   MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(meeting != MAP_FAILED);
    pthread_barrierattr_init(&attr);
    pthread_barrierattr_setpshared(&attr, PTHREAD_PROCESS_SHARED);
    CHECK_OK(pthread_barrier_init(&meeting->barrier, &attr, processes));
    for (rank = 0; rank < processes; rank++) {
        pid_t child = fork();
        CHECK(child >= 0);
        if (!child) {
            run_rank();
            return 0;
        }
    }
    for (int status; wait(&status) > 0;)
        CHECK_OK(status);
    return 0;
}
