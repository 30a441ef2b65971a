// A program for sanitizers. It uses what the agent keeps track of, and then makes the mistake
// that its argument names: "leak", "overflow", "race" or none. With "busy", it exits during a call.

#include <cuda.h>
#include <pthread.h>
#include <semaphore.h>
#include <string.h>
#include <unistd.h>

#include "../expect.h"
#include "increment.h"

#ifdef OWN_OPTIONS
const char *__asan_default_options(void) { return "exitcode=42"; }
#endif

static CUcontext context;
static CUfunction kernel;
static const char *mistake;
static volatile int contested;

static int *zeros(void) {
    CUdeviceptr array;
    EXPECT(!cuMemAllocManaged(&array, BYTES, CU_MEM_ATTACH_GLOBAL));
    return memset((void *)array, 0, BYTES);
}

static void launch(int *array, CUstream stream) {
    EXPECT(!cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&array}, NULL));
}

static void nothing(void *unused) { (void)unused; }

static void *work(void *unused) {
    EXPECT(!cuCtxSetCurrent(context));
    int *array = zeros();
    for (int round = 1; round <= 3; round++) {
        launch(array, NULL);
        EXPECT(!cuCtxSynchronize() && array[0] == round && array[COUNT - 1] == round);
    }
    // The agent sees this pointer, which must not hide its leak.
    char *volatile bytes = calloc(1234, 1);
    EXPECT(!cuMemcpyHtoD_v2((CUdeviceptr)array, bytes, 1234));
    if (!strcmp(mistake, "overflow")) bytes[1234] = 1;
    if (strcmp(mistake, "leak")) free(bytes);
    EXPECT(!cuMemFree_v2((CUdeviceptr)array) && !cuCtxSetCurrent(NULL));
    if (!strcmp(mistake, "race")) contested++;
    return unused;
}

static void use_a_graph(void) {
    CUstream stream;
    CUgraph graph;
    int *array = zeros();
    EXPECT(!cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    EXPECT(!cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    launch(array, stream);
    EXPECT(!cuLaunchHostFunc(stream, nothing, NULL) && !cuStreamEndCapture(stream, &graph));
    EXPECT(!cuGraphDestroy(graph) && !cuStreamDestroy_v2(stream));
    EXPECT(cuLaunchHostFunc(stream, nothing, NULL) == CUDA_ERROR_INVALID_HANDLE);
}

static sem_t inside;

static void stay_in_copy(const char *symbol, const uint64_t *words) {
    (void)words;
    if (!strcmp(symbol, "cuMemcpyDtoD_v2"))
        for (sem_post(&inside);;) pause();
}

// What the agent has allocated for this call is still in use at exit.
static void *copy_for_ever(void *array) {
    EXPECT(!cuCtxSetCurrent(context));
    cuMemcpyDtoD_v2((CUdeviceptr)array, (CUdeviceptr)array + 64, 64);
    return NULL;
}

int main(int argc, char **argv) {
    CUmodule module;
    pthread_t threads[2];
    mistake = argc > 1 ? argv[1] : "";
    EXPECT(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
    EXPECT(!cuModuleLoadData(&module, &image));
    EXPECT(!cuModuleGetFunction(&kernel, module, "increment"));
    for (int t = 0; t < 2; t++) EXPECT(!pthread_create(&threads[t], NULL, work, NULL));
    if (!strcmp(mistake, "race")) contested++;
    for (int t = 0; t < 2; t++) EXPECT(!pthread_join(threads[t], NULL));
    if (strcmp(mistake, "busy")) return use_a_graph(), 0;
    sem_init(&inside, 0, 0);
    gpu_sim_observe_calls(stay_in_copy);
    EXPECT(!pthread_create(threads, NULL, copy_for_ever, zeros()) && !sem_wait(&inside));
}
