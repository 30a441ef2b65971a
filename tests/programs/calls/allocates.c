// Uses the heap and no GPU.

#include <malloc.h>
#include <stdlib.h>

int main(void) {
    for (size_t size = 100; size < 5000; size += 50) {
        char *volatile block = malloc(size);
        block = realloc(block, 2 * size);
        if (malloc_usable_size(block) != 2 * size) return 1;
        free(block);
    }
}
