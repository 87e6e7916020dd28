/* Regions that outlive their pages. Each twin is as near to the fault as a correct program can be. */
#include <malloc.h>
#include <pthread.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "hazards.h"

#define SIZE (16 * PAGE)

/* Beyond what glibc serves from its heap, and within it. */
enum { MAPPED_BLOCK = 1 << 20, HEAP_BLOCK = 100 << 10, HEAP_BLOCKS = 8 };

static struct ibv_mr *cached(void *memory, size_t size)
{
    return MUST(ibv_reg_mr(rig.adapter.pd, memory, size, FULL_ACCESS));
}

/* The twin's cache has noticed. */
static struct ibv_mr *looked_up(struct ibv_mr *mr)
{
    struct ibv_mr old = *mr;

    if (faulty)
        return mr;
    CHECK_OK(ibv_dereg_mr(mr));
    return cached(old.addr, old.length);
}

static void write_from(const struct ibv_mr *mr, size_t offset)
{
    post_between(IBV_WR_RDMA_WRITE, region_sge(mr, offset, 64), rig.remote, 0, 0);
    await_success(rig.cq, 1);
}

static void map_at(void *address, size_t size, int flag)
{
    CHECK(mmap(address, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flag, -1, 0) == address);
}

/* As an allocator would, when it next needs memory. It may have done so already. */
static void map_again(void *address)
{
    void *page = (void *)((uintptr_t)address & -PAGE);

    for (int i = 0; i < 2; i++, page = (char *)page + PAGE)
        CHECK(mmap(page, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) ==
                  page ||
              errno == EEXIST);
}

static struct ibv_mr *start(void)
{
    CONNECT(0);
    struct ibv_mr *mr = cached(map_memory(SIZE), SIZE);
    write_from(mr, 0);
    return mr;
}

static void replace(void *address, size_t size)
{
    CHECK_OK(munmap(address, size));
    map_at(address, size, MAP_FIXED);
}

static void unmapped(void)
{
    struct ibv_mr *mr = start();
    replace(mr->addr, SIZE);
    write_from(looked_up(mr), 0);
}

static void unmapped_in_part(void)
{
    struct ibv_mr *mr = start();
    replace(region_at(mr, PAGE), PAGE);
    write_from(mr, PAGE - (faulty ? 63 : 64));
    write_from(mr, 2 * PAGE);
}

static void unmapped_by_syscall(void)
{
    struct ibv_mr *mr = start();
    CHECK_OK(syscall(SYS_munmap, mr->addr, SIZE));
    map_at(mr->addr, SIZE, MAP_FIXED);
    write_from(looked_up(mr), 0);
}

/* The child's pages are its own. It leaves no hole for another thread to take. */
static void mapped_over_after_fork(void)
{
    struct ibv_mr *mr = start();
    pid_t child = fork();
    if (faulty || child == 0)
        map_at(mr->addr, SIZE, MAP_FIXED);
    if (child == 0)
        _exit(0);
    peer_join(child);
    write_from(mr, 0);
}

static void mapped_over(void)
{
    struct ibv_mr *mr = start();
    map_at(mr->addr, SIZE, MAP_FIXED);
    if (!faulty)
        CHECK_OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, mr->addr, SIZE, 0));
    write_from(mr, 0);
}

static void moved(void)
{
    struct ibv_mr *mr = start();
    void *target = map_memory(SIZE);
    CHECK(mremap(mr->addr, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, target) == target);
    map_at(mr->addr, SIZE, MAP_FIXED);
    write_from(looked_up(mr), 0);
}

static void shrunk(void)
{
    struct ibv_mr *mr = start();
    CHECK(mremap(mr->addr, SIZE, PAGE, 0) == mr->addr);
    map_at(region_at(mr, PAGE), SIZE - PAGE, MAP_FIXED);
    write_from(mr, faulty ? PAGE : 0);
}

static void discarded(void)
{
    CONNECT(0);
    void *memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, (faulty ? MAP_PRIVATE : MAP_SHARED) | MAP_ANONYMOUS, -1, 0);
    struct ibv_mr *mr = cached(memory, SIZE);
    CHECK_OK(madvise(memory, SIZE, MADV_DONTNEED));
    write_from(mr, 0);
}

static void removed(void)
{
    CONNECT(0);
    struct ibv_mr *mr = cached(mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0), SIZE);
    CHECK_OK(madvise(mr->addr, SIZE, MADV_REMOVE));
    write_from(looked_up(mr), 0);
}

static void attached_over(void)
{
    struct ibv_mr *mr = start();
    int id = shmget(IPC_PRIVATE, 2 * PAGE, 0600);
    CHECK(shmat(id, mr->addr, SHM_REMAP) == mr->addr);
    CHECK_OK(shmctl(id, IPC_RMID, NULL));
    write_from(mr, faulty ? PAGE : 2 * PAGE);
}

