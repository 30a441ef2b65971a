// Says that it is ready while it is still starting: before libc's constructor, or with `again N`
// before it replaces itself N times. It then waits for a line, and checks how it was started.

#define _GNU_SOURCE

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "expect.h"

static void before_libc(int argc, char **argv) {
    if (argc == 1 || strcmp(argv[1], "again") == 0) EXPECT(write(1, "ready\n", 6) == 6);
    if (argc == 1) usleep(700000);
}

__attribute__((section(".preinit_array"), used)) static void *const entry = before_libc;

int main(int argc, char **argv) {
    if (argc == 3 && atoi(argv[2]) > 0) {
        char left[16];
        snprintf(left, sizeof left, "%d", atoi(argv[2]) - 1);
        EXPECT(execl(argv[0], argv[0], "more", left, NULL) == 0);
    }
    getchar();
    EXPECT(getenv("GPU_SIM_COUNTERS") && strcmp(program_invocation_name, argv[0]) == 0);
    puts("right");
    return 0;
}
