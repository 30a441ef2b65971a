// caller COUNT: for each line on stdin, launches that often on the stub driver, and answers
// with the seconds that one launch took, in JSON.

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

int cuLaunchKernel(const void *kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   unsigned, void *stream, void **params, void **extra);

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    long count = atol(argv[1]);
    static char name[] = "_Z7nothingv";
    static const char *kernel[] = {NULL, name};
    puts("ready");
    while (fflush(stdout) == 0 && getchar() == '\n') {
        double start = now();
        for (long done = 0; done < count; done++)
            if (cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL) != 0) return 1;
        printf("{\"seconds\":%.12f}\n", (now() - start) / count);
    }
    return 0;
}
