// Stress tests on the stub driver, whose path is LIBRARY:
//
//   storm LIBRARY THREADS CALLS  each thread launches that often, after a line on stdin or its end
//   storm LIBRARY paced          allocates and launches in bursts, for some seconds
//   storm LIBRARY lease          maps the library while nobody else can open it

#define _GNU_SOURCE

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "expect.h"

static int (*launch)(const void *);
static long calls;

static void *run(void *unused) {
    static char name[] = "_Z5stormv";
    static const char *kernel[] = {NULL, name};
    for (long i = 0; i < calls; i++) EXPECT(launch(kernel) == 0);
    return unused;
}

static void pause_after(const char *word) {
    EXPECT(puts(word) >= 0 && fflush(stdout) == 0);
    getchar();
}

static void *load(const char *library) {
    void *driver = dlopen(library, RTLD_NOW);
    EXPECT(driver && (launch = (int (*)(const void *))dlsym(driver, "cuLaunchKernel")));
    return driver;
}

static void storm(const char *library, int count, long calls_each) {
    void *driver = load(library);
    pthread_t threads[count];
    calls = calls_each;
    pause_after("ready");
    for (int i = 0; i < count; i++) EXPECT(pthread_create(&threads[i], NULL, run, NULL) == 0);
    for (int i = 0; i < count; i++) EXPECT(pthread_join(threads[i], NULL) == 0);
    pause_after("stormed");
    EXPECT(dlclose(driver) == 0);
    pause_after("closed");
}

static void paced(const char *library) {
    enum { BURSTS = 500 };
    int (*allocate)(size_t *, size_t) = dlsym(load(library), "cuMemAlloc_v2");
    size_t address;
    calls = 300;
    for (int i = 0; i < BURSTS; i++) {
        EXPECT(allocate(&address, 8) == 0);
        run(NULL);
        usleep(6000);
    }
    printf("made %ld", BURSTS * calls);
    pause_after("");
}

static void lease(const char *library) {
    int file = open(library, O_RDONLY);
    signal(SIGIO, SIG_IGN);
    EXPECT(fcntl(file, F_SETLEASE, F_WRLCK) == 0);
    EXPECT(mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0) != MAP_FAILED);
    pause_after("leased");
}

int main(int argc, char **argv) {
    EXPECT(argc > 2);
    if (strcmp(argv[2], "paced") == 0) paced(argv[1]);
    else if (strcmp(argv[2], "lease") == 0) lease(argv[1]);
    else storm(argv[1], atoi(argv[2]), atol(argv[3]));
}
