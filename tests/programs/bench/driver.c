// A stub libcuda.so.1 whose launch does nothing, so that a loop over it times a uprobe. It has
// NVIDIA's prologue, and with -DENDBR that of a library built with -fcf-protection.

#ifdef ENDBR
#define LANDING "endbr64\n"
#else
#define LANDING ""
#endif

__asm__(".text\n"
        ".globl cuLaunchKernel\n"
        ".type cuLaunchKernel, @function\n"
        "cuLaunchKernel:\n" LANDING "push %rbp\n"
        "mov %rsp, %rbp\n"
        "push %r12\n"
        "sub $8, %rsp\n"
        "xor %eax, %eax\n"
        "add $8, %rsp\n"
        "pop %r12\n"
        "pop %rbp\n"
        "ret\n"
        ".size cuLaunchKernel, . - cuLaunchKernel\n");
