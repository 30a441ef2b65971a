//! What the runtime uses of `libdrm_amdgpu`. `libdrm` itself is the real one.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int};
use std::sync::LazyLock;

use gpu_sim::DEVICE_NAME;

use crate::process::{not_simulated, platform};

/// The size of an `amdgpu_gpu_info` in 32-bit words, and the indices of three of its fields.
const INFO_WORDS: usize = 104;
const FAMILY: usize = 3;
const FLAGS: usize = 4;
const COUNTER_KHZ: usize = 18;

/// A device's handle is a descriptor of the library's own.
type Handle = usize;

#[unsafe(no_mangle)]
extern "C" fn amdgpu_device_initialize(
    fd: c_int,
    major: &mut u32,
    minor: &mut u32,
    device: &mut Handle,
) -> c_int {
    // SAFETY: this takes no pointer.
    (*major, *minor, *device) =
        (3, 59, unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) } as Handle);
    0
}

#[unsafe(no_mangle)]
extern "C" fn amdgpu_device_deinitialize(device: Handle) -> c_int {
    // SAFETY: the descriptor is the handle's own.
    unsafe { libc::close(device as c_int) }
}

#[unsafe(no_mangle)]
extern "C" fn amdgpu_device_get_fd(device: Handle) -> c_int {
    device as c_int
}

#[unsafe(no_mangle)]
extern "C" fn amdgpu_get_marketing_name(_: Handle) -> *const c_char {
    static NAME: LazyLock<CString> = LazyLock::new(|| CString::new(DEVICE_NAME).expect("no NUL"));
    NAME.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn amdgpu_query_gpu_info(_: Handle, info: &mut [u32; INFO_WORDS]) -> c_int {
    info.fill(0);
    info[FAMILY] = platform().chip.family;
    info[FLAGS] = platform().apu.into();
    info[COUNTER_KHZ] = 1_000_000;
    0
}

macro_rules! not_simulated {
    ($($symbol:ident)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $symbol() -> ! {
            not_simulated(stringify!($symbol))
        }
    )+};
}

// For HIP's virtual memory, IPC and graphics interop.
not_simulated! {
    amdgpu_bo_cpu_map amdgpu_bo_export amdgpu_bo_free amdgpu_bo_import amdgpu_bo_query_info
    amdgpu_bo_set_metadata amdgpu_bo_va_op
}
