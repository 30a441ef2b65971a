// Loads the driver and uses it from a task, and prints how many bytes of the task's stack each step
// took. The thread has a cancellation pending throughout.

#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include "../expect.h"
#include "increment.h"

enum { PAINT = 0x5a };

static void *driver, *mpi;
static CUcontext context;
static CUfunction kernel;
static CUstream stream;
static int *array, *other;

#define CALL(name, ...) EXPECT(!((__typeof__(name) *)dlsym(driver, #name))(__VA_ARGS__))
#define ADDRESS(pointer) ((CUdeviceptr)(pointer))

static void load(void) { EXPECT((driver = dlopen("libcuda.so.1", RTLD_NOW))); }

static void set_up(void) {
    CUmodule module;
    CALL(cuInit, 0);
    CALL(cuDevicePrimaryCtxRetain, &context, 0);
    CALL(cuCtxSetCurrent, context);
    CALL(cuModuleLoadData, &module, &image);
    CALL(cuModuleGetFunction, &kernel, module, "increment");
    CALL(cuStreamCreate, &stream, 0);
}

static void allocate(void) {
    CALL(cuMemAllocManaged, (CUdeviceptr *)&array, BYTES, CU_MEM_ATTACH_GLOBAL);
    CALL(cuMemAllocManaged, (CUdeviceptr *)&other, BYTES, CU_MEM_ATTACH_GLOBAL);
    memset(array, 0, BYTES);
}

static void launch(void) {
    void *params[] = {&array};
    CALL(cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, stream, params, NULL);
    CALL(cuStreamSynchronize, stream);
}

static void copy(void) {
    int last;
    CALL(cuMemcpy, ADDRESS(other), ADDRESS(array), BYTES);
    CALL(cuMemcpyDtoH_v2, &last, ADDRESS(other + COUNT - 1), sizeof last);
    EXPECT(last == 1);
}

static void output(void) { CALL(cuMemGetInfo_v2, (size_t *)other, (size_t *)other + 1); }

static void receive(void) {
    int request;
    int (*post)(void *, int, int, int, int, int, int *) = dlsym(RTLD_DEFAULT, "MPI_Irecv");
    int (*wait)(int, int *, void *) = dlsym(RTLD_DEFAULT, "MPI_Waitall");
    EXPECT(!post(other + COUNT / 2, 100, 4, 0, 0, 0, &request) && !wait(1, &request, NULL));
}

static void nothing(void *unused) { (void)unused; }

static void demote(void) {
    CALL(cuLaunchHostFunc, stream, nothing, NULL);
    CALL(cuStreamSynchronize, stream);
    EXPECT(array[COUNT - 1] == 1 && other[COUNT / 2] == 0x07070707);
}

static void release(void) {
    CALL(cuMemFree_v2, ADDRESS(other));
    CALL(cuDevicePrimaryCtxRelease_v2, 0);
}

static void measure(const char *name, void (*step)(void)) {
    static unsigned char stack[1 << 20];
    ucontext_t thread, task;
    memset(stack, PAINT, sizeof stack);
    getcontext(&task);
    task.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    task.uc_link = &thread;
    makecontext(&task, step, 0);
    swapcontext(&thread, &task);
    size_t unused = 0;
    while (stack[unused] == PAINT) unused++;
    char line[64];
    // Not a cancellation point, as `write` is.
    syscall(SYS_write, 1, line, sprintf(line, "%s %zu\n", name, sizeof stack - unused));
}

#define MEASURE(step) measure(#step, step)

static void *run(void *unused) {
    pthread_cancel(pthread_self());
    MEASURE(load), MEASURE(set_up), MEASURE(allocate), MEASURE(launch), MEASURE(copy);
    MEASURE(output), MEASURE(receive), MEASURE(demote), MEASURE(release);
    pthread_testcancel();
    return unused;
}

int main(int argc, char **argv) {
    pthread_t thread;
    void *result;
    EXPECT(argc == 2 && (mpi = dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL)));
    EXPECT(!pthread_create(&thread, NULL, run, NULL) && !pthread_join(thread, &result));
    EXPECT(result == PTHREAD_CANCELED);
}
