// Holds an idle context until stdin closes, so that no timed program pays for waking the GPU.

#include "../shim/check.h"

int main() {
    EXPECT_OK(cudaFree(nullptr));
    EXPECT(std::puts("ready") >= 0 && std::fflush(stdout) == 0);
    std::getchar();
}
