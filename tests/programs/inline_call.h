// A system call that no wrapper sees, as a library that is built without libc makes it.
#pragma once

// Returns a negative errno for an error.
static inline long inline_call(long number, long a, long b, long c, long d, long e) {
#ifdef __HIP_DEVICE_COMPILE__
    return number + a + b + c + d + e;
#else
    __asm__ volatile("mov %4, %%r10; mov %5, %%r8; xor %%r9d, %%r9d; syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(d), "r"(e)
                     : "rcx", "r8", "r9", "r10", "r11", "memory");
    return number;
#endif
}
