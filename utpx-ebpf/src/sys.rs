//! Safe forms of the kernel's helpers.

#![allow(unsafe_code)]

use aya_ebpf::bindings::{bpf_pidns_info, pt_regs};
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::programs::{ProbeContext, RetProbeContext};

use crate::event::{Config, REGISTER_ARGS, SAVED_ARGS};

/// The traced thread's registers at the probe.
pub struct Registers<'a>(&'a pt_regs);

impl<'a> Registers<'a> {
    #[inline(always)]
    pub fn at_entry(context: &'a ProbeContext) -> Self {
        // SAFETY: the kernel passes registers that outlive the program's run.
        Self(unsafe { &*context.regs })
    }

    #[inline(always)]
    pub fn at_return(context: &'a RetProbeContext) -> Self {
        // SAFETY: as above.
        Self(unsafe { &*context.regs })
    }

    #[inline(always)]
    pub fn args(&self) -> [u64; REGISTER_ARGS] {
        [self.0.rdi, self.0.rsi, self.0.rdx, self.0.rcx, self.0.r8, self.0.r9]
    }

    /// Also the words above the return address, which the function is free to overwrite.
    #[inline(always)]
    pub fn args_and_stack(&self) -> [u64; SAVED_ARGS] {
        let [a, b, c, d, e, f] = self.args();
        let mut args = [a, b, c, d, e, f, 0, 0, 0];
        // This fails only at the end of the stack, where no caller has put arguments.
        let _ = read_words(&mut args[REGISTER_ARGS..], self.stack() + 8);
        args
    }

    #[inline(always)]
    pub fn stack(&self) -> u64 {
        self.0.rsp
    }

    /// The `int` that the function returned.
    #[inline(always)]
    pub fn status(&self) -> u32 {
        self.0.rax as u32
    }

    #[inline(always)]
    pub fn cookie(&self) -> u32 {
        // SAFETY: the registers are the program's context, which the helper only reads.
        unsafe { helpers::bpf_get_attach_cookie((&raw const *self.0).cast_mut().cast()) as u32 }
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

/// The calling process's number as the tracer sees it.
#[inline(always)]
pub fn pid(config: &Config) -> Option<u32> {
    if config.only_pid != 0 {
        return Some(config.only_pid);
    }
    if config.namespace_inode == 0 {
        return Some((aya_ebpf::helpers::bpf_get_current_pid_tgid() >> 32) as u32);
    }
    let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
    // SAFETY: the helper writes no more than the size given.
    let status = unsafe {
        helpers::bpf_get_ns_current_pid_tgid(
            config.namespace_device,
            config.namespace_inode,
            &raw mut ids,
            size_of::<bpf_pidns_info>() as u32,
        )
    };
    (status == 0).then_some(ids.tgid)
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
