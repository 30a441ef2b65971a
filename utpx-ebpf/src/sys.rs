//! Safe forms of the kernel's helpers.

#![allow(unsafe_code)]

use aya_ebpf::bindings::{bpf_pidns_info, pt_regs};
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::programs::{ProbeContext, RetProbeContext};

use crate::event::{Config, DEPTH_SHIFT, EXIT, FORWARDER, REGISTER_ARGS, SAVED_ARGS};

const MAX_CGROUP_LEVEL: i32 = 16;

/// The traced thread's registers at a function's entry or return, even if the probe lies inside
/// the function's frame. The probe's cookie comes with them.
pub struct Registers<'a>(&'a pt_regs, u64);

impl<'a> Registers<'a> {
    #[inline(always)]
    pub fn at_entry(context: &'a ProbeContext) -> Self {
        // SAFETY: the kernel passes registers that outlive the program's run.
        Self::new(unsafe { &*context.regs })
    }

    #[inline(always)]
    pub fn at_return(context: &'a RetProbeContext) -> Self {
        // SAFETY: as above.
        Self::new(unsafe { &*context.regs })
    }

    #[inline(always)]
    fn new(registers: &'a pt_regs) -> Self {
        let context = (&raw const *registers).cast_mut().cast();
        // SAFETY: the registers are the program's context, which the helper only reads.
        Self(registers, unsafe { helpers::bpf_get_attach_cookie(context) })
    }

    #[inline(always)]
    pub fn args(&self) -> [u64; REGISTER_ARGS] {
        [self.0.rdi, self.0.rsi, self.0.rdx, self.0.rcx, self.0.r8, self.0.r9]
    }

    /// The return address, and the arguments with the words above it, which the function is free
    /// to overwrite.
    #[inline(always)]
    pub fn saved(&self) -> (u64, [u64; SAVED_ARGS]) {
        let [a, b, c, d, e, f] = self.args();
        let mut top = [0; 1 + SAVED_ARGS - REGISTER_ARGS];
        // This fails only at the end of the stack, where no caller has put arguments.
        let _ = read_words(&mut top, self.stack());
        let [return_address, g, h, i] = top;
        (return_address, [a, b, c, d, e, f, g, h, i])
    }

    /// A function keeps this register for its caller.
    #[inline(always)]
    pub fn base(&self) -> u64 {
        if self.depth() == 0 { self.0.rbp } else { read_u64(self.0.rbp).unwrap_or(0) }
    }

    #[inline(always)]
    pub fn stack(&self) -> u64 {
        self.0.rsp + self.depth()
    }

    /// Zero unless the probe lies inside the function's frame.
    #[inline(always)]
    pub fn depth(&self) -> u64 {
        self.1 >> DEPTH_SHIFT
    }

    /// The `int` that the function returned.
    #[inline(always)]
    pub fn status(&self) -> u32 {
        self.0.rax as u32
    }

    #[inline(always)]
    pub fn instruction(&self) -> u64 {
        self.0.rip
    }

    /// Whether a session's program runs for the entry. At the return the thread is in the caller.
    #[inline(always)]
    pub fn is_at_probe(&self) -> bool {
        // SAFETY: the registers are the program's context, which the helper only reads.
        self.0.rip == unsafe { helpers::bpf_get_func_ip((&raw const *self.0).cast_mut().cast()) }
    }

    #[inline(always)]
    pub fn symbol(&self) -> u32 {
        self.1 as u32
    }

    #[inline(always)]
    pub fn is_in_forwarder(&self) -> bool {
        self.1 & FORWARDER != 0
    }

    #[inline(always)]
    pub fn is_at_exit(&self) -> bool {
        self.1 & EXIT != 0
    }
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { helpers::bpf_ktime_get_ns() }
}

/// The calling thread's number in the initial pid namespace.
#[inline(always)]
pub fn thread() -> u32 {
    aya_ebpf::helpers::bpf_get_current_pid_tgid() as u32
}

#[inline(always)]
pub fn is_first_thread() -> bool {
    let ids = aya_ebpf::helpers::bpf_get_current_pid_tgid();
    ids as u32 == (ids >> 32) as u32
}

