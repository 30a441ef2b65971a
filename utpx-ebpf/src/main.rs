//! The probes: one program for the entry of every GPU function and one for its return.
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
mod maps;
mod operand;
mod process;
mod send;
mod sys;

use aya_ebpf::macros::{uprobe, uretprobe};
use aya_ebpf::programs::{ProbeContext, RetProbeContext};

#[uprobe]
fn on_entry(context: ProbeContext) {
    call::enter(&sys::Registers::at_entry(&context));
}

#[uretprobe]
fn on_return(context: RetProbeContext) {
    call::leave(&sys::Registers::at_return(&context));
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
