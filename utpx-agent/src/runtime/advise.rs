//! `UTPX_MODE=ADVISE`: real managed memory, nudged towards the device. These are only hints, so a
//! failure costs speed and one warning.

use std::ffi::c_int;

use super::Runtime;
use super::driver::{Context, Driver, Stream};
use super::kernel::{Invocation, Needs};
use crate::addr::{PAGE, Span};
use crate::log::log_once;
use crate::mirror::{DeviceError, Interest, SmallAllocations};
use crate::stats::STATUS;

pub fn allocation(driver: &Driver, span: Span, context: Context, device: c_int) {
    STATUS.advised.add(1);
    driver.within(context, || driver.advise(span, device)).unwrap_or_else(warn);
}

/// Prefetches the allocations that a kernel's arguments point into.
pub fn before_launch(runtime: &Runtime, invocation: Invocation, stream: Stream) {
    let (driver, bounds) = (&runtime.driver, runtime.unmirrored.bounds());
    // A prefetch would become a node of the program's graph.
    if bounds.is_empty() || driver.is_capturing(stream) {
        return;
    }
    let needs = Needs { closing: Span::EMPTY, pointers: Some(Interest(bounds, Span::EMPTY)) };
    let Ok(Some(arguments)) = invocation.stage(runtime, needs) else { return };
    let found = arguments.addresses().into_iter().filter_map(|addr| runtime.unmirrored.find(addr));
    let mut spans: Vec<Span> =
        found.map(|found| found.span).filter(|span| span.len() >= PAGE).collect();
    spans.sort_by_key(|span| span.start);
    spans.dedup();
    let prefetch = || {
        let device = driver.current_device()?;
        spans.iter().try_for_each(|span| driver.prefetch(*span, device, stream))
    };
    driver.within(driver.current_context(), prefetch).unwrap_or_else(warn);
}

fn warn(error: DeviceError) {
    log_once!(Warn, "the GPU takes no advice on managed memory: {error}; try UTPX_MODE=MIRROR");
}
