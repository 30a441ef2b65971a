// How the programs here take turns with their test.
#pragma once

#include <cstdio>

inline void say(const char *line) {
    std::puts(line);
    std::fflush(stdout);
}

// Says that the agent may come, and returns at the next line of input.
inline void await_injection() {
    char line[16];
    say("ready");
    (void)!std::fgets(line, sizeof line, stdin);
}
