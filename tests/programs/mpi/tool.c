// A profiling tool, which says when it sees a send.

#include <mpi.h>
#include <stdio.h>

int MPI_Send(const void *data, int count, MPI_Datatype type, int to, int tag, MPI_Comm group) {
    printf("the tool saw %d items\n", count);
    return PMPI_Send(data, count, type, to, tag, group);
}
