//! The probes: one program for the entry of every GPU function and one for its return, or one for
//! both where the kernel has uprobe sessions. Two more notice the harm that a return probe can do.
//!
//! They know no function by name. The attach cookie picks a [`event::Spec`], which the tracer
//! derives from the API table. They only read the traced process, and whatever they fail to record
//! they count.

#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "atomic addition has no other form on this target")]

mod call;
#[allow(dead_code, reason = "the tracer uses the rest")]
#[path = "../../utpx-common/src/event.rs"]
mod event;
mod harm;
mod maps;
mod operand;
mod overlap;
mod process;
mod send;
mod sys;

use aya_ebpf::macros::{raw_tracepoint, uprobe, uretprobe};
use aya_ebpf::programs::{ProbeContext, RawTracePointContext, RetProbeContext};

#[uprobe]
fn on_entry(context: ProbeContext) {
    call::enter(&sys::Registers::at_entry(&context), false);
}

#[uretprobe]
fn on_return(context: RetProbeContext) {
    call::leave(&sys::Registers::at_return(&context));
}

/// At an entry, any result but zero declines the return probe. aya's macro drops a result.
#[allow(unsafe_code)]
#[unsafe(link_section = "uprobe")]
#[unsafe(no_mangle)]
fn on_call(context: *mut core::ffi::c_void) -> u32 {
    let context = ProbeContext::new(context);
    let registers = sys::Registers::at_entry(&context);
    if !registers.is_at_exit() && registers.is_at_probe() {
        return call::enter(&registers, true).is_none().into();
    }
    call::leave(&registers);
    registers.is_at_exit().into()
}

#[raw_tracepoint]
fn signal_deliver(context: RawTracePointContext) {
    harm::signal(context.arg::<u32>(0).into(), context.arg(1), context.arg(2));
}

#[raw_tracepoint]
fn sched_process_exit(_: RawTracePointContext) {
    harm::thread_end();
}

/// The kernel offers the helpers that read user memory only under a GPL-compatible licence.
#[allow(unsafe_code)]
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// Never linked in: the verifier would reject a program that could reach it.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
