//! The agent in processes that did not preload it. Every target is a child of its test.

mod late;
mod random_moments;
mod refusals;
mod starts;
mod status;
mod threads;

use std::env;
use std::path::PathBuf;

use e2e::{Outcome, Program, Run, Running, tracer};
use nix::sys::signal::Signal;
use serde_json::Value;

e2e::main!();

fn build(program: Program) -> PathBuf {
    e2e::or_fail(program.build())
}

fn state_program() -> PathBuf {
    e2e::compile("inject/state.c")
}

fn library(source: &str) -> PathBuf {
    build(Program::new(source).library())
}

fn ready(run: Run) -> Running {
    let mut running = run.spawn();
    running.wait_for("ready");
    running
}

/// `utpx-trace inject`. The agent's counters go to the file that the target's outcome reads.
fn injector() -> Run {
    Run::new(tracer()).arg("inject").env("UTPX_STATS_FILE", "/proc/self/cwd/agent.jsonl")
}

fn try_inject(pid: u32, options: &[&str]) -> Outcome {
    injector().args(["--pid", &pid.to_string()]).args(options).finish()
}

#[track_caller]
fn inject(target: &Running, options: &[&str]) {
    let outcome = try_inject(target.pid(), options);
    assert!(outcome.assert_success().stdout.starts_with("injected"), "{outcome}");
}

fn status_of(pid: u32) -> Value {
    let outcome = try_inject(pid, &["--status"]);
    serde_json::from_str(&outcome.assert_success().stdout).expect("the status is JSON")
}

/// Lets a target finish, which checks its own results.
#[track_caller]
fn resume_and_finish(mut target: Running) -> Outcome {
    target.send_line("");
    finish(target)
}

#[track_caller]
fn finish_from_state(target: Running, state: &str) -> Outcome {
    if !["spin", "malloc", "sigsuspend", "sleep"].contains(&state) {
        return resume_and_finish(target);
    }
    target.signal(Signal::SIGUSR1);
    finish(target)
}

#[track_caller]
fn finish(target: Running) -> Outcome {
    let outcome = target.finish();
    assert!(outcome.assert_success().stdout.ends_with("right\n"), "{outcome}");
    outcome
}

/// How often to repeat a test: `usual` times, or as `E2E_INJECTIONS` says.
fn rounds(usual: usize) -> usize {
    env::var("E2E_INJECTIONS").map_or(usual, |count| count.parse().expect("it is a number"))
}
