// What the programs of valid and invalid hints share. Each prints the code of every call.
#pragma once

#include <cstdio>
#include <vector>

struct Range {
    const char *name;
    char *start;
    size_t size;
};

// `allocate` makes managed memory. The small allocation goes to the fallback.
inline std::vector<Range> ranges(char *(*allocate)(size_t)) {
    const size_t size = 3 << 16, few = 256;
    char *array = allocate(size), *small = allocate(few);
    return {{"whole", array, size},          {"part", array + 4096, 8192},
            {"empty", array, 0},             {"overrun", array + 4096, 2 * size},
            {"small", small, few},           {"small overrun", small, size}};
}
