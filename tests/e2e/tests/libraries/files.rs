//! The library's name, its file, and how it is loaded.

use e2e::{Hip, HipProgram, Leg, Program, Run, simulator};

use crate::{
    assert_mirrored, build, inject, injected, named, ready, steps, under_agent, with_contents,
};

fn unknown_driver() -> std::path::PathBuf {
    build(Program::new("libraries/unknown_driver.c").library())
}

/// The driver with one of its strings changed.
fn driver_with(old: &str, new: &str) -> Vec<u8> {
    let mut bytes = std::fs::read(simulator()).unwrap();
    let at = bytes.windows(old.len()).position(|it| it == old.as_bytes()).unwrap();
    bytes[at..][..new.len()].copy_from_slice(new.as_bytes());
    bytes
}

#[e2e::test]
fn a_driver_is_hooked_under_any_file_name_and_soname() {
    let driver = with_contents("plug in", &driver_with("libcuda.so.1", "libother.so\0"));
    let run = steps("open").args(["./plug in", "use"]).beside(&driver.0);
    assert_mirrored(&under_agent(run), 1);
}

#[e2e::test]
fn a_driver_is_hooked_when_loaded_from_memory_or_by_a_thread_that_outlives_the_first() {
    for plan in ["open-from-memory libcuda.so.1 use", "leave open libcuda.so.1 use"] {
        assert_mirrored(&under_agent(steps(plan)), 1);
    }
}

#[e2e::test]
fn a_driver_that_was_unloaded_is_hooked_again() {
    let plan = "open ./libcuda.so.1 close open ./libcuda.so.1 use";
    assert_mirrored(&under_agent(steps(plan)), 1);
}

#[e2e::test]
fn a_driver_without_gmon_start_is_hooked_where_its_allocator_is_ruled_out() {
    let driver = with_contents("quiet", &driver_with("__gmon_start__", "__none"));
    assert_mirrored(&under_agent(steps("open ./quiet use").beside(&driver.0)), 1);
}

#[e2e::test]
fn a_driver_is_hooked_in_a_program_that_is_built_for_profiling() {
    let program = build(Program::new("libraries/steps.c").flag("-pg").flag("-rdynamic"));
    let run = Run::new(program).args(["open", "libcuda.so.1", "use"]);
    assert_mirrored(&run.preloaded().finish(), 1);
}

#[e2e::test]
fn a_driver_in_another_namespace_gets_the_fallback_and_a_warning() {
    let forwarder = crate::front(&[]);
    for plan in ["open-isolated libcuda.so.1 use", "open-isolated ./front use"] {
        for (fallback, counts) in [("host", [1, 0]), ("native", [0, 1])] {
            let run = steps(plan).beside(&forwarder).env("REAL_DRIVER", "libcuda.so.1");
            let outcome = run.preloaded().env("UTPX_FALLBACK", fallback).finish();
            let agent = &outcome.assert_success().agent;
            assert_eq!(["host", "native"].map(|name| agent.get(name)), counts, "{outcome}");
            // Each allocation that goes to the host also causes the warning about atomics.
            let warnings = outcome.warnings();
            assert_eq!(warnings.len() as u64, 1 + counts[0], "{outcome}");
            assert!(warnings[0].contains("dlmopen"), "{outcome}");
        }
    }
}

#[e2e::test]
fn a_driver_that_cannot_be_hooked_stops_a_program_that_rules_out_its_allocator() {
    for open in ["open", "open-isolated", "open-from-memory"] {
        let run = steps(&format!("{open} ./unknown_driver")).beside(&unknown_driver());
        let outcome = under_agent(run);
        assert!(outcome.was_stopped() && outcome.stderr.contains("cannot hook"), "{outcome}");
    }
}

#[e2e::test]
fn an_old_driver_that_lacks_basic_functions_is_not_taken_for_a_tool() {
    let driver = Program::new("libraries/unknown_driver.c").library().flag("-DLARGE");
    let driver = named("old", &build(driver.flag("-Wl,-soname,libcuda.so.1")));
    let outcome = under_agent(steps("open ./old").beside(&driver.0));
    assert!(outcome.was_stopped() && outcome.stderr.contains("cannot hook"), "{outcome}");
}

#[e2e::test(root)]
fn injection_finds_a_driver_that_was_deleted_replaced_or_renamed() {
    let newer = named("newer", &unknown_driver());
    for change in ["remove libcuda.so.1", "rename newer libcuda.so.1", "rename libcuda.so.1 old"] {
        let run = steps(&format!("open ./libcuda.so.1 start {change} wait use")).beside(&newer.0);
        assert_mirrored(&injected(run), 1);
    }
    let outcome = injected(steps("open ./libcuda.so.1 start enter / wait use"));
    assert_eq!(outcome.assert_success().simulator.get("link_kernel"), 0, "{outcome}");
}

#[e2e::test(root)]
fn injection_finds_a_driver_in_another_namespace() {
    for plan in ["open-isolated libcuda.so.1 wait use", "wait open-isolated libcuda.so.1 use"] {
        let outcome = injected(steps(plan));
        assert_eq!(outcome.assert_success().agent.get("host"), 1, "{outcome}");
    }
}

/// Memory has the probes' breakpoints where the agent needs the file's bytes.
#[e2e::test(root)]
fn a_deleted_driver_is_hooked_while_it_is_traced() {
    let target = ready(steps("open ./libcuda.so.1 start remove libcuda.so.1 wait use"));
    let tracer = Run::new(e2e::tracer()).args(["--format", "json", "--pid"]);
    let mut tracer = tracer.arg(target.pid().to_string()).spawn();
    tracer.wait_for("tracing");
    inject(&target);
    assert_mirrored(&target.finish(), 1);
    let report = tracer.finish();
    assert!(report.assert_success().stdout.contains("increment"), "{report}");
}

#[e2e::test(root)]
fn a_process_whose_first_thread_has_ended_is_injected_and_shows_its_status() {
    let target = ready(steps("open libcuda.so.1 start leave wait use"));
    inject(&target);
    let status = Run::new(e2e::tracer()).args(["inject", "--status", "--pid"]);
    let status = status.arg(target.pid().to_string()).finish();
    assert!(status.assert_success().stdout.contains(r#""hooked":true"#), "{status}");
    assert_mirrored(&target.finish(), 1);
}

#[e2e::test(hip)]
fn kernels_are_found_with_no_files_and_no_first_thread(hip: &Hip) {
    let library = HipProgram::companion(hip, "put_first.so").unwrap().build().unwrap();
    let run = hip.run_unprivileged(&hip.compile("libraries/runtimes.hip")).beside(&library);
    let outcome = run.arg("files_are_gone").leg(Leg::Rewrite).env("UTPX_LOG", "info").finish();
    assert!(outcome.assert_success().stderr.contains("mirroring with"), "{outcome}");
    assert_eq!(outcome.warnings(), [""; 0]);
}
