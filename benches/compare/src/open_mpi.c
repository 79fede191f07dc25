/* Times Open MPI on request. Each rank takes lines of "operation share calls rewrite" from a
 * socket, and answers with its seconds. Between requests the ranks block, and so use no CPU. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

enum operation { ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, ALL_TO_ALL };

static void fill(float *values, size_t len, float value) {
    for (size_t i = 0; i < len; i++) values[i] = value;
}

static void call(enum operation operation, float *input, float *output, int share) {
    MPI_Comm world = MPI_COMM_WORLD;
    switch (operation) {
    case ALL_REDUCE: MPI_Allreduce(MPI_IN_PLACE, output, share, MPI_FLOAT, MPI_SUM, world); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(input, output, share, MPI_FLOAT, MPI_SUM, world); break;
    case ALL_GATHER: MPI_Allgather(input, share, MPI_FLOAT, output, share, MPI_FLOAT, world); break;
    case BROADCAST: MPI_Bcast(output, share, MPI_FLOAT, 0, world); break;
    case ALL_TO_ALL: MPI_Alltoall(input, share, MPI_FLOAT, output, share, MPI_FLOAT, world); break;
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, argv[1], sizeof address.sun_path - 1);
    int channel = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(channel, (struct sockaddr *)&address, sizeof address)) MPI_Abort(MPI_COMM_WORLD, 1);
    FILE *requests = fdopen(channel, "r");

    size_t capacity = strtoull(argv[2], NULL, 10);
    float *input = malloc(capacity * sizeof(float)), *output = malloc(capacity * sizeof(float));
    if (!input || !output) MPI_Abort(MPI_COMM_WORLD, 1);
    fill(input, capacity, 1.5f);
    fill(output, capacity, 1.5f);

    int operation, share, calls, rewrite;
    while (fscanf(requests, "%d %d %d %d", &operation, &share, &calls, &rewrite) == 4) {
        double start = 0;
        for (int i = -(calls / 4 + 1); i < calls; i++) {
            if (i == 0) {
                MPI_Barrier(MPI_COMM_WORLD);
                start = MPI_Wtime();
            }
            if (rewrite) fill(output, share, 1.5f);
            call(operation, input, output, share);
        }
        double seconds = MPI_Wtime() - start;
        MPI_Barrier(MPI_COMM_WORLD);
        dprintf(channel, "%.9f\n", seconds);
    }
    MPI_Finalize();
    return 0;
}
