// Pointers that reach a kernel through memory, and pointers that a kernel leaves in memory.

#include "case.h"

// Links the nodes, has a kernel walk the list, and checks what it left.
static void walk(const std::vector<Node *> &nodes) {
    Node *head = nullptr;
    for (Node *node : nodes) {
        *node = {head, 2};
        head = node;
    }
    gpu::run(accumulate_list, head);
    size_t visited = 0;
    for (Node *node = head; node; node = node->next) EXPECT_EQ(node->value, 2 * ++visited);
    EXPECT_EQ(visited, nodes.size());
}

// A list that goes from pool to pool in turn, and through all their blocks.
static void walk_through_pools(size_t pool_count) {
    constexpr size_t NODES = 1000, STRIDE = 50;
    std::vector<Node *> pools(pool_count), nodes;
    for (Node *&pool : pools) pool = gpu::managed<Node>(NODES * STRIDE);
    for (size_t i = 0; i < NODES; i++) nodes.push_back(pools[i % pool_count] + i * STRIDE);
    walk(nodes);
}

CASE(list_within_one_allocation_is_walked) { walk_through_pools(1); }

CASE(list_across_two_allocations_is_walked) { walk_through_pools(2); }

CASE(list_of_separate_small_nodes_is_walked) {
    // The last node of the list is in a large allocation, which only the small ones lead to.
    std::vector<Node *> nodes{gpu::managed<Node>(N) + N / 2};
    while (nodes.size() < 50) nodes.push_back(gpu::managed<Node>(1));
    walk(nodes);
}

CASE(small_struct_leads_a_kernel_to_an_array) {
    for (int *a : {host_counted(), device_counted()}) {
        Span *span = gpu::managed<Span>(1);
        *span = {a + 1, N - 1};
        gpu::run(add_through, span, 3);
        EXPECT_EQ(span->start, a + 1);
        EXPECT_ON_BOTH_SIDES(a, N, i == 0 ? 0 : i + 3);
    }
}

CASE(pointer_table_in_device_memory_leads_to_the_arrays) {
    int *arrays[] = {host_counted(), device_counted()};
    int **table = gpu::device<int *>(2);
    gpu::copy(table, arrays, sizeof arrays, Direction::ToDevice);
    for (int round = 1; round <= 2; round++) {
        gpu::run(add_to_each, table, 2, N);
        for (int *a : arrays) EXPECT_EACH(a, N, i + round);
    }
}

CASE(pointer_stored_by_a_kernel_is_valid_on_the_host) {
    int *a = host_counted(), **place = gpu::managed<int *>(N);
    gpu::run(store_pointer, place, a + 5);
    EXPECT_EQ(*place - a, 5);
}

// Puts `a` in a managed table, and has a kernel add 1 to it through the table.
static void add_by_table(int *a) {
    int **table = gpu::managed<int *>(N);
    table[N / 2] = a;
    gpu::run(add_to_each, table + N / 2, 1, N);
}

CASE(array_is_put_in_a_table_after_a_launch) {
    int *a = host_counted();
    gpu::run(add, a, N, 1);
    add_by_table(a);
    gpu::run(add, a, N, 1);
    EXPECT_EACH(a, N, i + 3);
}

CASE(array_is_put_in_a_table_after_a_kernel_kept_it) {
    int *a = host_counted();
    gpu::run(keep, a + 10);
    add_by_table(a);
    gpu::run(double_first_of_kept);
    EXPECT_EACH(a, N, i == 10 ? 22 : i + 1);
}

CASE(struct_points_at_its_own_start) {
    for (size_t count : {size_t(1), size_t(1000), N}) {
        Node *node = gpu::managed<Node>(count);
        *node = {node, 5};
        gpu::run(add_to_next, node);
        EXPECT_EQ(node->value, 6);
        EXPECT_EQ(node->next, node);
    }
}

CASE(graph_follows_a_small_struct_to_another_array) {
    int *a = host_counted(), *b = device_counted(2 * N);
    Span *span = gpu::managed<Span>(1);
    *span = {a, N};
    gpu::Stream stream = gpu::create_stream(Blocking::No);
    gpu::begin_capture(stream);
    gpu::launch(stream, add_through, span, 1);
    gpu::Graph graph = gpu::end_capture(stream, 1);
    for (int *array : {a, b}) {
        span->start = array;
        gpu::launch(graph, stream);
        gpu::synchronize(stream);
        EXPECT_EACH(array, N, i + 1);
    }
}
