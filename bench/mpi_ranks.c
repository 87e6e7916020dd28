/*
 * mpi_ranks SECONDS
 *
 * The ranks repeat a step: an all-to-all of 256 bytes for each pair, which they check, and a broadcast that says
 * whether to go on. Rank 0 prints the mean microseconds of a step, and the bytes that each rank sent to others.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/check.h"

enum { MAX_RANKS = 256, SIZE = 256, WARM_UP_STEPS = 4 };

static int rank, ranks;

static void exchange(uint64_t step)
{
    static uint8_t out[MAX_RANKS][SIZE], in[MAX_RANKS][SIZE];

    for (int peer = 0; peer < ranks; peer++)
        pattern_fill(out[peer], SIZE, (step * ranks + rank) * ranks + peer);
    CHECK_OK(MPI_Alltoall(out, SIZE, MPI_BYTE, in, SIZE, MPI_BYTE, MPI_COMM_WORLD));
    for (int peer = 0; peer < ranks; peer++)
        CHECK_PATTERN(in[peer], SIZE, (step * ranks + peer) * ranks + rank);
}

int main(int argc, char **argv)
{
    uint64_t step = 0;

    CHECK_OK(MPI_Init(&argc, &argv));
    if (argc != 2)
        FAIL("usage: mpi_ranks SECONDS");
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    CHECK(ranks <= MAX_RANKS);

    /* The first steps make the connections. */
    while (step < WARM_UP_STEPS)
        exchange(step++);
    CHECK_OK(MPI_Bcast(&step, 1, MPI_UINT64_T, 0, MPI_COMM_WORLD));
    CHECK_OK(MPI_Barrier(MPI_COMM_WORLD));
    double start = now(), end = start + strtod(argv[1], NULL);
    for (int more = 1; more;) {
        exchange(step++);
        more = now() < end;
        CHECK_OK(MPI_Bcast(&more, 1, MPI_INT, 0, MPI_COMM_WORLD));
    }
    if (rank == 0)
        printf("mean %.1f\nbytes %zu\n", (now() - start) / (double)(step - WARM_UP_STEPS) * 1e6,
               (size_t)step * (ranks - 1) * SIZE);
    return MPI_Finalize();
}
