// Changes the driver's code as other tools do. Each line of input is a step:
//
//   near, far  Hook the memory functions as UCX does, with a jump of 5 or 12 bytes.
//   pinned     The same, with the long jump, in a function that has driver 535's prologue.
//   replace    Write a jump over the start of cuLaunchKernel, whatever is there.
//   unprotect  Make the memory functions writable, as they are while UCX patches them.
//   protect    Undo that.
//   distant    Map a file with the name of UCX's library, out of a short jump's reach.
//   probe      Set uprobes on the first byte of the memory functions, as bpftrace does.
//   await      Wait for utpx's probes in them.
//   work       Use the driver, and check that the hooks saw the program's calls and no others.

#define _GNU_SOURCE

#include <fcntl.h>
#include <linux/perf_event.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "work.h"

enum { PAGE = 4096, MANAGED = 0, DEVICE, FREE, PINNED, FUNCTIONS };

typedef int (*Function)(long, long, long);

static void *const functions[] = {cuMemAllocManaged, cuMemAlloc_v2, cuMemFree_v2,
                                  cuMemAllocHost_v2};
static const int calls_in_work[] = {2, 1, 2, 1};
static Function originals[FUNCTIONS];
static int seen[FUNCTIONS], is_replaced;
static uint8_t *spare_code;

#define HOOK(index)                                                                                \
    static int hook_##index(long a, long b, long c) {                                              \
        int status = originals[index](a, b, c);                                                    \
        __atomic_fetch_add(&seen[index], 1, __ATOMIC_RELAXED);                                     \
        return status;                                                                             \
    }
HOOK(0) HOOK(1) HOOK(2) HOOK(3)
static const Function hooks[] = {hook_0, hook_1, hook_2, hook_3};

static int replacement(void) { return 77; }

static void emit(const void *bytes, size_t len) { spare_code = mempcpy(spare_code, bytes, len); }

// The 32-bit distance to `target` from the end of an instruction with `rest` more bytes.
static void emit_distance(const uint8_t *target, int rest) {
    emit(&(int32_t){target - (spare_code + 4 + rest)}, 4);
}

static void make_room_near_the_driver(void) {
    uintptr_t hint = (uintptr_t)functions[0] & -PAGE;
    do {
        spare_code = mmap((void *)(hint -= PAGE), PAGE, PROT_READ | PROT_WRITE | PROT_EXEC,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    } while (spare_code == MAP_FAILED);
}

// Copies one instruction and returns its length. Like UCX, it knows only a few, and neither `int3`
// nor `jmp`.
static int move_instruction(const uint8_t *at) {
    int len = *at == 0x55                      ? 1
              : !memcmp(at, "\x41\x54", 2)     ? 2
              : !memcmp(at, "\x48\x89\xe5", 3) ? 3
              : !memcmp(at, "\x48\x83\xec", 3) ? 4
                                               : 0;
    if (len) return emit(at, len), len;
    if (*at == 0x74) return emit("\x0f\x84", 2), emit_distance(at + 2 + (int8_t)at[1], 0), 2;
    EXPECT(!memcmp(at, "\x81\x3d", 2));
    int32_t distance;
    memcpy(&distance, at + 2, 4);
    return emit(at, 2), emit_distance(at + 10 + distance, 4), emit(at + 6, 4), 10;
}

static void protect(uint8_t *function, int may_write) {
    uint8_t *page = (uint8_t *)((uintptr_t)function & -PAGE);
    EXPECT(!mprotect(page, function + 12 - page, PROT_READ | PROT_EXEC | may_write));
}

static void write_jump(uint8_t *function, void *target, int len) {
    uint8_t jump[12] = {0x48, 0xb8, [10] = 0xff, 0xe0};
    memcpy(jump + 2, &target, 8);
    if (len == 5) {
        int32_t distance = spare_code - (function + 5);
        emit(jump, sizeof jump);
        jump[0] = 0xe9;
        memcpy(jump + 1, &distance, 4);
    }
    protect(function, PROT_WRITE);
    memcpy(function, jump, len);
    protect(function, 0);
}

static void hook(int index, int len) {
    uint8_t *function = functions[index], *resume = function;
    originals[index] = (Function)spare_code;
    while (resume < function + len) resume += move_instruction(resume);
    emit("\xe9", 1);
    emit_distance(resume, 0);
    write_jump(function, hooks[index], len);
}

static void replace(void) {
    write_jump((void *)cuLaunchKernel, replacement, 5);
    is_replaced = 1;
}

static void probe(const uint8_t *function) {
    struct perf_event_attr event = {.size = sizeof event};
    FILE *type = fopen("/sys/bus/event_source/devices/uprobe/type", "r");
    FILE *maps = fopen("/proc/self/maps", "r");
    EXPECT(type && maps && fscanf(type, "%u", &event.type) == 1);
    char line[PAGE], path[PAGE];
    uintptr_t from, to, offset, address = (uintptr_t)function;
    do {
        EXPECT(fgets(line, sizeof line, maps));
    } while (sscanf(line, "%lx-%lx %*s %lx %*s %*s %[^\n]", &from, &to, &offset, path) != 4 ||
             address < from || address >= to);
    event.uprobe_path = (uintptr_t)path;
    event.probe_offset = address - from + offset;
    EXPECT(syscall(SYS_perf_event_open, &event, 0, -1, -1, 0) >= 0 && *function == 0xcc);
}

static int has_probes(void) {
    const volatile uint8_t *managed = functions[MANAGED], *device = functions[DEVICE],
                           *freeing = functions[FREE], *pinned = functions[PINNED];
    return managed[20] == 0xcc && managed[37] == 0xcc && device[12] == 0xcc &&
           freeing[20] == 0xcc && freeing[37] == 0xcc && pinned[10] == 0xcc;
}

static void map_distant_library(void) {
    int file = open("libucm_cuda.so.0", O_CREAT | O_RDONLY, 0700);
    EXPECT(mmap(0, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_32BIT, file, 0) != MAP_FAILED);
}

static void work_and_check(int round) {
    memset(seen, 0, sizeof seen);
    work(round);
    for (int i = 0; i < FUNCTIONS; i++) EXPECT(seen[i] == (originals[i] ? calls_in_work[i] : 0));
    if (is_replaced) EXPECT((int)cuLaunchKernel(0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0) == 77);
}

int main(void) {
    make_room_near_the_driver();
    start();
    say("step", 0);
    char step[16];
    for (int number = 1; scanf("%15s", step) == 1; number++) {
        for (int i = 0; i < PINNED; i++) {
            if (!strcmp(step, "near")) hook(i, 5);
            if (!strcmp(step, "far")) hook(i, 12);
            if (!strcmp(step, "probe")) probe(functions[i]);
            if (!strcmp(step, "unprotect")) protect(functions[i], PROT_WRITE);
            if (!strcmp(step, "protect")) protect(functions[i], 0);
        }
        if (!strcmp(step, "near")) hook(PINNED, 5);
        if (!strcmp(step, "pinned")) hook(PINNED, 12);
        if (!strcmp(step, "replace")) replace();
        if (!strcmp(step, "distant")) map_distant_library();
        while (!strcmp(step, "await") && !has_probes()) usleep(1000);
        if (!strcmp(step, "work")) work_and_check(number);
        say("step", number);
    }
    return 0;
}