static void break_lowered(void)
{
    CONNECT(0);
    struct ibv_mr *mr = cached(sbrk((intptr_t)SIZE), SIZE);
    sbrk(-(intptr_t)SIZE / 2);
    sbrk((intptr_t)SIZE / 2);
    write_from(mr, faulty ? SIZE - 64 : 0);
}

static void break_set(void)
{
    CONNECT(0);
    struct ibv_mr *mr = cached(sbrk((intptr_t)SIZE), SIZE);
    CHECK_OK(brk(region_at(mr, SIZE / 2)));
    CHECK_OK(brk(region_at(mr, SIZE)));
    write_from(mr, faulty ? SIZE - 64 : 0);
}

static void detached(void)
{
    int id = shmget(IPC_PRIVATE, SIZE, 0600);
    void *memory = shmat(id, NULL, 0);

    CHECK_OK(shmctl(id, IPC_RMID, NULL));
    CONNECT(0);
    struct ibv_mr *mr = cached(memory, SIZE);
    CHECK_OK(shmdt(memory));
    map_at(memory, SIZE, MAP_FIXED);
    write_from(looked_up(mr), SIZE - 64);
}

static void not_on_demand(void)
{
    CONNECT(0);
    struct ibv_mr *mr = region_new(rig.adapter.pd, SIZE, FULL_ACCESS | (faulty ? 0 : IBV_ACCESS_ON_DEMAND));
    replace(mr->addr, SIZE);
    write_from(mr, 0);
}

static void used_at_all(void)
{
    struct ibv_mr *mr = start();
    replace(mr->addr, SIZE);
    write_from(faulty ? mr : rig.local, 0);
    CHECK_OK(ibv_dereg_mr(mr));
}

/* The twin's block stays in the heap. */
static void freed(void)
{
    size_t size = faulty ? MAPPED_BLOCK : HEAP_BLOCK;

    CONNECT(0);
    CHECK(mallopt(M_MMAP_THRESHOLD, MAPPED_BLOCK));
    struct ibv_mr *mr = cached(MUST(malloc(size)), size);
    void *volatile above = malloc(HEAP_BLOCK);
    free(mr->addr);
    if (faulty)
        map_again(mr->addr);
    else
        CHECK(malloc(size) == mr->addr);
    write_from(mr, 0);
    free(above);
}

/* For any allocator: the block is too large to keep. The twin's is still allocated. */
static void freed_and_purged(void)
{
    enum { SIZE_OF_BLOCK = 64 << 20 };

    CONNECT(0);
    char *block = MUST(malloc(SIZE_OF_BLOCK)), *volatile other = MUST(malloc(SIZE_OF_BLOCK));
    struct ibv_mr *mr = cached(block + SIZE_OF_BLOCK / 2, 64);
    free(faulty ? block : other);
    map_again(mr->addr);
    write_from(mr, 0);
}

static void reallocated(void)
{
    CONNECT(0);
    struct ibv_mr *mr = cached(MUST(malloc(MAPPED_BLOCK)), MAPPED_BLOCK);
    uintptr_t address = (uintptr_t)mr->addr;
    CHECK_EQUAL((uintptr_t)realloc(mr->addr, MAPPED_BLOCK / 2), address);
    size_t offset = faulty ? MAPPED_BLOCK - 64 : MAPPED_BLOCK / 2 - 64;
    map_again((void *)(address + offset));
    write_from(mr, offset);
}

static struct ibv_mr *heap_mr;

/* The registered block is freed first. The heap shrinks only when the last one is, which the twin keeps. */
static void *fill_and_empty_heap(void *unused)
{
    void *blocks[HEAP_BLOCKS], *volatile room_for_verbs = malloc(HEAP_BLOCK);

    for (int i = 0; i < HEAP_BLOCKS; i++)
        blocks[i] = MUST(malloc(HEAP_BLOCK));
    free(room_for_verbs);
    heap_mr = cached(blocks[HEAP_BLOCKS / 2], HEAP_BLOCK);
    for (int i = 0; i < HEAP_BLOCKS - !faulty; i++)
        free(blocks[i]);
    return NULL;
}

static void use_regrown_heap(void)
{
    for (int i = 0; i < HEAP_BLOCKS; i++)
        MUST(malloc(HEAP_BLOCK));
    write_from(heap_mr, HEAP_BLOCK / 2);
}

static void heap_shrunk(void)
{
    CONNECT(0);
    fill_and_empty_heap(NULL);
    use_regrown_heap();
}

static void thread_heap_shrunk(void)
{
    pthread_t thread;

    CONNECT(0);
    CHECK_OK(pthread_create(&thread, NULL, fill_and_empty_heap, NULL));
    CHECK_OK(pthread_join(thread, NULL));
    write_from(heap_mr, HEAP_BLOCK / 2);
}

/* One region covers a block that is freed, and one that is live and has never been touched. */
static void heap_trimmed(void)
{
    CONNECT(0);
    char *first = MUST(malloc(HEAP_BLOCK)), *second = MUST(malloc(HEAP_BLOCK));
    CHECK(second > first && second < first + 2 * HEAP_BLOCK);
    struct ibv_mr *mr = cached(first, second + HEAP_BLOCK - first);
    free(mr->addr);
    malloc_trim(0);
    write_from(mr, faulty ? HEAP_BLOCK / 2 : mr->length - HEAP_BLOCK / 2);
}

