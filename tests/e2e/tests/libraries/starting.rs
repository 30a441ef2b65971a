//! The agent never runs a library's constructor early, nor on a thread of its own.

use e2e::{Program, Run, holds_in_time};

use crate::{assert_mirrored, build, front, injected, injector, ready, steps};

#[e2e::test(root)]
fn injection_leaves_the_driver_s_constructor_to_the_program() {
    // The one that is preloaded last is constructed first.
    let pause = build(Program::new("inject/pause.c").library());
    let run = steps("open ./front use").beside(&front(&["-DLARGE"])).beside(&pause);
    let run = run.env("LD_PRELOAD", "./front ./pause").env("REAL_DRIVER", "libcuda.so.1");
    assert_mirrored(&injected(run), 1);
}

#[e2e::test(root)]
fn injection_waits_for_a_dlopen_in_progress() {
    // Once the pause is over, the agent and the driver are loaded in either order.
    let (front, pause) = (front(&["-DJUMPS"]), build(Program::new("inject/pause.c").library()));
    let run = steps("open ./pause open ./front wait use").beside(&front).beside(&pause);
    let mut target = ready(run.env("REAL_DRIVER", "libcuda.so.1"));
    let injector = injector(&target).spawn();
    let threads = format!("/proc/{}/task", target.pid());
    assert!(holds_in_time(|| std::fs::read_dir(&threads).unwrap().count() == 2));
    target.send_line("");
    injector.finish().assert_success();
    assert_mirrored(&target.finish(), 1);
}

#[e2e::test(root)]
fn injection_waits_for_libc_s_constructor() {
    let outcome = injected(Run::new(e2e::compile("libraries/early.c")));
    assert_eq!(outcome.assert_success().stdout, "ready\nright\n");
}

#[e2e::test(root)]
fn injection_follows_a_program_across_exec() {
    for _ in 0..3 {
        let outcome = injected(Run::new(e2e::compile("libraries/early.c")).args(["again", "200"]));
        assert_eq!(outcome.assert_success().stdout, "ready\nright\n");
    }
}

#[e2e::test]
fn a_wrapped_call_from_a_constructor_runs_no_other_constructor() {
    let library = || Program::new("libraries/constructors.c").library();
    let [mpi, caller] = [library(), library().flag("-DCALLER")].map(build);
    let preload = std::env::join_paths([e2e::agent(), mpi, caller]).unwrap();
    let run = Run::new(e2e::compile("libraries/early.c")).args(["more", "0"]);
    let outcome = run.env("LD_PRELOAD", preload).finish();
    assert_eq!(outcome.assert_success().stdout, "called\nconstructed\nright\n");
}
