/*
 * mpi_cache [hidden]: two ranks exchange large messages, and give each buffer back in another way, so that a
 * registration cache has to notice. With `hidden` they unmap by a system call that the cache does not see.
 */
#include <malloc.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SIZE = 1 << 20, ROUNDS = 4 };

static int rank;

static void exchange(char *buffer, int size)
{
    static char mark;

    mark = (char)(mark % 100 + 1);
    for (int sender = 0; sender < 2; sender++) {
        memset(buffer, rank == sender ? mark : 0, size);
        if (rank == sender)
            MPI_Send(buffer, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD);
        else
            MPI_Recv(buffer, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (buffer[0] != mark || memcmp(buffer, buffer + 1, size - 1) != 0)
            MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    }
}

static char *map(void)
{
    return mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void use_mappings(bool is_hidden)
{
    char *buffer = map();

    exchange(buffer, SIZE);
    if (is_hidden)
        syscall(SYS_madvise, buffer, SIZE, MADV_DONTNEED);
    else
        madvise(buffer, SIZE, MADV_DONTNEED);
    exchange(buffer, SIZE);
    buffer = mremap(buffer, SIZE, SIZE / 2, 0);
    buffer = mremap(buffer, SIZE / 2, SIZE, MREMAP_MAYMOVE);
    exchange(buffer, SIZE);
    munmap(buffer, SIZE);

    int id = shmget(IPC_PRIVATE, SIZE, 0600);
    buffer = shmat(id, NULL, 0);
    shmctl(id, IPC_RMID, NULL);
    exchange(buffer, SIZE);
    shmdt(buffer);
}

/* Blocks above the threshold are mappings of their own, and the others make the heap grow and shrink. */
static void use_heap(int threshold)
{
    mallopt(M_MMAP_THRESHOLD, threshold);
    char *buffer = malloc(SIZE);
    exchange(buffer, SIZE);
    char *larger = realloc(buffer, 2 * SIZE);
    exchange(larger, 2 * SIZE);
    free(larger);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int round = 0; round < ROUNDS; round++) {
        use_mappings(argc > 1);
        use_heap(SIZE / 2);
        use_heap(8 * SIZE);
    }
    if (rank == 0)
        puts("all bytes agree");
    return MPI_Finalize();
}
