//! `utpx-trace run` changes nothing about a command but its memory. `mpi.rs` has it with `mpirun`.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use e2e::{Outcome, Program, Run, compile, tracer};
use nix::sys::signal::Signal;

e2e::main!();

fn run(words: &str) -> Run {
    Run::new(tracer()).arg("run").args(words.split_whitespace())
}

#[track_caller]
fn assert_mirrored(outcome: &Outcome) {
    assert!(outcome.assert_success().agent.get("mirrored") > 0, "{outcome}");
    assert_eq!(outcome.simulator.get("managed_allocations"), 0, "{outcome}");
}

#[e2e::test]
fn it_becomes_the_command_with_each_setting_in_its_variable() {
    let script = r#"test "$UTPX_ROOT_PID" = $$ && test "$UTPX_STATS_FILE" = "$(pwd -P)/stats" &&
        echo $UTPX_MODE $UTPX_ADDRESSING ${UTPX_FALLBACK-unset} $UTPX_LOG $UTPX_STATS; exit 9"#;
    let outcome = run("--mode host --log OFF --stats --stats-file stats -- sh -c")
        .arg(script)
        .env("UTPX_MODE", "overridden")
        .env("UTPX_ADDRESSING", "Rewrite")
        .env("UTPX_FALLBACK", "")
        .finish();
    assert_eq!(outcome.stdout, "HOST rewrite unset off 1\n", "{outcome}");
    assert_eq!(outcome.status.code(), Some(9));
}

#[e2e::test]
fn other_preloads_stay_first_and_there_is_one_agent() {
    let directory = tempfile::tempdir().unwrap();
    let of_the_site = directory.path().join("libutpx.so");
    e2e::install(&e2e::agent(), &of_the_site, "644");
    let nested = run("--").arg(tracer()).args(["run", "printenv", "LD_PRELOAD"]);
    let preloads = format!("libm.so.6 {}::libc.so.6", of_the_site.display());
    let outcome = nested.env("LD_PRELOAD", preloads).finish();
    let agent = fs::canonicalize(e2e::agent()).unwrap();
    let expected = format!("libm.so.6:libc.so.6:{}\n", agent.display());
    assert_eq!(outcome.assert_success().stdout, expected);
}

#[e2e::test]
fn of_two_agents_the_first_works_and_the_second_is_silent() {
    let directory = tempfile::tempdir().unwrap();
    let renamed = directory.path().join("libutpx-0.1.so");
    e2e::install(&e2e::agent(), &renamed, "644");
    for faults in ["userfaultfd", "mprotect"] {
        let run = run("--fallback fail --faults").arg(faults).arg(compile("sample.c"));
        let outcome = run.env("LD_PRELOAD", &renamed).finish();
        assert_mirrored(&outcome);
        assert_eq!((outcome.agent.lines.len(), &*outcome.stderr), (1, ""), "{outcome}");
    }
}

#[e2e::test]
fn a_preload_that_wraps_malloc_and_write_works_beside_the_agent() {
    let tool = Program::new("io/profiler.c").library().build().unwrap();
    let program = Program::on_shim("io/io.cpp").source("cases/main.cpp").build().unwrap();
    let case = "every_file_call_moves_the_full_count_and_the_right_bytes";
    // Under mprotect, a write that missed the agent's wrapper would fail.
    let run = run("--faults mprotect --").arg(program).arg(case).env("LD_PRELOAD", tool);
    let outcome = run.finish();
    assert_mirrored(&outcome);
    assert!(outcome.stderr.contains("the profiler saw allocations and writes"), "{outcome}");
}

#[e2e::test]
fn the_address_sanitizer_works_beside_the_agent() {
    let asked = Command::new("cc").arg("-print-file-name=libasan.so").output().unwrap();
    let runtime = String::from_utf8(asked.stdout).unwrap();
    if !Path::new(runtime.trim()).is_file() {
        e2e::skip("it needs gcc's libasan");
    }
    for faults in ["userfaultfd", "mprotect"] {
        let run = run("--faults").arg(faults).arg(compile("sample.c"));
        let run = run.env("LD_PRELOAD", runtime.trim()).env("ASAN_OPTIONS", "detect_leaks=0");
        assert_mirrored(&run.finish());
    }
}

#[e2e::test]
fn standard_input_and_further_descriptors_reach_the_command_unread() {
    let script = r#"printf 'one\ntwo\n' | "$0" run -- cat - /dev/fd/7 7<<<three"#;
    let outcome = Run::new("bash").args(["-c", script]).arg(tracer()).finish();
    assert_eq!(outcome.assert_success().stdout, "one\ntwo\nthree\n");
}

#[e2e::test]
fn a_signal_reaches_the_command_and_its_death_reaches_the_caller() {
    for signal in [Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGKILL] {
        let mut program = run("--").arg(Program::on_shim("phases.cpp").build().unwrap()).spawn();
        program.send_line("");
        program.wait_for("phase 1 is right");
        program.signal(signal);
        assert_eq!(program.finish().status.signal(), Some(signal as i32));
    }
}

#[e2e::test]
fn ignored_and_blocked_signals_stay_as_the_caller_had_them() {
    let show = ["grep", "^Sig[BI]", "/proc/self/status"];
    let seen = [&[][..], &["--ignore-signal=PIPE,HUP", "--block-signal=USR1"]].map(|options| {
        let plain = Run::new("env").args(options).args(show).finish();
        let under = Run::new("env").args(options).arg(tracer()).arg("run").args(show).finish();
        assert_eq!(under.assert_success().stdout, plain.stdout);
        plain.stdout
    });
    assert_ne!(seen[0], seen[1]);
}

#[e2e::test]
fn a_launcher_that_would_leave_other_nodes_out_causes_a_note() {
    let directory = tempfile::tempdir().unwrap();
    let launcher = directory.path().join("mpirun");
    e2e::install(Path::new("/bin/true"), &launcher, "755");
    let said = |words: &str| run("--").arg(&launcher).args(words.split(' ')).finish().stderr;
    for words in ["--host a,b ./solver", "-hostfile nodes ./solver", "--host=a ./solver"] {
        assert!(said(words).contains("mpirun utpx-trace run"), "{words}");
    }
    assert_eq!(said("-n 2 ./solver") + &said("--host a,b -x LD_PRELOAD ./solver"), "");
}
