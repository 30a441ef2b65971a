// Preloaded, it makes the simulated CUDA driver misbehave in the calls that these variables name:
//   WRONG_IN  changes the second argument     HANG_IN  never returns     CRASH_IN  aborts

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void gpu_sim_observe_calls(void (*callback)(const char *symbol, uint64_t *arguments));

static int is_named(const char *variable, const char *symbol) {
    const char *start = getenv(variable);
    return start && strncmp(symbol, start, strlen(start)) == 0;
}

static void misbehave(const char *symbol, uint64_t *arguments) {
    if (is_named("WRONG_IN", symbol)) arguments[1] ^= 1;
    while (is_named("HANG_IN", symbol)) pause();
    if (is_named("CRASH_IN", symbol)) {
        fputs("\033[2Jgiving up in /home/somebody/libdriver.so", stderr);
        abort();
    }
}

__attribute__((constructor)) static void start(void) { gpu_sim_observe_calls(misbehave); }
