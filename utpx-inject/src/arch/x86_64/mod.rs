//! x86-64 with the System V calling convention.

pub mod frame;
mod registers;
pub mod stub;

pub use registers::Registers;

/// `syscall; ret`.
pub const SYSCALL_AND_RETURN: &[u8] = &[0x0f, 0x05, 0xc3];
/// `mov $15, %rax; syscall`: glibc's `rt_sigreturn` trampoline.
pub const SIGNAL_RETURN: &[u8] = &[0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05];
/// The bytes below the stack pointer that a leaf function may be using.
pub const RED_ZONE: u64 = 128;
/// `AUDIT_ARCH_X86_64`, as seccomp filters see it.
pub const AUDIT_ARCH: u32 = 0xc000_003e;
/// `NT_X86_XSTATE`: the ptrace register set with the vector state.
pub const VECTOR_REGSET: usize = 0x202;
