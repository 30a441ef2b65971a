//! What the mirror fetches before it is asked: ahead of a scan, and at a wait.

use super::LARGE;
use super::program::Addresses::Same;
use super::program::Program;
use crate::GRANULE;
use crate::addr::{PAGE, Span};
use crate::prefetch::MAX_MISSED_WAITS;

/// An array of 32 MiB that a kernel has set to 1, and the start of it, which the host has read.
fn half_way_through_a_scan() -> (Program, Span, Span) {
    let program = Program::new(Same);
    let a = program.allocate(8 * LARGE);
    program.add(a, 1).unwrap();
    let read = Span::at(a.start, a.len() / 2 + PAGE);
    for page in read.pieces(PAGE) {
        program.pause();
        assert_eq!(program.read(page.start), 1);
    }
    (program, a, read)
}

#[test]
fn a_fault_fetches_one_granule_of_a_long_window_and_the_rest_follows() {
    let (program, a, _) = half_way_through_a_scan();
    let faults = program.status.faults.get();
    assert_eq!(program.moved().1, a.len() / 2 + GRANULE);
    program.pause();
    assert!(a.pieces(PAGE).all(|page| program.read(page.start) == 1));
    assert_eq!((program.moved().1, program.status.faults.get()), (a.len(), faults));
}

#[test]
fn reading_ahead_gives_way_to_work_that_was_queued_meanwhile() {
    let (program, a, read) = half_way_through_a_scan();
    let last = Span::at(a.start + (a.len() - PAGE), PAGE);
    program.fill(read.start.page(), 9);
    program.copy(last.start, read.start.page()).unwrap();
    let moved = program.moved();
    program.pause();
    assert_eq!((program.moved(), program.read(last.start)), (moved, 9));
}

#[test]
fn a_scan_that_changes_what_it_reads_gets_huge_pages() {
    let program = Program::new(Same);
    let a = program.allocate(4 * LARGE);
    program.add(a, 1).unwrap();
    for page in a.pieces(PAGE) {
        program.fill(page, program.read(page.start) + 1);
        program.pause();
    }
    assert_eq!(program.machine.0.borrow().huge.len() as u64, a.len() / GRANULE - 1);
}

#[test]
fn a_value_that_is_read_after_every_wait_seldom_faults_and_is_dropped_once_unused() {
    let program = Program::new(Same);
    let a = program.allocate(LARGE);
    let step = || program.add(a.start.page(), 1).map(|()| program.synchronize()).unwrap();
    for round in 1..=1000 {
        step();
        assert_eq!(program.read(a.start), round);
    }
    assert!(program.status.faults.get() < 16);
    (0..300).for_each(|_| step());
    let moved = program.moved();
    step();
    assert_eq!(program.moved(), moved);
}

#[test]
fn a_readback_prediction_outlasts_some_waits_that_cannot_serve_it_but_not_a_long_run_of_them() {
    let program = Program::new(Same);
    let a = program.allocate(LARGE);
    let miss =
        |count| (0..count).for_each(|_| assert!(program.mirror.before_wait(|| false).is_none()));
    for round in 1..=100 {
        program.add(a.start.page(), 1).unwrap();
        miss(MAX_MISSED_WAITS - 1);
        program.synchronize();
        assert_eq!(program.read(a.start), round);
    }
    assert!(program.status.faults.get() < 16 && program.mirror.expects_readback());
    miss(MAX_MISSED_WAITS);
    assert!(!program.mirror.expects_readback());
}
