// Loads each library in its arguments, and uses it as a driver for each line of its input. A line
// of "-" leaves the rest to a second thread, and ends the first.

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "expect.h"

static void *drivers[8];
static int count;

static __attribute__((noinline)) int call(void *driver, const char *name, void *a, size_t b) {
    return ((int (*)(void *, size_t))dlsym(driver, name))(a, b);
}

static void *serve(void *unused) {
    static const char *const kernel[] = {NULL, "step"};
    char line[16];
    puts("ready"), fflush(stdout);
    while (fgets(line, sizeof line, stdin)) {
        if (*line == '-') {
            pthread_t next;
            EXPECT(!pthread_create(&next, NULL, serve, NULL));
            pthread_exit(NULL);
        }
        size_t address;
        for (int at = 0; at < count; at++) call(drivers[at], "cuMemAlloc_v2", &address, 4096);
        for (int turn = 0; turn < 5 * count; turn++)
            call(drivers[turn % count], "cuLaunchKernel", (void *)kernel, 0);
        printf("did %s", line), fflush(stdout);
    }
    exit(0);
    return unused;
}

int main(int argc, char **argv) {
    for (; count + 1 < argc; count++) EXPECT(drivers[count] = dlopen(argv[count + 1], RTLD_NOW));
    serve(NULL);
}
