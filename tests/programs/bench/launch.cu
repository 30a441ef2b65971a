// What the agent adds to the host's time for an empty launch, with 10,000 allocations live.
//
// A machine drifts by more than that from one second to the next. So the program starts a baseline
// copy, with no agent and no managed memory, and the two take turns on one processor. Their batches
// are too short to fill the GPU's queue, which would time the GPU instead.

#include <sched.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <vector>

#include "bench.h"

constexpr int ALLOCATIONS = 10'000, BATCHES = 300, BATCH = 200;

__global__ void nothing(int *) {}

// Returns the socket that is the baseline's stdin.
static int start_twin() {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    EXPECT_OK(sched_setaffinity(0, sizeof one, &one));
    int ends[2];
    EXPECT_OK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends));
    if (fork() == 0) {
        dup2(ends[1], STDIN_FILENO);
        unsetenv("LD_PRELOAD");
        execl("/proc/self/exe", "launch", "pageable", nullptr);
        _exit(1);
    }
    close(ends[1]);
    return ends[0];
}

static double median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values[values.size() / 2];
}

int main(int argc, char **argv) {
    bool is_twin = argc == 2 && argv[1] == std::string_view("pageable");
    int other = is_twin ? STDIN_FILENO : start_twin();
    start(argc, argv);
    std::deque<Array<int>> arrays;
    for (int made = 0; made < ALLOCATIONS; made++) arrays.emplace_back(THREADS);
    Array<int> &used = arrays[ALLOCATIONS / 2];
    used.host[0] = 41;
    used.upload();
    auto batch = [&] {
        double time = seconds([&] {
            for (int done = 0; done < BATCH; done++) nothing<<<1, 1>>>(used.device);
        });
        finish();
        return time / BATCH;
    };

    std::vector<double> plain, extra;
    for (int turn = 0; turn < BATCHES; turn++) {
        double theirs = 0;
        if (!is_twin || turn > 0) EXPECT_EQ(read(other, &theirs, sizeof theirs), sizeof theirs);
        batch(); // Warms the GPU and the caches after the other process's turn.
        double ours = batch();
        plain.push_back(theirs);
        extra.push_back(ours - theirs);
        if (is_twin || turn + 1 < BATCHES) EXPECT_EQ(write(other, &ours, sizeof ours), sizeof ours);
    }
    add_one<<<1, 1>>>(used.device);
    used.download();
    EXPECT_EQ(used.host[0], 42);
    if (int status; !is_twin) {
        EXPECT(wait(&status) > 0 && status == 0);
        report({{"plain_s", median(plain)}, {"extra_s", median(extra)}});
    }
    std::exit(0); // Freeing them one by one would only lengthen the run.
}
