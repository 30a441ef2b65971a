//! The agent finds a GPU library by what is mapped and what it exports, however it was loaded.

mod copies;
mod files;
mod forwarders;
mod starting;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use e2e::{Leg, Outcome, Program, Run, Running, simulator};
use tempfile::TempDir;

e2e::main!();

fn build(program: Program) -> PathBuf {
    e2e::or_fail(program.build())
}

/// `libraries/steps.c`, as an ordinary user, in a directory that has the driver as `libcuda.so.1`.
fn steps(steps: &str) -> Run {
    Run::unprivileged(&e2e::compile("libraries/steps.c")).args(steps.split(' '))
}

/// A directory with one file, for a [`Run`] to take a copy of.
struct Named(PathBuf, #[expect(dead_code)] TempDir);

fn named(name: &str, file: &Path) -> Named {
    with_contents(name, &fs::read(file).unwrap())
}

fn with_contents(name: &str, contents: &[u8]) -> Named {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(name);
    fs::write(&path, contents).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    Named(path, directory)
}

/// `libraries/front.c` with all the driver's functions.
fn front(flags: &[&str]) -> PathBuf {
    let symbols = Run::new("nm").args(["--dynamic", "--defined-only", "-j"]).arg(simulator());
    let symbols = symbols.finish().stdout;
    let functions: Vec<_> = symbols.lines().filter(|name| name.starts_with("cu")).collect();
    front_of(&functions, flags)
}

fn front_of(functions: &[&str], flags: &[&str]) -> PathBuf {
    let functions: String = functions.iter().map(|name| format!("F({name}) ")).collect();
    let program = Program::new("libraries/front.c").library().flag("-O0");
    let program = program.flag(&format!("-DFUNCTIONS={functions}"));
    build(flags.iter().fold(program, |program, flag| program.flag(flag)))
}

fn under_agent(run: Run) -> Outcome {
    run.leg(Leg::Same).finish()
}

fn ready(run: Run) -> Running {
    let mut running = run.spawn();
    running.wait_for("ready");
    running
}

fn injector(target: &Running) -> Run {
    let injector = Run::new(e2e::tracer()).args(["inject", "--fallback", "host", "--pid"]);
    injector
        .arg(target.pid().to_string())
        .env("UTPX_STATS_FILE", "/proc/thread-self/cwd/agent.jsonl")
}

#[track_caller]
fn inject(target: &Running) {
    let outcome = injector(target).finish();
    assert!(outcome.assert_success().stdout.starts_with("injected"), "{outcome}");
}

/// Injects at the step `wait`.
#[track_caller]
fn injected(run: Run) -> Outcome {
    let target = ready(run);
    inject(&target);
    target.finish()
}

#[track_caller]
fn assert_mirrored(outcome: &Outcome, arrays: u64) {
    let Outcome { agent, simulator, stderr, .. } = outcome.assert_success();
    assert_eq!([agent.get("mirrored"), agent.get("demoted")], [arrays, 0], "{outcome}");
    assert_eq!(simulator.get("managed_allocations"), 0, "{outcome}");
    assert_eq!((simulator.get("link_kernel"), stderr.as_str()), (0, ""), "{outcome}");
}
