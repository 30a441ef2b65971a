//! A borrowed thread notices nothing, wherever it was and whenever the injector dies.

use std::os::unix::process::ExitStatusExt;

use e2e::{Program, Run, needs_root};

use crate::{build, conclude_state, inject, injector, ready, state_program, status_of, try_inject};

#[test]
fn a_thread_keeps_its_registers_errno_signals_and_system_call() {
    if needs_root() {
        return;
    }
    for state in ["spin", "malloc", "read", "poll", "epoll", "sigsuspend", "main_has_ended"] {
        let target = ready(Run::new(state_program()).arg(state));
        inject(&target, &["--stats"]);
        let outcome = conclude_state(target, state);
        assert!(outcome.stderr.contains("loaded no GPU library"), "{state}: {outcome}");
    }
}

/// The injector, which kills itself after its `step`th change to its target.
pub fn doomed_injector(step: usize) -> Run {
    let killer = crate::library("inject/die.c");
    injector().env("LD_PRELOAD", killer).env("DIE_AFTER", step.to_string())
}

/// Returns the number of steps.
fn kill_at_each_step(state: &str, stride: usize) -> usize {
    // With the driver loaded, there are patches to write.
    let program = build(Program::new("inject/state.c"));
    for step in (1..).step_by(stride) {
        let target = ready(Run::new(&program).arg(state).env("LD_PRELOAD", e2e::simulator()));
        let outcome = doomed_injector(step).args(["--pid", &target.pid().to_string()]).finish();
        let was_killed = outcome.status.signal() == Some(libc::SIGKILL);
        assert!(was_killed || outcome.status.success(), "step {step}: {outcome}");
        // Whatever is left undone, the next injection does.
        if step % 2 == 1 || stride == 1 {
            try_inject(target.pid(), &[]).assert_success();
            assert_eq!(status_of(target.pid())["hooked"], true, "step {step}");
        }
        conclude_state(target, state);
        if !was_killed {
            return step - 1;
        }
    }
    unreachable!("the steps end");
}

#[test]
fn the_injector_s_death_after_any_step_does_no_harm() {
    if needs_root() {
        return;
    }
    let stride = if e2e::is_whole_matrix() { 1 } else { 11 };
    for state in ["spin", "poll"] {
        let steps = kill_at_each_step(state, stride);
        println!("{state}: {steps} steps");
        assert!(steps > 40, "{steps}");
    }
}

#[test]
fn a_sleep_keeps_the_time_that_it_has_left() {
    if needs_root() {
        return;
    }
    let target = ready(Run::new(state_program()).arg("sleep"));
    std::thread::sleep(std::time::Duration::from_millis(500));
    inject(&target, &[]);
    conclude_state(target, "sleep");
}

#[test]
fn threads_inside_the_bytes_of_a_patch_go_on_in_their_copy() {
    if needs_root() {
        return;
    }
    let target = ready(Run::new(e2e::compile("inject/in_prologue.c")));
    inject(&target, &[]);
    crate::conclude(target);
}