/// The calling process's number and its thread's, as the tracer sees them.
#[inline(always)]
pub fn ids(config: &Config) -> Option<(u32, u32)> {
    let initial = aya_ebpf::helpers::bpf_get_current_pid_tgid();
    let mut ids = bpf_pidns_info { pid: initial as u32, tgid: (initial >> 32) as u32 };
    if config.namespace_inode != 0 {
        // SAFETY: the helper writes no more than the size given.
        let status = unsafe {
            helpers::bpf_get_ns_current_pid_tgid(
                config.namespace_device,
                config.namespace_inode,
                &raw mut ids,
                size_of::<bpf_pidns_info>() as u32,
            )
        };
        if status != 0 {
            return (config.only_pid != 0).then_some((config.only_pid, initial as u32));
        }
    }
    Some((ids.tgid, ids.pid))
}

#[inline(always)]
pub fn user() -> u32 {
    aya_ebpf::helpers::bpf_get_current_uid_gid() as u32
}

#[inline(always)]
pub fn cgroup() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { helpers::bpf_get_current_cgroup_id() }
}

/// Whether the caller is in the cgroup `id`, or below it. Its level is unknown to a tracer inside a
/// cgroup namespace, so each is tried.
#[inline(always)]
pub fn is_under_cgroup(id: u64) -> bool {
    // SAFETY: the helper has no preconditions.
    (0..MAX_CGROUP_LEVEL).any(|at| unsafe { helpers::bpf_get_current_ancestor_cgroup_id(at) } == id)
}

/// Fills `bytes` from the traced process, or with zeros.
#[inline(always)]
pub fn read_or_zero(bytes: &mut [u8], address: u64) {
    let (buffer, len) = (bytes.as_mut_ptr().cast(), bytes.len() as u32);
    // SAFETY: the helper checks the address and writes `len` bytes, all of them inside `bytes`.
    unsafe { helpers::bpf_probe_read_user(buffer, len, address as _) };
}

/// Fills `words` from the traced process. Fails on a page that is not resident, without a fault.
#[inline(always)]
pub fn read_words(words: &mut [u64], address: u64) -> Option<()> {
    let (buffer, len) = (words.as_mut_ptr().cast(), size_of_val(words) as u32);
    // SAFETY: the helper checks the address and writes `len` bytes, all of them inside `words`.
    (unsafe { helpers::bpf_probe_read_user(buffer, len, address as _) } == 0).then_some(())
}

#[inline(always)]
pub fn read_u64(address: u64) -> Option<u64> {
    // SAFETY: the helper checks the address, and any bytes are an integer.
    unsafe { aya_ebpf::helpers::bpf_probe_read_user(address as *const u64) }.ok()
}

#[inline(always)]
pub fn read_u32(address: u64) -> Option<u32> {
    // SAFETY: as above.
    unsafe { aya_ebpf::helpers::bpf_probe_read_user(address as *const u32) }.ok()
}

/// `T` must be an integer.
#[inline(always)]
pub fn read_kernel<T>(address: u64) -> Option<T> {
    // SAFETY: the helper checks the address, and any bytes are an integer.
    unsafe { aya_ebpf::helpers::bpf_probe_read_kernel(address as *const T) }.ok()
}

/// Reads a C string, cut to fit with its terminator. Returns its length without that.
#[inline(always)]
pub fn read_string(buffer: &mut [u8], address: u64) -> Option<usize> {
    // SAFETY: a mutable reference can be written through.
    unsafe { copy_string(buffer, address) }
}

/// As [`read_string`].
///
/// # Safety
///
/// `buffer` must be valid for writes.
#[inline(always)]
pub unsafe fn copy_string(buffer: *mut [u8], address: u64) -> Option<usize> {
    let (start, len) = (buffer.cast(), buffer.len() as u32);
    // SAFETY: the helper checks the address and writes at most `len` bytes.
    let written = unsafe { helpers::bpf_probe_read_user_str(start, len, address as _) };
    (written > 0).then(|| written as usize - 1)
}
