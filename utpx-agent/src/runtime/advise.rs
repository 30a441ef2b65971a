//! `UTPX_MODE=ADVISE`: native managed memory, advised and prefetched to the device. These are only
//! hints, so a failure costs speed and one warning.

use std::ffi::c_int;

use utpx_mirror::addr::{HostAddr, PAGE, Span};
use utpx_mirror::{AddressFilter, DeviceError, UnmirroredMemory};

use super::Runtime;
use super::driver::{Context, Driver, Stream};
use super::kernel::{Invocation, Needs};
use crate::injected;
use crate::log::log_once;
use crate::status::STATUS;

pub fn allocation(driver: &Driver, span: Span, context: Context, device: c_int) {
    STATUS.advised.add(1);
    driver.within(context, || driver.advise(span, device)).unwrap_or_else(warn);
}

/// Prefetches the allocations that a kernel's arguments point into.
#[inline(never)]
pub fn before_launch(runtime: &Runtime, invocation: Invocation, stream: Stream) {
    let bounds = runtime.allocations.bounds();
    if bounds.is_empty() {
        return;
    }
    let needs = Needs::pointers(AddressFilter(bounds, Span::EMPTY));
    let Ok(Some(arguments)) = invocation.copy(needs) else { return };
    prefetch(runtime, arguments.addresses(), stream);
}

pub fn prefetch(runtime: &Runtime, addresses: &[HostAddr], stream: Stream) {
    let driver = &runtime.driver;
    let found = addresses.iter().filter_map(|addr| runtime.allocations.find_unmirrored(*addr));
    let found = found.filter(|found| found.is_native());
    let mut spans: Vec<Span> =
        found.map(|found| found.span).filter(|span| span.len() >= PAGE).collect();
    // A prefetch would become a node of the program's graph.
    if spans.is_empty() || driver.is_capturing(stream) {
        return;
    }
    spans.sort_by_key(|span| span.start);
    spans.dedup();
    let prefetch = || {
        let device = driver.current_device()?;
        spans.iter().try_for_each(|span| driver.prefetch(*span, device, stream))
    };
    driver.within(driver.current_context(), prefetch).unwrap_or_else(warn);
}

fn warn(error: DeviceError) {
    let remedy = if injected::is_late() {
        "restart the program with `utpx-trace run`"
    } else {
        "try UTPX_MODE=MIRROR"
    };
    log_once!(Warn, "the GPU takes no advice on managed memory: {error}; {remedy}");
}
