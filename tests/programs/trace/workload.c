// Makes known numbers of driver calls for the tracer to count. The first argument names a scenario.

#define _GNU_SOURCE

#include <fcntl.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "confine.h"
#include "guard.h"
#include "scenario.h"

static CUdeviceptr allocate_managed(size_t bytes) {
    char name[256];
    CUdeviceptr address;
    CHECK(cuDeviceGetName(name, sizeof name, 0));
    require_safe_managed_memory(name);
    CHECK(cuMemAllocManaged(&address, bytes, CU_MEM_ATTACH_GLOBAL));
    return address;
}

static void run_threads(int count, void *(*body)(void *), void *data) {
    pthread_t threads[count];
    for (int i = 0; i < count; i++) EXPECT(pthread_create(&threads[i], NULL, body, data) == 0);
    for (int i = 0; i < count; i++) EXPECT(pthread_join(threads[i], NULL) == 0);
}

static void await(pid_t child) {
    int status;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
}

static void launches(void) {
    start();
    launch(tick, atoi(arguments[0]));
}

static void *churn(void *unused) {
    CHECK(cuCtxSetCurrent(context));
    for (int round = 0; round < 100; round++) {
        CUdeviceptr scratch = allocate(4096);
        launch(tick, 20);
        CHECK(cuMemFree_v2(scratch));
    }
    return unused;
}

static void threads(void) {
    start();
    run_threads(8, churn, NULL);
}

static void *release(void *address) {
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuMemFree_v2((CUdeviceptr)address));
    return NULL;
}

// Prints the pitch.
static void memory(void) {
    static char pages[8192] __attribute__((aligned(4096)));
    CUdeviceptr address;
    size_t pitch;
    void *pinned;
    start();
    CUdeviceptr kept = allocate(1000);
    EXPECT(cuMemAlloc_v2(&address, 1ull << 50) == CUDA_ERROR_OUT_OF_MEMORY);
    EXPECT(cuMemFree_v2(kept + 8) == CUDA_ERROR_INVALID_VALUE);
    CHECK(cuMemAllocPitch_v2(&address, &pitch, 100, 30, 4));
    run_threads(1, release, (void *)address);
    CHECK(cuMemAllocHost_v2(&pinned, 500));
    CHECK(cuMemHostRegister_v2(pages, sizeof pages, 0));
    CHECK(cuMemHostUnregister(pages));
    CHECK(cuMemFree_v2(allocate_managed(MIB)));

    // Not the last reference, so this frees nothing.
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuDevicePrimaryCtxRelease_v2(0));
    printf("%zu", pitch);
}

static void copies(void) {
    static char host[MIB];
    start();
    CUdeviceptr a = allocate(MIB), b = allocate(MIB);
    CHECK(cuMemcpyHtoD_v2(a, host, 1));
    CHECK(cuMemcpy(a + 5, (CUdeviceptr)host, 10));
    CHECK(cuMemcpyDtoHAsync_v2(host, a, 2, NULL));
    CHECK(cuMemcpyAsync((CUdeviceptr)host, b, 20, NULL));
    CHECK(cuMemcpyDtoD_v2(b, a, 3));
    EXPECT(cuMemcpyDtoD_v2(b, a, 2 * MIB) != CUDA_SUCCESS);
    CHECK(cuMemcpy2D_v2(&(CUDA_MEMCPY2D){
        .srcMemoryType = CU_MEMORYTYPE_HOST, .srcHost = host, .srcPitch = 64,
        .dstMemoryType = CU_MEMORYTYPE_DEVICE, .dstDevice = a, .dstPitch = 64,
        .WidthInBytes = 25, .Height = 4}));
    CHECK(cuMemcpy3D_v2(&(CUDA_MEMCPY3D){
        .srcMemoryType = CU_MEMORYTYPE_UNIFIED, .srcDevice = a, .srcPitch = 64, .srcHeight = 8,
        .dstMemoryType = CU_MEMORYTYPE_UNIFIED, .dstDevice = b, .dstPitch = 64, .dstHeight = 8,
        .WidthInBytes = 20, .Height = 5, .Depth = 3}));
    CHECK(cuMemsetD32_v2(a, 0, 11));
    CHECK(cuMemsetD2D8_v2(a, 64, 0, 7, 9));
}

static void names(void) {
    static char long_name[10001];
    CUmodule module;
    CUlibrary library;
    CUkernel kernel;
    CUfunction function;
    start();
    CUfunction first = load("first", &module);
    launch(first, 7);
    CHECK(cuModuleUnload(module));
    EXPECT(load("second", &module) == first);
    launch(first, 6);

    CHECK(cuLibraryLoadData(&library, image_of("_Z3addIfEvPT_"), NULL, NULL, 0, NULL, NULL, 0));
    CHECK(cuLibraryGetKernel(&kernel, library, "_Z3addIfEvPT_"));
    CHECK(cuKernelGetFunction(&function, kernel));
    launch(function, 4);
    CHECK(cuLaunchKernelEx(&(CUlaunchConfig){1, 1, 1, 1, 1, 1, 0, NULL, NULL, 0},
                           (CUfunction)kernel, NULL, NULL));

    launch(load("a\"b\n\033[2J\377", &module), 3);
    launch(load(memset(long_name, 'k', sizeof long_name - 1), &module), 2);
    EXPECT(prctl(PR_SET_NAME, "x\033[H\n\376") == 0);
}

