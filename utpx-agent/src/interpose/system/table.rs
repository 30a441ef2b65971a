//! The exported functions, and the handler of each.
//!
//! Pairing a function with an unsafe handler asserts that handler's contract.

use super::buffers::Buffer::{Items, Path, Value, Vector};
use super::buffers::{self, with_holds};
use super::entry::{Export, exports};
use super::{aio, heap, limits, locks, mappings, raw, uring};

const EPOLL_EVENT_LEN: u64 = size_of::<libc::epoll_event>() as u64;

exports! {
    libc syscall => always raw::route;

    libc mmap | mmap64 => always mappings::map;
    libc munmap => always mappings::unmap;
    libc mremap => always mappings::remap;
    libc mprotect => always mappings::protect;
    libc pkey_mprotect => always mappings::protect_with_key;
    libc madvise => always mappings::advise;
    libc mlock => always mappings::lock;
    libc munlock => always mappings::lock;
    libc mlock2 => always mappings::lock;

    libc __libc_memalign => always heap::allocate;
    libc free | __libc_free => if_heap heap::free;
    libc realloc | __libc_realloc => if_heap heap::resize;
    libc malloc_usable_size => if_heap heap::usable_size;

    libc getrlimit | getrlimit64 => always limits::get;
    libc setrlimit | setrlimit64 => always limits::set;
    libc prlimit | prlimit64 => always limits::exchange;

    // glibc aborts when a futex call fails with `EFAULT`.
    libc pthread_mutex_lock => if_closed locks::lock_mutex;
    libc pthread_rwlock_rdlock => if_closed locks::lock_for_reading;
    libc pthread_rwlock_wrlock => if_closed locks::lock_for_writing;
    libc pthread_mutex_timedlock | pthread_mutex_clocklock | mtx_lock | mtx_timedlock
        | pthread_rwlock_timedrdlock | pthread_rwlock_timedwrlock | pthread_rwlock_clockrdlock
        | pthread_rwlock_clockwrlock | pthread_barrier_wait | sem_wait | sem_timedwait
        | sem_clockwait | pthread_cond_destroy | pthread_barrier_destroy
        => if_closed |call| with_holds(call, &[Value(0)]);
    libc pthread_cond_wait | pthread_cond_timedwait | pthread_cond_clockwait | cnd_wait
        | cnd_timedwait => always |call| with_holds(call, &[Value(0), Value(1)]);

    libc pthread_once | call_once => if_closed locks::run_once;
    libc pthread_mutex_init => always locks::make_mutex;

    libc makecontext => always buffers::make_context;
    libc pthread_attr_setstack => always buffers::set_thread_stack;
    libc getcontext | swapcontext | setcontext => always buffers::switch_context;
    libc clone => always buffers::set_child_stack;
    libc sigaltstack => always buffers::set_signal_stack;
    libc setvbuf | setbuf | setbuffer => always buffers::set_stream_buffer;

    // The names with underscores are what `_FORTIFY_SOURCE` calls.
    libc getrandom => if_closed |call| with_holds(call, &[Items(0, 1, 1)]);
    libc getentropy | getcwd | __getcwd_chk => if_closed |call| with_holds(call, &[Items(0, 1, 1)]);
    libc open | open64 => if_closed |call| with_holds(call, &[Path(0)]);
    libc openat | openat64 => always |call| with_holds(call, &[Path(1)]);
    libc fopen | fopen64 | __open_2 | __open64_2 => if_closed |call| with_holds(call, &[Path(0)]);
    libc __openat_2 | __openat64_2 => always |call| with_holds(call, &[Path(1)]);
    libc poll | ppoll | __poll_chk | __ppoll_chk
        => if_closed |call| with_holds(call, &[Items(0, 1, 8)]);
    libc epoll_wait | epoll_pwait => always |call| with_holds(call, &[Items(1, 2, EPOLL_EVENT_LEN)]);
    libc vmsplice | process_vm_readv | process_vm_writev
        => always |call| with_holds(call, &[Vector(1, 2)]);
    libc ioctl => always |call| buffers::with_guessed_holds(call, &call.args()[2..3]);

    libc aio_read | aio_read64 | aio_write | aio_write64 => always aio::queue;
    libc lio_listio | lio_listio64 => always aio::queue_list;

    // liburing makes its system calls inline.
    other io_uring_queue_init | io_uring_queue_init_params | io_uring_queue_init_mem
        => uring::init;
    other io_uring_submit | io_uring_submit_and_wait | io_uring_submit_and_wait_timeout
        | io_uring_submit_and_wait_min_timeout | io_uring_submit_and_wait_reg
        | io_uring_submit_and_get_events | io_uring_wait_cqes | io_uring_wait_cqe_timeout
        => uring::submit;
    other io_uring_register_buffers => |call| uring::register_buffers(call.args()[1], call.int(2));
    other io_uring_register_buffers_tags
        => |call| uring::register_buffers(call.args()[1], call.int(3));
    other io_uring_register_buffers_update_tag
        => |call| uring::register_buffers(call.args()[2], call.int(4));
    other io_uring_register_buf_ring | io_uring_setup_buf_ring => uring::add_buffer_ring;
    other io_uring_register => uring::register;
}
