//! `syscall`, by which programs and libraries such as libaio bypass libc's wrappers.

#![allow(unsafe_code)]
#![allow(non_upper_case_globals, reason = "libc names the numbers so")]

use libc::*;

use super::buffers::Buffer::{Items, Path, Value, Vector};
use super::buffers::{self, with_guessed_holds, with_holds};
use super::entry::Call;
use super::{aio, limits, mappings, uring};
use crate::arch::SYS_IO_PGETEVENTS;
use crate::interpose::io;

/// Sends each system call to the handler of libc's function for it.
pub fn route(call: &Call) -> Option<u64> {
    let number = call.number()?.cast_signed();
    // SAFETY: the number says which call it is, and the arguments are the program's.
    unsafe {
        match number {
            SYS_futex => with_holds(call, &[Value(0)]),

            SYS_mmap => mappings::map(call),
            SYS_munmap => mappings::unmap(call),
            SYS_mremap => mappings::remap(call),
            SYS_mprotect => mappings::protect(call),
            SYS_pkey_mprotect => mappings::protect_with_key(call),
            SYS_madvise => mappings::advise(call),
            SYS_mlock | SYS_mlock2 | SYS_munlock => mappings::lock(call),

            SYS_getrlimit => limits::get(call),
            SYS_setrlimit => limits::set(call),
            SYS_prlimit64 => limits::exchange(call),

            SYS_io_setup => aio::set_up(call),
            SYS_io_submit => aio::submit(call),
            SYS_io_getevents | SYS_IO_PGETEVENTS => aio::get_events(call),
            SYS_io_destroy => aio::destroy(call),
            SYS_io_uring_setup => uring::set_up(call),
            SYS_io_uring_enter => uring::enter(call),
            SYS_io_uring_register => uring::register(call),

            SYS_read | SYS_write | SYS_pread64 | SYS_pwrite64 | SYS_readv | SYS_writev
            | SYS_preadv | SYS_pwritev | SYS_preadv2 | SYS_pwritev2 | SYS_recvfrom | SYS_sendto
            | SYS_recvmsg | SYS_sendmsg | SYS_recvmmsg | SYS_sendmmsg => {
                io::system_call(number, call.args())
            }

            SYS_sigaltstack => buffers::set_signal_stack(call),
            SYS_getrandom => with_holds(call, &[Items(0, 1, 1)]),
            SYS_open => with_holds(call, &[Path(0)]),
            SYS_vmsplice | SYS_process_vm_readv | SYS_process_vm_writev => {
                with_holds(call, &[Vector(1, 2)])
            }

            // These do not return exactly once on this stack.
            SYS_clone | SYS_clone3 | SYS_fork | SYS_vfork | SYS_rt_sigreturn | SYS_exit => None,
            // The commonest calls without pointers. Their unused words could be mistaken for some.
            SYS_gettid | SYS_getpid | SYS_tgkill | SYS_sched_yield | SYS_membarrier | SYS_close
            | SYS_close_range | SYS_pidfd_open | SYS_exit_group => None,
            _ => with_guessed_holds(call, &call.args()),
        }
    }
}
