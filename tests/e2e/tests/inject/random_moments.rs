//! Injections at random moments into a program that is starting, or whose eight threads are busy.

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use e2e::{Hip, Run, needs_root, on_both_stacks};

use crate::{conclude, inject, ready, rounds};

pub fn hip_program(hip: &Hip) -> PathBuf {
    hip.program("inject/late.cpp").include("shim/runtime.hip").build().unwrap()
}

fn inject_repeatedly(count: usize, addressings: &[&str], target: impl Fn() -> Run) {
    for (round, addressing) in addressings.iter().cycle().take(count).enumerate() {
        let target = ready(target().arg("busy"));
        sleep(Duration::from_micros(RandomState::new().hash_one(round) % 20_000));
        inject(&target, &["--addressing", addressing]);
        let outcome = conclude(target);
        assert!(outcome.agent.get("mirrored") >= 8, "round {round}: {outcome}");
    }
}

#[test]
fn a_busy_program_gets_the_agent_and_stays_right() {
    if needs_root() {
        return;
    }
    let program = crate::late::program();
    inject_repeatedly(rounds(4), &["same", "rewrite"], || Run::new(&program));
}

fn a_busy_hip_program_gets_the_agent_and_stays_right(hip: &Hip) {
    if needs_root() {
        return;
    }
    let program = hip_program(hip);
    inject_repeatedly(rounds(1), &["rewrite"], || hip.run(&program).env("E2E_NO_AGENT", "1"));
}

fn a_starting_hip_program_gets_the_agent_and_ends_well(hip: &Hip) {
    if needs_root() {
        return;
    }
    let program = hip_program(hip);
    for round in 0..rounds(1) {
        let target = hip.run(&program).env("E2E_NO_AGENT", "1");
        let mut target = target.arg("earlier_and_new_arrays_work_together").spawn();
        sleep(Duration::from_micros(RandomState::new().hash_one(round) % 20_000));
        inject(&target, &[]);
        target.wait_for("ready");
        let outcome = conclude(target);
        assert!(outcome.agent.get("mirrored") >= 1, "round {round}: {outcome}");
    }
}

on_both_stacks!(
    a_busy_hip_program_gets_the_agent_and_stays_right,
    a_starting_hip_program_gets_the_agent_and_ends_well,
);
