//! Injection at start-up. Only private copies of programs are watched.

use std::fs;
use std::path::{Path, PathBuf};

use e2e::{Outcome, Program, Run, Running};
use serde_json::Value;
use tempfile::TempDir;

use crate::threads::injector_killed_after;
use crate::{build, finish, injector, rounds};

struct Directory(TempDir);

impl Directory {
    fn new() -> Self {
        let directory = Self(tempfile::tempdir().unwrap());
        Run::new("chmod").arg("755").arg(directory.0.path()).finish().assert_success();
        directory
    }

    fn install(&self, file: impl AsRef<Path>, name: &str, mode: &str) -> PathBuf {
        let copy = self.0.path().join(name);
        e2e::install(file.as_ref(), &copy, mode);
        copy
    }

    fn program(&self) -> PathBuf {
        self.install(build(Program::on_shim("inject/start.cpp")), "start", "755")
    }

    fn script(&self, name: &str, text: &str) -> PathBuf {
        let draft = self.0.path().join("draft");
        fs::write(&draft, text).unwrap();
        self.install(draft, name, "755")
    }
}

fn watch(injector: Run, files: &[&Path]) -> Running {
    let mut watcher = files.iter().fold(injector, |run, it| run.arg("--starts-of").arg(it)).spawn();
    watcher.wait_for("watching");
    watcher
}

/// The line about each chosen start, once there is one with `last` in it.
fn report(mut watcher: Running, last: &str) -> Vec<Value> {
    watcher.wait_for(last);
    let outcome = watcher.finish();
    outcome.assert_success().stdout.lines().map(|it| serde_json::from_str(it).unwrap()).collect()
}

fn chosen(run: Run) -> Run {
    run.env("UTPX_CHOSEN", "1")
}

#[track_caller]
fn assert_mirrored(run: Run) -> Outcome {
    let outcome = finish(chosen(run).spawn());
    let counts = [outcome.agent.find("mirrored"), outcome.simulator.find("managed_allocations")];
    assert_eq!(counts, [Some(1), Some(0)], "{outcome}");
    outcome
}

#[e2e::test(root)]
fn the_agent_is_loaded_before_the_first_constructor_and_leaves_no_trace() {
    let directory = Directory::new();
    let program = directory.program();
    let mut watcher = watch(injector(), &[&program]);
    for _ in 0..rounds(3) {
        assert_mirrored(Run::new(&program));
    }
    // The program's own settings are neither used nor changed.
    let run = Run::new(&program).env("LD_PRELOAD", "libresolv.so.2").env("UTPX_MODE", "bad");
    let seen = assert_mirrored(run).stdout;
    assert!(!seen.contains("utpx/libutpx.so"), "{seen}");
    let is_set =
        |line: &&str| ["=libresolv", "INJECTED", "_MODE"].iter().any(|it| line.contains(it));
    let set: Vec<_> = seen.lines().filter(is_set).collect();
    assert_eq!(set, ["variable LD_PRELOAD=libresolv.so.2", "variable UTPX_MODE=bad"]);

    assert!(finish(Run::new(&program).spawn()).agent.lines.is_empty());
    watcher.send_line(program.to_str().unwrap());
    watcher.wait_for("removed");
    assert!(finish(chosen(Run::new(&program)).spawn()).agent.lines.is_empty());
}

#[e2e::test(root)]
fn every_form_of_exec_is_intercepted() {
    let directory = Directory::new();
    let (program, launcher) = (directory.program(), e2e::compile("inject/launcher.c"));
    let watcher = watch(injector(), &[&program]);
    for form in ["thread", "descriptor", "spawn"] {
        assert_mirrored(Run::new(&launcher).arg(form).arg(&program));
        assert_mirrored(Run::unprivileged(&launcher).arg(form).arg(&program));
    }
    let contained = Run::new("unshare").args(["--mount", "--pid", "--fork", "--mount-proc"]);
    assert_mirrored(contained.arg(&program).arg("last"));
    assert!(report(watcher, " last").iter().all(|line| line["error"].is_null()));
}