static void accessed_by_peer(enum ibv_wr_opcode opcode, size_t length)
{
    CONNECT(0);
    replace(region_at(rig.remote, REGION_SIZE - PAGE), PAGE);
    post_between(opcode, region_sge(rig.local, 0, length), looked_up(rig.remote), REGION_SIZE - length, 0);
    await_success(rig.cq, 1);
}

static void written_by_peer(void)
{
    accessed_by_peer(IBV_WR_RDMA_WRITE, REGION_SIZE);
}

static void read_by_peer(void)
{
    accessed_by_peer(IBV_WR_RDMA_READ, REGION_SIZE);
}

static void added_to_by_peer(void)
{
    accessed_by_peer(IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
}

static void written_through_window(void)
{
    CONNECT(0);
    struct ibv_mw *window = MUST(ibv_alloc_mw(rig.adapter.pd, IBV_MW_TYPE_2));
    CHECK_OK(window_bind(rig.responder, window,
                         (struct ibv_mw_bind_info){rig.remote, (uintptr_t)region_at(rig.remote, PAGE), 2 * PAGE,
                                                   IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_ZERO_BASED}));
    await_success(rig.responder_cq, 1);
    replace(region_at(rig.remote, 2 * PAGE), PAGE);
    post_between(IBV_WR_RDMA_WRITE, region_sge(rig.local, 0, 64), &(struct ibv_mr){.rkey = window->rkey},
                 faulty ? PAGE : 0, 0);
    await_success(rig.cq, 1);
}

/* The pages go while the receive is posted. The twin's message ends before them. */
static void receive_into(struct ibv_srq *srq)
{
    struct ibv_sge buffer = region_sge(rig.remote, 0, 2 * PAGE);

    CONNECT(.srq = srq);
    CHECK_OK(srq ? post_srq_receive(srq, 1, buffer) : post_receive(rig.responder, 1, buffer));
    replace(region_at(rig.remote, PAGE), PAGE);
    post_between(IBV_WR_SEND, region_sge(rig.local, 0, PAGE + faulty), rig.remote, 0, 0);
    await_success(rig.responder_cq, 1);
    await_success(rig.cq, 1);
}

static void received_into(void)
{
    receive_into(NULL);
}

static void received_through_srq(void)
{
    receive_into(MUST(ibv_create_srq(rig.adapter.pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1, 0}})));
}

/* Addresses pass from thread to thread, so a munmap often returns after its pages have been registered anew. */
static void *churn(void *unused)
{
    struct ibv_qp *qp = looped_qp_new(&rig.adapter);

    for (int i = 0; i < 300; i++) {
        size_t size = (i % 7 + 1) * 40000UL;
        char *memory = i % 2 ? MUST(malloc(size)) : map_memory(size);
        struct ibv_mr *mr = cached(memory, size);
        struct ibv_sge sge = region_sge(mr, size - 64, 64);
        CHECK_OK(post_request(qp, make_request(IBV_WR_RDMA_WRITE, 0, &sge, (uintptr_t)memory, mr->rkey)));
        await_success(qp->send_cq, 1);
        if (i % 2)
            free(memory);
        else
            CHECK_OK(munmap(memory, size));
        CHECK_OK(ibv_dereg_mr(mr));
    }
    return NULL;
}

static void among_busy_threads(void)
{
    pthread_t threads[4];

    for (size_t i = 0; i < LENGTH_OF(threads); i++)
        CHECK_OK(pthread_create(&threads[i], NULL, churn, NULL));
    for (int i = 0; i < 10; i++)
        mapped_over_after_fork();
    for (size_t i = 0; i < LENGTH_OF(threads); i++)
        CHECK_OK(pthread_join(threads[i], NULL));
}

const struct hazard page_hazards[] = {
    HAZARD(unmapped),
    HAZARD(unmapped_in_part),
    HAZARD(unmapped_by_syscall),
    HAZARD(mapped_over_after_fork),
    HAZARD(mapped_over),
    HAZARD(moved),
    HAZARD(shrunk),
    HAZARD(discarded),
    HAZARD(removed),
    HAZARD(attached_over),
    HAZARD(break_lowered),
    HAZARD(break_set),
    HAZARD(detached),
    HAZARD(not_on_demand),
    HAZARD(used_at_all),
    HAZARD(freed),
    HAZARD(freed_and_purged),
    HAZARD(reallocated),
    HAZARD(heap_shrunk),
    HAZARD(thread_heap_shrunk),
    HAZARD(heap_trimmed),
    HAZARD(written_by_peer),
    HAZARD(read_by_peer),
    HAZARD(added_to_by_peer),
    HAZARD(written_through_window),
    HAZARD(received_into),
    HAZARD(received_through_srq),
    HAZARD(among_busy_threads),
    {0},
};
