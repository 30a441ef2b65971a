// Threads start and exit, and each makes a hooked call, once more as it exits. No mapping leaks.

#include <cuda.h>
#include <pthread.h>

#include "../expect.h"

static pthread_key_t key;

static void call(void *unused) { EXPECT(unused && cuMemFree_v2(1) != CUDA_SUCCESS); }

static void *run(void *unused) {
    call(&key);
    pthread_setspecific(key, &key);
    return unused;
}

static int mappings_after(int threads) {
    for (pthread_t thread; threads--;)
        EXPECT(!pthread_create(&thread, NULL, run, NULL) && !pthread_join(thread, NULL));
    FILE *maps = fopen("/proc/self/maps", "r");
    int count = 0;
    for (int letter; (letter = getc(maps)) != EOF;) count += letter == '\n';
    fclose(maps);
    return count;
}

int main(void) {
    EXPECT(!cuInit(0) && !pthread_key_create(&key, call));
    int before = mappings_after(1);
    EXPECT(mappings_after(100) <= before + 2);
}
