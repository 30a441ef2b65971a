//! How much of a task's stack the agent takes, and that its own is freed.

use e2e::{Leg, Program, Run};

/// In this unoptimised build.
const MOST_ADDED: usize = 4 << 10;

/// Each step's name, and the bytes of stack that it took.
fn steps(leg: Leg) -> Vec<(String, usize)> {
    let program = Program::new("calls/small_stack.c").flag("-Wl,-z,now").build().unwrap();
    let mpi = Program::new("mpi/narrow.c").library().build().unwrap();
    let outcome = Run::new(program).arg(mpi).leg(leg).env("UTPX_LOG", "trace").finish();
    let lines = outcome.assert_success().stdout.lines().filter_map(|line| line.split_once(' '));
    lines.map(|(name, bytes)| (name.to_owned(), bytes.parse().unwrap())).collect()
}

#[e2e::test]
fn loading_the_driver_and_each_kind_of_call_take_little_more_stack_than_without_the_agent() {
    let plain = steps(Leg::NoAgent);
    assert_eq!(plain.len(), 9);
    for leg in [Leg::Same, Leg::Rewrite, Leg::Host] {
        let hooked = steps(leg);
        assert_eq!(hooked.len(), plain.len());
        for ((name, hooked), (_, plain)) in hooked.iter().zip(&plain) {
            assert!(
                *hooked <= plain + MOST_ADDED,
                "{leg:?}, {name}: {hooked} bytes, against {plain}"
            );
        }
    }
}

#[e2e::test]
fn the_agent_s_stack_is_freed_when_its_thread_exits() {
    Run::new(e2e::compile("calls/many_threads.c")).preloaded().finish().assert_success();
}
