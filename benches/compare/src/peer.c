/* Times an MPI on request. Each rank takes lines of "work share calls binds" from a socket, and
 * answers with its seconds. Between requests the ranks block, and so use no CPU. */
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

/* In the order of `Work::WITH_PEERS`. */
enum work {
    ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, ALL_TO_ALL,
    REWRITTEN, NONBLOCKING, SUBGROUPS, ALL_TO_ALL_V, PING_PONG, HALO
};
enum { MAX_RANKS = 64 };

static int rank, ranks, counts[MAX_RANKS], starts[MAX_RANKS];
static MPI_Comm half;
static float *input, *output;

static void fill(float *values, size_t len) {
    for (size_t i = 0; i < len; i++) values[i] = 1.5f;
}

static void call(enum work work, int share) {
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Request requests[4];
    switch (work) {
    case REWRITTEN: fill(output, share); /* fall through */
    case ALL_REDUCE: MPI_Allreduce(MPI_IN_PLACE, output, share, MPI_FLOAT, MPI_SUM, world); break;
    case SUBGROUPS: MPI_Allreduce(MPI_IN_PLACE, output, share, MPI_FLOAT, MPI_SUM, half); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(input, output, share, MPI_FLOAT, MPI_SUM, world); break;
    case ALL_GATHER: MPI_Allgather(input, share, MPI_FLOAT, output, share, MPI_FLOAT, world); break;
    case BROADCAST: MPI_Bcast(output, share, MPI_FLOAT, 0, world); break;
    case ALL_TO_ALL: MPI_Alltoall(input, share, MPI_FLOAT, output, share, MPI_FLOAT, world); break;
    case ALL_TO_ALL_V:
        MPI_Alltoallv(input, counts, starts, MPI_FLOAT, output, counts, starts, MPI_FLOAT, world);
        break;
    case NONBLOCKING:
        MPI_Iallreduce(MPI_IN_PLACE, output, share, MPI_FLOAT, MPI_SUM, world, requests);
        MPI_Wait(requests, MPI_STATUS_IGNORE);
        break;
    case PING_PONG:
        if (rank % 2 == 0) MPI_Send(output, share, MPI_FLOAT, rank ^ 1, 0, world);
        MPI_Recv(output, share, MPI_FLOAT, rank ^ 1, 0, world, MPI_STATUS_IGNORE);
        if (rank % 2 == 1) MPI_Send(output, share, MPI_FLOAT, rank ^ 1, 0, world);
        break;
    case HALO: {
        int left = (rank + ranks - 1) % ranks, right = (rank + 1) % ranks;
        MPI_Status statuses[4];
        MPI_Irecv(output, share, MPI_FLOAT, left, 0, world, &requests[0]);
        MPI_Irecv(output + share, share, MPI_FLOAT, right, 1, world, &requests[1]);
        MPI_Isend(input, share, MPI_FLOAT, right, 0, world, &requests[2]);
        MPI_Isend(input + share, share, MPI_FLOAT, left, 1, world, &requests[3]);
        MPI_Waitall(4, requests, statuses);
        break;
    }
    }
}

/* Deals the ranks out to the allowed cores, or lets them run on any. */
static void place(const cpu_set_t *allowed, int binds) {
    cpu_set_t own = *allowed;
    for (int cpu = 0, seen = 0; binds && cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, allowed) && seen++ != rank % CPU_COUNT(allowed)) CPU_CLR(cpu, &own);
    if (sched_setaffinity(0, sizeof own, &own)) MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char **argv) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return 1;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Comm_split(MPI_COMM_WORLD, rank < ranks / 2, 0, &half);

    size_t capacity = strtoull(argv[2], NULL, 10);
    input = malloc(capacity * sizeof(float));
    output = malloc(capacity * sizeof(float));
    if (!input || !output || ranks > MAX_RANKS) MPI_Abort(MPI_COMM_WORLD, 1);
    fill(input, capacity);
    fill(output, capacity);

    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, argv[1], sizeof address.sun_path - 1);
    int channel = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(channel, (struct sockaddr *)&address, sizeof address)) MPI_Abort(MPI_COMM_WORLD, 1);
    FILE *requests = fdopen(channel, "r");

    int work, share, calls, binds;
    while (fscanf(requests, "%d %d %d %d", &work, &share, &calls, &binds) == 4) {
        place(&allowed, binds);
        /* As in `Cell::uneven_counts`. */
        for (int peer = 0, start = 0; peer < ranks; start += counts[peer++]) {
            counts[peer] = (rank + peer) % 2 ? share + share / 2 : share - share / 2;
            starts[peer] = start;
        }
        double start = 0;
        for (int i = calls == 1 ? 0 : -(calls / 4 + 1); i < calls; i++) {
            if (i == 0) {
                MPI_Barrier(MPI_COMM_WORLD);
                start = MPI_Wtime();
            }
            call(work, share);
        }
        double seconds = MPI_Wtime() - start;
        MPI_Barrier(MPI_COMM_WORLD);
        dprintf(channel, "%.9f\n", seconds);
    }
    MPI_Finalize();
    return 0;
}
