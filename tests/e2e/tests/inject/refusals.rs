//! Processes that are confined, or that cannot take the agent.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use e2e::{Run, Running};
use nix::sys::signal::Signal;

use crate::{inject, ready, resume_and_finish, state_program, status_of, try_inject};

fn process_file(pid: u32, name: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap()
}

#[track_caller]
fn assert_refused(pid: u32, cause: &str) {
    let before = process_file(pid, "maps");
    let outcome = try_inject(pid, &[]);
    assert_eq!(outcome.status.code(), Some(125), "{outcome}");
    assert!(outcome.stderr.contains(": refused: ") && outcome.stderr.contains(cause), "{outcome}");
    assert_eq!(process_file(pid, "maps"), before);
}

fn only_child(parent: &Running) -> u32 {
    let pid = parent.pid();
    process_file(pid, &format!("task/{pid}/children")).trim().parse().unwrap()
}

/// Not by the harness, which links every program to the simulator.
pub fn static_program(directory: &Path) -> PathBuf {
    let (source, program) =
        (e2e::workspace().join("tests/programs/inject/state.c"), directory.join("s"));
    Run::new("cc").args(["-static", "-o"]).args([&program, &source]).finish().assert_success();
    program
}

#[e2e::test(root)]
fn a_static_program_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let target = ready(Run::new(static_program(directory.path())).arg("read"));
    assert_refused(target.pid(), "linked statically");
    resume_and_finish(target);
}

#[e2e::test(root)]
fn a_setuid_program_is_refused() {
    // Root starts it, and it becomes nobody.
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("state");
    assert!(Run::new("cp").arg(state_program()).arg(&program).finish().status.success());
    std::os::unix::fs::chown(&program, Some(65534), None).unwrap();
    fs::set_permissions(&program, Permissions::from_mode(0o4755)).unwrap();
    let target = ready(Run::new(&program).arg("read"));
    assert_refused(target.pid(), "setuid");
    resume_and_finish(target);
}

#[e2e::test(root)]
fn a_stopped_or_traced_process_is_refused() {
    let target = ready(Run::new(state_program()).arg("read"));
    target.signal(Signal::SIGSTOP);
    while !process_file(target.pid(), "status").contains("(stopped)") {
        sleep(Duration::from_millis(1));
    }
    assert_refused(target.pid(), "it is stopped");
    target.signal(Signal::SIGCONT);
    resume_and_finish(target);

    let target = ready(Run::new(state_program()).args(["traced"]));
    assert_refused(only_child(&target), "a debugger");
    resume_and_finish(target);
}

#[e2e::test(root)]
fn a_filter_that_would_kill_is_refused_and_one_that_denies_is_not() {
    let confined = |how| ready(Run::new(state_program()).arg(how));
    let target = confined("kill_on_memfd");
    assert_refused(target.pid(), "would kill it for memfd_create");
    resume_and_finish(target);

    let target = confined("kill_on_userfaultfd");
    assert_refused(target.pid(), "use `--faults mprotect`");
    inject(&target, &["--faults", "mprotect"]);
    resume_and_finish(target);

    let late = Run::new(state_program()).arg("as_in_docker").arg(crate::late::program());
    let target = ready(late.arg("files_move_closed_blocks"));
    inject(&target, &[]);
    assert_eq!(resume_and_finish(target).agent.lines[0]["back_end"], "mprotect");
}

#[e2e::test(root)]
fn a_process_in_other_namespaces_gets_an_agent_that_it_cannot_see() {
    // The mounts are the new namespace's own, and the program is its first process.
    let script = r#"mount -t tmpfs none "$0" && exec ./late earlier_and_new_arrays_work_together"#;
    let hidden = e2e::agent().parent().unwrap().to_owned();
    let run = Run::new("unshare").args(["--mount", "--pid", "--fork", "--mount-proc"]);
    let run = run.args(["sh", "-c", script]).arg(hidden).env("LD_LIBRARY_PATH", ".");
    let target = ready(run.beside(&crate::late::program()).beside(&e2e::simulator()));
    try_inject(only_child(&target), &[]).assert_success();
    assert_eq!(status_of(only_child(&target))["hooked"], true);
    let outcome = resume_and_finish(target);
    assert_eq!([outcome.agent.get("pid"), outcome.agent.get("mirrored")], [1, 1]);
}

#[e2e::test(root)]
fn a_library_that_cannot_be_hooked_never_terminates_the_process() {
    let driver = crate::library("libraries/unknown_driver.c");
    let target = ready(Run::new(state_program()).arg("read").env("LD_PRELOAD", driver));
    let outcome = try_inject(target.pid(), &["--fallback", "fail"]);
    assert!(outcome.stderr.contains("failed: the agent cannot start: cannot hook"), "{outcome}");
    assert_eq!(status_of(target.pid())["active"], false);
    resume_and_finish(target);
}

#[e2e::test(root)]
fn an_ordinary_user_is_advised_to_use_sudo() {
    let target = ready(Run::new(state_program()).arg("read"));
    let injector = Run::unprivileged(&e2e::tracer());
    let outcome = injector.args(["inject", "--pid", &target.pid().to_string()]).finish();
    assert!(outcome.stderr.contains("not permitted; use sudo"), "{outcome}");
    resume_and_finish(target);
}
