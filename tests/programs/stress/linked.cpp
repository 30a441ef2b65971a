// Usage: linked NODE_BYTES LAUNCHES alone|array|graph
//
// Links 400 managed blocks, and passes the first to each launch. With `array`, another allocation
// is mirrored meanwhile; with `graph`, a graph also has that one's device address. Prints the
// host's mean time in a launch, over all of them and over the last tenth.

#include <chrono>
#include <string>

#include "../cases/case.h"

constexpr size_t NODES = 400;

int main(int argc, char **argv) {
    EXPECT_EQ(argc, 4);
    size_t node_bytes = std::stoul(argv[1]), launches = std::stoul(argv[2]);
    std::string_view company = argv[3];
    gpu::use_device(0);
    Node *head = nullptr;
    for (size_t i = 0; i < NODES; i++) {
        Node *node = gpu::managed<Node>(node_bytes / sizeof(Node));
        *node = {head, 0};
        head = node;
    }
    gpu::run(add_to_next, head);

    int *array = company == "alone" ? nullptr : device_counted();
    gpu::Stream stream = gpu::create_stream(Blocking::No);
    gpu::Graph graph{};
    if (company == "graph") {
        gpu::begin_capture(stream);
        gpu::launch(stream, add, array, N, 1);
        graph = gpu::end_capture(stream, 1);
    }

    using Clock = std::chrono::steady_clock;
    std::chrono::duration<double, std::micro> all{}, last{};
    size_t tenth = (launches + 9) / 10;
    for (size_t left = launches; left > 0; left--) {
        Clock::time_point start = Clock::now();
        gpu::launch(stream, add_to_next, head);
        Clock::duration taken = Clock::now() - start;
        all += taken;
        if (left <= tenth) last += taken;
        gpu::synchronize(stream);
    }
    EXPECT_EQ(head->next->value, int(launches + 1));
    std::printf("%.1f us a launch, %.1f at the end\n", all.count() / launches, last.count() / tenth);

    if (company == "graph") {
        gpu::launch(graph, stream);
        gpu::synchronize(stream);
    }
    if (array) {
        // However the search has fared, a pointer that is stored now must work.
        EXPECT_EACH(array, N, i + (company == "graph"));
        Node *last_node = gpu::managed<Node>(N);
        head->next = last_node;
        gpu::run(add_to_next, head);
        EXPECT_EQ(last_node->value, 1);
    }
    return 0;
}
