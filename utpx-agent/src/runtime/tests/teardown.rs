//! The order of events when a context is destroyed.

use utpx_mirror::UnmirroredMemory;
use utpx_mirror::addr::HostAddr;

use super::fake::{self, CONTEXT, Did};
use super::*;
use crate::runtime::allocations::Event::{Allocated, Freeing};

/// Another thread's launch can scan for pointers at any moment of the library's call.
#[test]
fn memory_that_a_teardown_has_freed_is_not_dereferenced() {
    let program = Program::new(Mode::Host, Fallback::Host);
    let start = program.managed(16);
    let mut scanned = None;
    program.call_with("cuCtxDestroy", &[CONTEXT.0], |_| {
        // SAFETY: the page is this test's own. Unlike after `munmap`, no other test can be given it.
        assert_eq!(unsafe { libc::mprotect(start as *mut _, 1, libc::PROT_NONE) }, 0);
        scanned = program.runtime.allocations.read(HostAddr(start));
        SUCCESS
    });
    assert!(scanned.is_none_or(|(_, words)| words.is_empty()));
    assert_eq!(program.placement(start), None);
}

#[test]
fn a_context_that_survives_a_release_keeps_its_memory_throughout() {
    let program = Program::new(Mode::Host, Fallback::Host);
    let start = program.managed(8);
    store(start, 42);
    let (events, mut during) = (program.watch(), None);
    program.call_with("cuDevicePrimaryCtxRelease", &[0], |_| {
        during = program.placement(start).zip(program.runtime.allocations.read(HostAddr(start)));
        SUCCESS
    });
    assert_eq!(during, Some((Placement::Pinned, (HostAddr(start), vec![42]))));
    assert_eq!(events(), [(Allocated, start), (Freeing, start), (Allocated, start)]);
    assert_eq!(program.placement(start), Some(Placement::Pinned));
}

#[test]
fn only_what_belongs_to_the_context_is_freed_and_subscribers_are_notified_first() {
    let program = Program::new(Mode::Host, Fallback::Host);
    let [plain, pooled] =
        ["cuMemAlloc_v2", "cuMemAllocAsync"].map(|name| program.allocate_by(name, 8).unwrap());
    program.call("cuMemMap", &[0x10_0000, PAGE]);
    fake::CURRENT.set(crate::runtime::driver::Context(0xc1));
    let elsewhere = program.managed(8);
    let (events, mut before) = (program.watch(), Vec::new());
    events();
    program.call_with("cuCtxDestroy", &[CONTEXT.0], |_| {
        before = events();
        SUCCESS
    });
    assert_eq!((before, events()), (vec![(Freeing, plain)], vec![]));
    for kept in [pooled, 0x10_0000, elsewhere] {
        assert!(program.registry.find(HostAddr(kept)).is_some());
    }
}

#[test]
fn device_pages_that_die_with_the_context_are_released_after_its_work_and_before_the_call() {
    let program = Program::mirroring();
    let start = program.managed(LARGE);
    program.call("cuMemsetD8Async", &[start, 0, 8, 7]);
    fake::log();
    let mut before = Vec::new();
    program.call_with("cuCtxDestroy", &[CONTEXT.0], |_| {
        before = fake::log();
        SUCCESS
    });
    // The wait is on an event once another test has begun a capture in the shared program.
    let position = |any: &[Did]| before.iter().position(|did| any.contains(did)).unwrap();
    let wait = [Did::WaitForStream(7), Did::WaitForEvent];
    assert!(
        [&wait[..], &[Did::ReleaseDevicePages], &[Did::DestroyStream]].map(position).is_sorted()
    );
    assert_eq!((fake::log(), program.placement(start)), (vec![], None));
}
