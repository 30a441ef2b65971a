// storm LIBRARY THREADS CALLS: each thread launches that often on the stand-in driver, once a line
// has come on stdin or it is closed. With `lease` in place of the numbers, the library is mapped
// while nobody else can open it. With `paced`, it allocates and launches in bursts for some seconds.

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

int main(int argc, char **argv) {
    if (argc == 3 && strcmp(argv[2], "lease") == 0) {
        int file = open(argv[1], O_RDONLY);
        signal(SIGIO, SIG_IGN);
        EXPECT(fcntl(file, F_SETLEASE, F_WRLCK) == 0);
        EXPECT(mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0) != MAP_FAILED);
        pause_after("leased");
        return 0;
    }
    EXPECT(argc > 2);
    void *driver = dlopen(argv[1], RTLD_NOW);
    EXPECT(driver && (launch = (int (*)(const void *))dlsym(driver, "cuLaunchKernel")));
    if (argc == 3) {
        int (*allocate)(size_t *, size_t) = (int (*)(size_t *, size_t))dlsym(driver, "cuMemAlloc_v2");
        size_t address;
        calls = 300;
        for (int i = 0; i < 500; i++, usleep(6000)) EXPECT(allocate(&address, 8) == 0 && !run(NULL));
        printf("made %ld", 500 * calls);
        pause_after("");
        return 0;
    }
    int count = atoi(argv[2]);
    pthread_t threads[count];
    calls = atol(argv[3]);
    pause_after("ready");
    for (int i = 0; i < count; i++) EXPECT(pthread_create(&threads[i], NULL, run, NULL) == 0);
    for (int i = 0; i < count; i++) EXPECT(pthread_join(threads[i], NULL) == 0);
    pause_after("stormed");
    EXPECT(dlclose(driver) == 0);
    pause_after("closed");
}