#[e2e::test(root)]
fn an_interpreter_is_shown_with_its_script() {
    let directory = Directory::new();
    let program = directory.program();
    let direct = directory.script("direct", &format!("#!{} -u\n", program.display()));
    let by_env = directory.script("by_env", &format!("#!/usr/bin/env {}\n", program.display()));
    let watcher = watch(injector(), &[&program]);
    for _ in 0..rounds(3) {
        assert_mirrored(Run::new(&direct).arg("a"));
    }
    assert_mirrored(Run::new(&by_env).arg("last"));
    let lines = report(watcher, " last");
    let [program, direct, by_env] = [&program, &direct, &by_env].map(|path| path.display());
    assert_eq!(lines[0]["command"], format!("{program} -u {direct} a"));
    assert_eq!(lines[lines.len() - 1]["command"], format!("{program} {by_env} last"));
}

#[e2e::test(root)]
fn a_process_that_is_seized_while_it_loads_is_executed_again_with_the_same_arguments() {
    let directory = Directory::new();
    let (program, pipe) = (directory.program(), directory.0.path().join("pipe"));
    let script = directory.script("script", &format!("#!{} -u\n", program.display()));
    Run::new("mkfifo").arg(&pipe).finish().assert_success();
    let with_script = format!("argument -u\nargument {}\nargument a\n", script.display());
    for (command, expected) in [(&program, "argument a\n"), (&script, &with_script)] {
        let watcher = watch(injector_killed_after(0).env("SEIZE_LATE", "1"), &[&program]);
        // The loader waits for the pipe, and then continues without it.
        let target = chosen(Run::new(command)).arg("a").env("LD_PRELOAD", &pipe).spawn();
        assert_eq!(report(watcher, "command")[0]["error"], Value::Null);
        fs::write(&pipe, "").unwrap();
        let outcome = finish(target);
        let arguments =
            outcome.stdout.split_inclusive('\n').filter(|it| it.starts_with("argument"));
        assert_eq!(arguments.collect::<String>(), expected);
        assert_eq!(outcome.agent.get("mirrored"), 1);
    }
}

#[e2e::test(root)]
fn a_program_whose_own_code_has_run_is_never_executed_again() {
    let directory = Directory::new();
    let program = directory.install(crate::state_program(), "state", "755");
    let watcher = watch(injector_killed_after(0).env("SEIZE_LATE", "1"), &[&program]);
    let target = chosen(Run::new(&program)).arg("epoll").spawn();
    report(watcher, "command");
    assert_eq!(crate::resume_and_finish(target).stdout, "ready\nright\n");
}

#[e2e::test(root)]
fn a_watched_script_s_interpreter_gets_the_agent() {
    let directory = Directory::new();
    let program = directory.program();
    let script = directory.script("script", &format!("#!/usr/bin/env {}\n", program.display()));
    for files in [&[&*script][..], &[&script, &program]] {
        let watcher = watch(injector(), files);
        assert_mirrored(Run::new(&script));
        assert_eq!(report(watcher, "command").len(), 1);
    }
}

#[e2e::test(root)]
fn a_program_that_cannot_take_the_agent_runs_without() {
    let (directory, state) = (Directory::new(), crate::state_program());
    let plain = directory.install(&state, "plain", "755");
    let setuid = directory.install(&state, "setuid", "4755");
    let linked = crate::refusals::static_program(directory.0.path());
    for (run, file, cause) in [
        (Run::new("prlimit").arg("--nofile=24").arg(&plain), &plain, "Max open files"),
        (Run::new(&setuid), &setuid, "setuid"),
        (Run::new(&linked), &linked, "linked statically"),
        (Run::new(&plain).preloaded(), &plain, "preloads the agent"),
        (Run::new(&state).arg("kill_on_memfd").arg(&plain), &plain, "would kill it"),
    ] {
        let watcher = watch(injector(), &[file]);
        crate::resume_and_finish(chosen(run).arg("read").spawn());
        let error = report(watcher, "command")[0]["error"].to_string();
        assert!(error.contains("refused: ") && error.contains(cause), "{error}");
    }
}

#[e2e::test(root)]
fn the_injector_s_death_after_any_step_leaves_the_program_running() {
    let directory = Directory::new();
    let program = directory.program();
    for step in e2e::sampled_steps(8) {
        let _watcher = watch(injector_killed_after(step), &[&program]);
        let mut target = chosen(Run::new(&program)).spawn();
        target.wait_for("right");
        if !target.finish().assert_success().agent.lines.is_empty() {
            return assert!(step > 20, "{step}");
        }
    }
}
