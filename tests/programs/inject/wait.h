// How the programs here synchronise with their test.
#pragma once

#include <cstdio>

inline void say(const char *line) {
    std::puts(line);
    std::fflush(stdout);
}

// Reports that it is ready for the injection, and returns at the next line of input.
inline void await_injection() {
    char line[16];
    say("ready");
    (void)!std::fgets(line, sizeof line, stdin);
}
