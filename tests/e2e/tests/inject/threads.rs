//! A hijacked thread resumes unchanged, wherever it was and whenever the injector dies.

use std::os::unix::process::ExitStatusExt;

use e2e::{Program, Run};

use crate::{
    build, finish_from_state, inject, injector, ready, state_program, status_of, try_inject,
};

#[e2e::test(root)]
fn a_thread_keeps_its_registers_errno_signals_and_system_call() {
    for state in ["spin", "malloc", "read", "poll", "epoll", "sigsuspend", "main_has_ended"] {
        let target = ready(Run::new(state_program()).arg(state));
        inject(&target, &["--stats"]);
        let outcome = finish_from_state(target, state);
        assert!(outcome.stderr.contains("loaded no GPU library"), "{state}: {outcome}");
    }
}

/// The injector, which kills itself after its `step`th change to its target.
pub fn injector_killed_after(step: usize) -> Run {
    let killer = crate::library("inject/die.c");
    injector().env("LD_PRELOAD", killer).env("DIE_AFTER", step.to_string())
}

/// Returns the number of steps.
fn kill_at_each_step(state: &str) -> usize {
    // With the driver loaded, there are patches to write.
    let program = build(Program::new("inject/state.c"));
    for step in e2e::sampled_steps(11) {
        let target = ready(Run::new(&program).arg(state).env("LD_PRELOAD", e2e::simulator()));
        let outcome =
            injector_killed_after(step).args(["--pid", &target.pid().to_string()]).finish();
        let was_killed = outcome.status.signal() == Some(libc::SIGKILL);
        assert!(was_killed || outcome.status.success(), "step {step}: {outcome}");
        // Whatever is left undone, the next injection does.
        if step % 2 == 1 || e2e::is_whole_matrix() {
            try_inject(target.pid(), &[]).assert_success();
            assert_eq!(status_of(target.pid())["hooked"], true, "step {step}");
        }
        finish_from_state(target, state);
        if !was_killed {
            return step - 1;
        }
    }
    unreachable!("the steps end");
}

#[e2e::test(root)]
fn the_injector_s_death_after_any_step_does_no_harm() {
    for state in ["spin", "poll"] {
        let steps = kill_at_each_step(state);
        assert!(steps > 40, "{state}: only {steps} steps");
    }
}

#[e2e::test(root)]
fn a_sleep_keeps_the_time_that_it_has_left() {
    let target = ready(Run::new(state_program()).arg("sleep"));
    std::thread::sleep(std::time::Duration::from_millis(500));
    inject(&target, &[]);
    finish_from_state(target, "sleep");
}

#[e2e::test(root)]
fn threads_inside_the_bytes_of_a_patch_resume_in_the_trampoline() {
    let target = ready(Run::new(e2e::compile("inject/in_prologue.c")));
    inject(&target, &[]);
    crate::resume_and_finish(target);
}
