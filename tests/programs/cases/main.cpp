// Runs the case that the argument names, or lists them all.

#include "case.h"

int main(int argc, char **argv) {
    std::string_view name = argc == 2 ? argv[1] : "";
    if (name == "--list") {
        for (auto &entry : all_cases()) std::puts(entry.first.data());
        return 0;
    }
    auto found = all_cases().find(name);
    if (found == all_cases().end()) {
        std::fprintf(stderr, "usage: %s --list | CASE\n", argv[0]);
        return 2;
    }
    gpu::use_device(0);
    found->second();
    return 0;
}
