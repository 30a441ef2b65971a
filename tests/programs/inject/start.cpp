// Allocates before `main`, and prints what it sees of its start.

#include <elf.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "../cases/case.h"
#include "wait.h"

static int *early = (gpu::use_device(0), host_counted(5'003));

int main(int argc, char **argv, char **environment) {
    gpu::run(add, early, 5'003, 1);
    EXPECT_EACH(early, 5'003, i + 1);
    for (int fd = 3; fd < 100; fd++) {
        char link[32], path[256] = "";
        std::snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
        if (readlink(link, path, sizeof path - 1) > 0) std::printf("descriptor %s\n", path);
    }
    for (int i = 1; i < argc; i++) std::printf("argument %s\n", argv[i]);
    for (; *environment; environment++) std::printf("variable %s\n", *environment);

    // As Go's runtime finds it.
    auto *entry = reinterpret_cast<Elf64_auxv_t *>(environment + 1);
    while (entry->a_type != AT_NULL && entry->a_type != AT_ENTRY) entry++;
    EXPECT_EQ(entry->a_un.a_val, getauxval(AT_ENTRY));
    say("right");
}
