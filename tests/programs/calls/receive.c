// A stub MPI that waits for the GPU in a receive.

#include <cuda.h>

int MPI_Recv(void) { return cuCtxSynchronize(); }
