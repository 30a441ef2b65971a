// A stub MPI whose handles are ints, as MPICH's are. A receive is filled at its wait,
// by a system call, as another rank would fill it.

#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

enum { FIRST_REQUEST = (int)0xac000000, NULL_REQUEST = 0x2c000000 };

static struct iovec receives[8];
static int posted;

int PMPI_Info_create(int *info) { return *info = 1, 0; }
int PMPI_Info_free(int *info) { return *info = 0; }

// A datatype is its size.
int PMPI_Type_get_extent(int type, long *lower, long *extent) {
    *extent = type;
    return *lower = 0;
}

int PMPI_Type_get_true_extent(int type, long *lower, long *extent) {
    return PMPI_Type_get_extent(type, lower, extent);
}

int MPI_Irecv(void *data, int count, int type, int from, int tag, int group, int *request) {
    (void)from, (void)tag, (void)group;
    receives[posted] = (struct iovec){data, (size_t)count * type};
    *request = FIRST_REQUEST + posted++;
    return 0;
}

int MPI_Waitall(int count, int *requests, void *statuses) {
    (void)statuses;
    for (int r = 0; r < count; r++) {
        struct iovec to = receives[requests[r] - FIRST_REQUEST];
        struct iovec from = {memset(malloc(to.iov_len), 7, to.iov_len), to.iov_len};
        if (process_vm_writev(getpid(), &from, 1, &to, 1, 0) != (ssize_t)to.iov_len) return 1;
        free(from.iov_base);
        requests[r] = NULL_REQUEST;
    }
    return 0;
}
