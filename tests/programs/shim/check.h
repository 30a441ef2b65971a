// Assertions that stay on in every build, and end the program from any thread.
#pragma once

#include <cstdio>
#include <cstdlib>

[[noreturn]] inline void fail_at(const char *file, int line, const char *what, long long actual,
                                 long long expected) {
    std::fprintf(stderr, "%s:%d: %s is %lld, not %lld\n", file, line, what, actual, expected);
    std::_Exit(1);
}

#define EXPECT_EQ(actual, expected)                                                                \
    do {                                                                                           \
        long long actual_ = (long long)(actual), expected_ = (long long)(expected);                \
        if (actual_ != expected_) fail_at(__FILE__, __LINE__, #actual, actual_, expected_);        \
    } while (0)

#define EXPECT(condition) EXPECT_EQ(bool(condition), true)

// For a call that returns 0 on success, as every GPU API's do.
#define EXPECT_OK(call) EXPECT_EQ(call, 0)

// Reads each element on the host. `expected` may use the index `i`.
#define EXPECT_EACH(array, count, expected)                                                        \
    for (size_t i = 0; i < (count); i++) {                                                         \
        long long element_ = (array)[i], wanted_ = (long long)(expected);                          \
        if (element_ == wanted_) continue;                                                         \
        std::fprintf(stderr, "with i = %zu:\n", i);                                                \
        fail_at(__FILE__, __LINE__, #array "[i]", element_, wanted_);                              \
    }
