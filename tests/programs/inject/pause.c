// Preloaded into a program, which then waits in a constructor until it has had a line of input.

#include <stdlib.h>
#include <unistd.h>

__attribute__((constructor)) static void pause_for_injection(void) {
    char line;
    unsetenv("LD_PRELOAD");
    if (write(1, "ready\n", 6) != 6 || read(0, &line, 1) < 0) _exit(1);
}
