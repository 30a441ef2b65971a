// Two libraries. The CALLER's constructor calls MPI, and the other is an MPI that says when its own
// constructor runs.

#include <stdio.h>

int MPI_Wait(void **request, void *status);

#ifdef CALLER
__attribute__((constructor)) static void call(void) {
    void *request = NULL;
    MPI_Wait(&request, NULL);
}
#else
__attribute__((constructor)) static void construct(void) { puts("constructed"); }

int MPI_Wait(void **request, void *status) {
    puts("called");
    return !request || status;
}
#endif