static void failed_launch(void) {
    start();
    launch(tick, 2);
    EXPECT(cuLaunchKernel(NULL, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL) != CUDA_SUCCESS);
}

static void managed(void) {
    start();
    CUdeviceptr array = allocate_managed(MIB);
    if (arguments[0]) {
        CUmemLocation device = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
        CHECK(cuMemPrefetchAsync_v2(array, MIB, device, 0, NULL));
    }
    launch(tick, 10);
}

static void reset(void) {
    start();
    allocate(1000);
    CHECK(cuDevicePrimaryCtxReset_v2(0));
    start();
    allocate(30);
}

static void exec(void) {
    start();
    allocate(1000);
    launch(tick, 3);
    execl("/proc/self/exe", "workload", "launches", "4", NULL);
    EXPECT(!"a failed exec");
}

// Children that do not exec: the nth makes n launches.
static void forks(void) {
    pid_t children[20];
    for (int i = 0; i < 20; i++) {
        if ((children[i] = fork()) != 0) continue;
        start();
        launch(tick, i + 1);
        _exit(0);
    }
    for (int i = 0; i < 20; i++) await(children[i]);
}

// Two children in turn with one pid. It needs a pid namespace of its own.
static void reused_pid(void) {
    for (int i = 1; i <= 2; i++) {
        FILE *last = fopen("/proc/sys/kernel/ns_last_pid", "w");
        EXPECT(last && fputs("999", last) >= 0 && fclose(last) == 0);
        pid_t child = fork();
        if (child == 0) {
            CUmodule module;
            start();
            launch(load(i == 1 ? "earlier" : "later", &module), i);
            _exit(0);
        }
        EXPECT(child == 1000);
        await(child);
        // No real machine runs through all of its pids faster than this.
        usleep(500 * 1000);
    }
}

static void *launch_some(void *times) {
    CHECK(cuCtxSetCurrent(context));
    launch(tick, *(int *)times);
    return NULL;
}

// For each number on stdin, makes that many launches in a new thread.
static void serve(void) {
    start();
    printf("ready %d\n", getpid());
    for (int times; fflush(stdout) == 0 && scanf("%d", &times) == 1;) {
        run_threads(1, launch_some, &times);
        CHECK(cuMemFree_v2(allocate(64)));
        printf("made %d\n", times);
    }
}

// After a line on stdin, looks up a long name more often than the tracer's buffer has room for.
static void flood(void) {
    static char name[5000];
    CUmodule module;
    start();
    CUfunction function = load(memset(name, 'k', sizeof name - 1), &module);
    EXPECT(puts("ready") >= 0 && fflush(stdout) == 0 && getchar() == '\n');
    for (int i = 0; i < 4000; i++) CHECK(cuModuleGetFunction(&function, module, name));
    EXPECT(puts("flooded") >= 0 && fflush(stdout) == 0);
}

// Dies on the system call that uretprobes make on some kernels, as under an older allow-list.
static void seccomp(void) {
    enum { SYS_URETPROBE = 335 };
    EXPECT(confine(SYS_URETPROBE, SECCOMP_RET_KILL_PROCESS) == 0);
    start();
    allocate(1000);
}

// A write lease is refused while any other process has the file open.
static void leases(void) {
    for (int i = 0; i < 2000; i++) {
        int file = open("leased", O_RDWR | O_CREAT, 0600);
        EXPECT(file >= 0 && fcntl(file, F_SETLEASE, F_WRLCK) == 0 && close(file) == 0);
    }
}

// Two launches whose every dimension differs, and calls of the other kinds.
static void shapes(void) {
    CUstream stream;
    start();
    CHECK(cuStreamCreate(&stream, 0));
    printf("%p", (void *)stream);
    CHECK(cuLaunchKernel(tick, 7, 3, 2, 64, 2, 1, 48, stream, NULL, NULL));
    CHECK(cuLaunchKernelEx(&(CUlaunchConfig){7, 3, 2, 64, 2, 1, 48, stream, NULL, 0}, tick, NULL,
                           NULL));
    CUdeviceptr array = allocate(4096);
    CHECK(cuMemsetD32Async(array, 0, 5, stream));
    CHECK(cuStreamSynchronize(stream));
    EXPECT(cuMemFree_v2(array + 1) == CUDA_ERROR_INVALID_VALUE);
    CHECK(cuMemFree_v2(array));
}

int main(int argc, char **argv) {
    static const struct scenario scenarios[] = {
        SCENARIO(launches), SCENARIO(threads), SCENARIO(memory),     SCENARIO(copies),
        SCENARIO(names),    SCENARIO(managed), SCENARIO(reset),      SCENARIO(failed_launch),
        SCENARIO(exec),     SCENARIO(forks),   SCENARIO(reused_pid), SCENARIO(serve),
        SCENARIO(seccomp),  SCENARIO(flood),   SCENARIO(leases),     SCENARIO(shapes),
        {0},
    };
    return play(scenarios, argc, argv);
}
