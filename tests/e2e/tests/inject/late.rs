//! What the agent does in a program that had already run.

use std::path::PathBuf;

use e2e::{Hip, HipProgram, Outcome, Program, Run};

use crate::{build, inject, ready, resume_and_finish, try_inject};

pub fn program() -> PathBuf {
    build(Program::on_shim("inject/late.cpp"))
}

#[track_caller]
fn run(target: Run, case: &str, options: &[&str]) -> Outcome {
    let target = ready(target.arg(case));
    inject(&target, options);
    resume_and_finish(target)
}

/// `target` makes a run of the program.
fn check_earlier_state(target: impl Fn() -> Run, addressing: &str) {
    let run = |case| run(target(), case, &["--addressing", addressing]);
    let counts = |it: &Outcome| ["mirrored", "demoted", "advised"].map(|name| it.agent.get(name));

    let outcome = run("earlier_and_new_arrays_work_together");
    assert_eq!(counts(&outcome), [1, 0, 1], "{outcome}");
    let outcome = run("earlier_struct_points_to_a_new_array");
    assert_eq!(counts(&outcome), [1, (addressing == "rewrite").into(), 0], "{outcome}");
    let outcome = run("earlier_graph_reaches_a_new_array");
    assert!(outcome.warnings()[0].contains("built before the agent came"), "{outcome}");
}

#[e2e::test(root)]
fn state_from_before_the_injection_works_with_mirrors() {
    for addressing in ["same", "rewrite"] {
        check_earlier_state(|| Run::new(program()), addressing);
        let options = ["--addressing", addressing];
        let outcome = run(Run::new(program()), "capture_in_progress_stays_intact", &options);
        assert_eq!(["mirrored", "demoted"].map(|name| outcome.agent.get(name)), [1, 0]);
    }
}

#[e2e::test(root, hip)]
fn state_from_before_the_injection_works_on_hip(hip: &Hip) {
    let program = crate::random_moments::hip_program(hip);
    let module = HipProgram::companion(hip, "common.hsaco").unwrap().build().unwrap();
    let target = || hip.run(&program).env("E2E_NO_AGENT", "1");
    for &addressing in hip.addressings() {
        check_earlier_state(target, addressing);
        let options = ["--addressing", addressing];
        let outcome = run(target().beside(&module), "earlier_module_reaches_a_new_array", &options);
        let warns = outcome.warnings().iter().any(|it| it.contains("loaded before the agent"));
        assert_eq!([warns, outcome.agent.get("demoted") != 0], [addressing == "rewrite"; 2]);
    }
}

#[e2e::test(root)]
fn earlier_memory_is_advised_and_prefetched_and_a_second_injection_does_nothing() {
    let target = ready(Run::new(program()).arg("earlier_and_new_arrays_work_together"));
    let first = try_inject(target.pid(), &[]);
    assert!(first.assert_success().stdout.contains("A restart under"), "{first}");
    let second = try_inject(target.pid(), &["--mode", "HOST"]);
    assert!(second.assert_success().stdout.contains("has the agent already"), "{second}");
    let Outcome { simulator, agent, .. } = resume_and_finish(target);
    assert_eq!([agent.get("mirrored"), simulator.get("managed_allocations")], [1, 1]);
    assert_eq!([simulator.get("advice"), simulator.get("prefetches")], [2, 2]);
}

#[e2e::test(root)]
fn a_preloaded_agent_is_left_as_it_is() {
    for target in [Run::new(program()), Run::new(crate::state_program())] {
        let target = ready(target.arg("no_descriptor_is_left").preloaded());
        let outcome = try_inject(target.pid(), &[]);
        assert!(outcome.assert_success().stdout.contains("has the agent already"), "{outcome}");
        resume_and_finish(target);
    }
}

#[e2e::test(root)]
fn another_user_s_program_gets_the_wrappers_of_libc() {
    let library = crate::library("inject/writer.c");
    for (case, faults) in [
        ("files_move_closed_blocks", "userfaultfd"),
        ("files_move_closed_blocks", "mprotect"),
        ("library_loaded_later_moves_closed_blocks", "mprotect"),
        ("own_handler_gets_no_fault_of_a_mirror", "mprotect"),
    ] {
        let target = Run::unprivileged(&program()).beside(&library);
        assert!(run(target, case, &["--faults", faults]).agent.get("faults") > 0, "{case}");
    }
}

#[e2e::test(root)]
fn the_program_is_left_no_descriptor_and_no_error_of_the_loader_s() {
    let outcome = run(Run::new(program()), "no_descriptor_is_left", &[]);
    assert_eq!(outcome.stderr, "");
}

/// Injects into any program, as its first constructors run.
fn run_paused(target: Run, case: &str) -> Outcome {
    let target = target.beside(&crate::library("inject/pause.c")).env("LD_PRELOAD", "./pause");
    let target = ready(target.arg(case));
    inject(&target, &[]);
    let outcome = target.finish();
    outcome.assert_success();
    outcome
}

#[e2e::test(root)]
fn a_gpu_library_that_is_loaded_later_is_hooked() {
    for case in ["driver_is_loaded_late", "driver_is_loaded_with_deep_binding"] {
        let outcome = run_paused(Run::new(e2e::compile("late_load.c")), case);
        assert_eq!(outcome.agent.get("mirrored"), 1, "{outcome}");
    }
}

#[e2e::test(root)]
fn mpi_and_rdma_are_wrapped() {
    let versions = e2e::workspace().join("tests/programs/mpi/verbs.map");
    let libraries = Program::new("mpi/verbs.c").source("mpi/narrow.c").library();
    let libraries = build(
        libraries.flag(&format!("-Wl,-soname,verbs,--version-script={}", versions.display())),
    );
    let program = Program::on_shim("mpi/stand_ins.cpp").source("cases/main.cpp");
    let program = build(program.flag(libraries.to_str().unwrap()));
    let run = |case| run_paused(Run::unprivileged(&program).beside(&libraries), case);
    assert_eq!(run("registrations").agent.get("demoted"), 4);
    assert_eq!(run("narrow_handles").agent.get("bytes_down"), 3 * (64 << 10));
}

#[e2e::test(root)]
fn a_program_at_a_fixed_address_still_reaches_libc() {
    let program = build(Program::new("inject/state.c").flag("-fno-pic").flag("-no-pie"));
    run(Run::new(program), "read", &[]);
}
