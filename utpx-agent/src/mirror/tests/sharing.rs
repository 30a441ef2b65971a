//! The host and the GPU using memory at once: holds, thrashing, and the limit on open runs.

use std::time::{Duration, Instant};

use super::LARGE;
use super::program::Addresses::Same;
use super::program::Program;
use crate::addr::{PAGE, Span};
use crate::mirror::Access;
use crate::mirror::state::BLOCK;

fn is_writable(program: &Program, span: Span) -> bool {
    let mut parts = program.machine.0.borrow_mut();
    span.pieces(PAGE).all(|page| parts.host_page(page.start.0, Access::Write).is_some())
}

#[test]
fn a_hold_opens_its_blocks_and_costs_nothing_once_released() {
    let program = Program::new(Same);
    let a = program.allocate(LARGE);
    program.add(a, 3).unwrap();
    let hold = program.mirror.hold(a.start + BLOCK + 8, Some(BLOCK), Access::Write).unwrap();
    assert!(is_writable(&program, Span::at(a.start + BLOCK, 2 * BLOCK)));
    assert_eq!(program.moved(), (0, 2 * BLOCK));
    program.mirror.release(hold.unwrap());
    program.add(a, 1).unwrap();
    assert_eq!((program.status.demoted.get(), program.read(a.start + BLOCK)), (0, 4));
}

#[test]
fn work_that_comes_during_a_hold_demotes_that_allocation_and_never_closes_it() {
    for launched_before in [false, true] {
        let program = Program::new(Same);
        let [held, other] = [LARGE; 2].map(|pages| program.allocate(pages));
        if launched_before {
            program.add(held, 0).unwrap();
        }
        program.mirror.hold(held.start, None, Access::Write).unwrap();
        program.add(other, 1).unwrap();
        assert!(is_writable(&program, held));
        let demoted = [held, other].map(|span| program.mirror.find(span.start).unwrap().demoted);
        assert_eq!(demoted, [true, false]);
    }
}

#[test]
fn only_a_thread_that_mostly_waits_is_thrashing() {
    let thrashes = |waited: u64, worked: u64| {
        let program = Program::new(Same);
        let a = program.allocate(LARGE);
        program.add(a, 1).unwrap();
        let origin = Instant::now();
        let at = |micros| origin + Duration::from_micros(micros);
        (0..100).map(|round| round * (waited + worked)).any(|start| {
            program
                .mirror
                .gate
                .write(|state| state.thrashes(a.start, at(start), at(start + waited)))
        })
    };
    assert!(thrashes(1000, 200));
    assert!(!thrashes(1000, 5000));
    // Less than one pass over the array would cost across the link.
    assert!(!thrashes(50, 10));
}

#[test]
fn scattered_writes_stay_within_the_hosts_limit_on_runs_and_keep_their_values() {
    const LIMIT: usize = 8;
    let program = Program::new(Same);
    program.machine.0.borrow_mut().max_runs = Some(LIMIT);
    let a = program.allocate(LARGE);
    program.add(a, 0).unwrap();
    let scattered = || a.pieces(2 * BLOCK).map(|piece| piece.start.page());
    for page in scattered() {
        program.fill(page, 7);
        assert!(program.mirror.gate.read().open.run_count() <= LIMIT);
    }
    assert!(scattered().all(|page| program.read(page.start) == 7));
}
