//! Injections at random moments into a program that is starting, or whose eight threads are busy.

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use e2e::{Hip, Run};

use crate::{inject, ready, resume_and_finish, rounds};

pub fn hip_program(hip: &Hip) -> PathBuf {
    hip.program("inject/late.cpp").include("shim/runtime.hip").build().unwrap()
}

fn inject_repeatedly(count: usize, addressings: &[&str], target: impl Fn() -> Run) {
    for (round, addressing) in addressings.iter().cycle().take(count).enumerate() {
        let target = ready(target().arg("busy"));
        sleep(Duration::from_micros(RandomState::new().hash_one(round) % 20_000));
        inject(&target, &["--addressing", addressing]);
        let outcome = resume_and_finish(target);
        assert!(outcome.agent.get("mirrored") >= 8, "round {round}: {outcome}");
    }
}

#[e2e::test(root)]
fn a_busy_program_gets_the_agent_and_stays_right() {
    let program = crate::late::program();
    inject_repeatedly(rounds(4), &["same", "rewrite"], || Run::new(&program));
}

#[e2e::test(root, hip)]
fn a_busy_hip_program_gets_the_agent_and_stays_right(hip: &Hip) {
    let program = hip_program(hip);
    let addressings = hip.addressings();
    inject_repeatedly(rounds(addressings.len()), addressings, || {
        hip.run(&program).env("E2E_NO_AGENT", "1")
    });
}

#[e2e::test(root, hip)]
fn a_starting_hip_program_gets_the_agent_and_succeeds(hip: &Hip) {
    let program = hip_program(hip);
    for round in 0..rounds(1) {
        let target = hip.run(&program).env("E2E_NO_AGENT", "1");
        let mut target = target.arg("earlier_and_new_arrays_work_together").spawn();
        sleep(Duration::from_micros(RandomState::new().hash_one(round) % 20_000));
        inject(&target, &[]);
        target.wait_for("ready");
        let outcome = resume_and_finish(target);
        assert!(outcome.agent.get("mirrored") >= 1, "round {round}: {outcome}");
    }
}
