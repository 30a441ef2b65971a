//! What the registry records, and what subscribers are notified of.

use utpx_mirror::UnmirroredMemory;
use utpx_mirror::addr::HostAddr;

use super::fake::{self, Did};
use super::*;
use crate::runtime::allocations::Event::{Allocated, Freeing};
use crate::runtime::ffi::INVALID_VALUE;

fn on_host() -> Program {
    Program::new(Mode::Host, Fallback::Host)
}

#[test]
fn a_subscriber_gets_each_allocation_once_whenever_it_was_made() {
    let program = on_host();
    let device = program.allocate_by("cuMemAlloc_v2", 64).unwrap();
    let events = program.watch();
    let managed = program.managed(64);
    program.call("cuMemFree_v2", &[device]);
    program.call("cuMemFree_v2", &[managed]);
    let expected =
        [(Allocated, device), (Allocated, managed), (Freeing, device), (Freeing, managed)];
    assert_eq!(events(), expected);
    assert_eq!(fake::log(), [Did::FreePinned(managed)]);
    assert!(program.registry.find(HostAddr(managed)).is_none());
    assert_eq!(program.placement(managed), None);
}

#[test]
fn memory_that_is_being_freed_can_still_be_read_but_is_no_longer_published() {
    let program = on_host();
    let start = program.managed(64);
    let seen = Arc::new(Mutex::new(None));
    let theirs = seen.clone();
    let callback = move |_, _: &_| {
        let is_published = program.registry.find(HostAddr(start)).is_some();
        *theirs.lock().unwrap() = Some((is_published, program.placement(start)));
    };
    program.registry.subscribe(callback, |_| {});
    program.call("cuMemFree_v2", &[start]);
    assert_eq!(*seen.lock().unwrap(), Some((false, Some(Placement::Pinned))));
}

#[test]
fn a_failed_free_publishes_the_same_allocation_again() {
    let program = on_host();
    let (device, managed) =
        (program.allocate_by("cuMemAlloc_v2", 64).unwrap(), program.managed(64));
    let id = |start| program.registry.find(HostAddr(start)).map(|allocation| allocation.id);
    let (ids, events) = ([device, managed].map(id), program.watch());
    events();
    assert_eq!(program.call_with("cuMemFree_v2", &[device], |_| INVALID_VALUE), INVALID_VALUE);
    assert_eq!(program.call("cuMemFree_v2", &[managed + 8]).0, INVALID_VALUE);
    let expected =
        [(Freeing, device), (Allocated, device), (Freeing, managed), (Allocated, managed)];
    assert_eq!(events(), expected);
    assert_eq!([device, managed].map(id), ids);
    assert_eq!(program.placement(managed), Some(Placement::Pinned));
}

#[test]
fn new_memory_evicts_the_records_that_it_overlaps() {
    let (program, start) = (on_host(), 0x10_0000);
    let events = program.watch();
    program.call("cuMemMap", &[start + PAGE, PAGE]);
    program.call("cuMemMap", &[start, 4 * PAGE]);
    assert_eq!(events(), [(Allocated, start + PAGE), (Freeing, start + PAGE), (Allocated, start)]);
    let found = program.registry.find(HostAddr(start + 3 * PAGE));
    assert_eq!(found.map(|it| it.span.start.0), Some(start));
}

#[test]
fn only_unmirrored_managed_memory_is_read_for_pointers() {
    let program = on_host();
    let (first, device) = (program.managed(16), program.allocate_by("cuMemAlloc_v2", 16).unwrap());
    program.managed(16);
    store(first + 8, 42);
    let read = |address| program.runtime.allocations.read(HostAddr(address));
    assert_eq!(read(first + 15), Some((HostAddr(first), vec![0, 42])));
    assert_eq!((read(first + 16), read(device)), (None, None));
}

#[test]
fn registering_native_managed_memory_keeps_its_record() {
    let program = Program::new(Mode::Advise, Fallback::Native);
    let start = program.managed(LARGE);
    program.call("hipHostRegister", &[start + PAGE, PAGE]);
    assert_eq!(program.placement(start + 3 * PAGE), Some(Placement::Native));
}

#[test]
fn a_library_does_not_see_the_managed_memory_of_another_copy() {
    let first = on_host();
    let Runtime { library, settings, .. } = first.runtime;
    let runtime = Runtime::new(library.clone(), *settings, fake::driver(), first.registry, false);
    let second = Program { runtime, ..first };
    let [_, theirs, _] = [second, first, second].map(|program| program.managed(16));
    assert_eq!(second.placement(theirs), None);
    second.call("cuCtxDestroy", &[fake::CONTEXT.0]);
    assert_eq!(first.placement(theirs), Some(Placement::Pinned));
}
