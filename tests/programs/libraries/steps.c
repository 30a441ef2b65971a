// Loads drivers and uses them, by the steps that its arguments name. Each step acts on the driver
// that was opened last, and `other` on the one before that.

#define _GNU_SOURCE

#include <cuda.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <twin.h>
#include <unistd.h>

#include "expect.h"
#include "guard.h"

enum { COUNT = 300007, BYTES = 4 * COUNT };

static void *driver, *other;
static int *array;
// What the array's first element should be. Each of the others is one more than the last.
static int first;

#define TRY(function, ...) ((__typeof__(&function))dlsym(driver, #function))(__VA_ARGS__)
#define CALL(...) EXPECT(TRY(__VA_ARGS__) == CUDA_SUCCESS)

static void increment(struct twin_run *run) {
    int *values;
    memcpy(&values, run->args, sizeof values);
    for (int i = 0; i < COUNT; i++) ++*(int *)twin_reach(run, values + i, sizeof(int));
}

static const struct twin_param params[] = {{0, 8}};
static const struct twin_kernel kernels[] = {{"increment", increment, 1, params}};
static const struct twin_image image = {TWIN_MAGIC, 1, kernels};

static void opened(void *library) {
    if (!library) fprintf(stderr, "%s\n", dlerror());
    EXPECT(library);
    other = driver;
    driver = library;
}

static void open_from_memory(const char *path) {
    char link[64];
    int file = open(path, O_RDONLY), copy = memfd_create("jit", 0);
    while (sendfile(copy, file, NULL, 1 << 30) > 0) {}
    snprintf(link, sizeof link, "/proc/thread-self/fd/%d", copy);
    opened(dlopen(link, RTLD_NOW));
    close(copy);
}

static void start(void) {
    char name[256];
    CUcontext context;
    CALL(cuInit, 0);
    CALL(cuDeviceGetName, name, sizeof name, 0);
    require_safe_managed_memory(name);
    CALL(cuDevicePrimaryCtxRetain, &context, 0);
    CALL(cuCtxSetCurrent, context);
}

static void allocate(void) {
    start();
    CALL(cuMemAllocManaged, (CUdeviceptr *)&array, BYTES, CU_MEM_ATTACH_GLOBAL);
    for (int i = 0; i < COUNT; i++) array[i] = first + i;
}

static CUresult launch(void) {
    CUmodule module;
    CUfunction kernel;
    void *arguments[] = {&array};
    start();
    CALL(cuModuleLoadData, &module, &image);
    CALL(cuModuleGetFunction, &kernel, module, "increment");
    CALL(cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, NULL, arguments, NULL);
    CUresult status = TRY(cuCtxSynchronize);
    first += status == CUDA_SUCCESS;
    return status;
}

// Moves the elements down by one, through device memory.
static void shift(void) {
    CUdeviceptr on_device;
    start();
    CALL(cuMemAlloc_v2, &on_device, BYTES);
    CALL(cuMemcpyHtoD_v2, on_device, array, BYTES);
    CALL(cuMemcpyDtoH_v2, array, on_device + 4, BYTES - 4);
    array[COUNT - 1] = ++first + COUNT - 1;
}

static void check(void) {
    for (int i = 0; i < COUNT; i++) EXPECT(array[i] == first + i);
}

static void *take(void *steps);

static void leave_to_a_new_thread(char **steps) {
    static pthread_t first_thread;
    static char **left;
    pthread_t thread;
    if (!steps) {
        EXPECT(pthread_join(first_thread, NULL) == 0);
        // The join returns a little before the thread has released the process's memory.
        for (char path[8]; readlink("/proc/self/exe", path, sizeof path) > 0;) usleep(100);
        take(left);
    }
    first_thread = pthread_self();
    left = steps;
    EXPECT(pthread_create(&thread, NULL, take, NULL) == 0);
    pthread_exit(NULL);
}

static void *take(void *steps) {
    if (!steps) leave_to_a_new_thread(NULL);
    for (char **step = steps; *step; step++) {
#define IS(name) (strcmp(*step, name) == 0)
        if (IS("open")) opened(dlopen(*++step, RTLD_NOW));
        else if (IS("open-isolated")) opened(dlmopen(LM_ID_NEWLM, *++step, RTLD_NOW));
        else if (IS("open-from-memory")) open_from_memory(*++step);
        else if (IS("close")) EXPECT(dlclose(driver) == 0);
        else if (IS("other")) opened(other);
        else if (IS("remove")) EXPECT(unlink(*++step) == 0);
        else if (IS("rename")) { EXPECT(rename(step[1], step[2]) == 0); step += 2; }
        else if (IS("enter")) EXPECT(chdir(*++step) == 0);
        else if (IS("leave")) leave_to_a_new_thread(step + 1);
        else if (IS("wait")) { puts("ready"); fflush(stdout); getchar(); }
        else if (IS("start")) start();
        else if (IS("try-start")) printf("start: %d\n", TRY(cuInit, 0));
        else if (IS("allocate")) allocate();
        else if (IS("launch")) EXPECT(launch() == CUDA_SUCCESS);
        else if (IS("try-launch")) printf("launch: %d\n", launch());
        else if (IS("try-free")) printf("free: %d\n", TRY(cuMemFree_v2, (CUdeviceptr)array));
        else if (IS("shift")) shift();
        else if (IS("check")) check();
        else if (IS("use")) { allocate(); EXPECT(launch() == CUDA_SUCCESS); check(); }
        else EXPECT(!"a known step");
    }
    puts("right");
    exit(0);
}

int main(int argc, char **argv) {
    EXPECT(argc > 1);
    take(argv + 1);
}
