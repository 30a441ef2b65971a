//! `cargo xtask amd` with the system's hipcc, and with the simulator in place of a card.

use std::process::{Command, Output};

use e2e::{Hip, Runtime};

e2e::main!();

const XTASK: &str = env!("CARGO_BIN_EXE_xtask");

fn amd_on_the_simulator(filter: &str) -> Output {
    let words = ["sim", "--", XTASK, "amd", "--arch", "gfx90a", filter];
    Command::new(XTASK).args(words).output().unwrap()
}

#[e2e::test]
fn chosen_case_runs_on_each_leg() {
    // This stack's hipcc and runtime are the system's.
    Hip::require(Runtime::Rocm5);
    let output = amd_on_the_simulator("host_reads_each_launch");
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && stdout.ends_with("3 passed, 0 failed\n"), "{output:?}");
}

#[e2e::test]
fn filter_that_matches_nothing_is_an_error() {
    Hip::require(Runtime::Rocm5);
    let output = amd_on_the_simulator("no such case");
    assert!(!output.status.success(), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains("no such case"), "{output:?}");
}
