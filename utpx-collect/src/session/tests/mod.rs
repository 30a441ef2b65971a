//! Sessions on a fake machine. Process ids count from 1, in the order in which they are followed.

mod fake;

use std::time::Duration;

use utpx_linux::cgroup::Cgroup;
use utpx_linux::lifecycle::TaskChange;
use utpx_model::report::ProcessReport;

use super::host::Host;
use super::{Cause, Rc, TraceTarget};
use fake::{FakeProber, Log, Machine, UID};

type Session = super::Session<Log, FakeProber>;

/// These are above the kernel's limit, so none is the test's own pid.
const SHELL: u32 = 1 << 23;
const APP: u32 = SHELL + 1;
const OTHER: u32 = SHELL + 2;

const KEEP: Duration = Duration::from_secs(60);

/// Traces a shell as a command.
fn command() -> (Machine, Session) {
    start(TraceTarget::Tree { root: SHELL, command: Vec::new() })
}

fn whole_machine(by_program: bool) -> (Machine, Session) {
    start(TraceTarget::Machine { cgroup: None, keep: KEEP, by_program })
}

fn start(target: TraceTarget) -> (Machine, Session) {
    let machine = Machine::new();
    machine.start_unseen(SHELL, 0, "sh", false);
    let session = machine.trace(target);
    (machine, session)
}

/// The shell starts a GPU program.
fn run(machine: &Machine, pid: u32, name: &'static str) {
    machine.fork(SHELL, pid);
    machine.exec(pid, name);
    machine.load_library(pid);
}

/// Applies every event, and returns the new entries.
fn step(session: &mut Session) -> String {
    session.catch_up().unwrap();
    entries(session)
}

fn entries(session: &mut Session) -> String {
    std::mem::take(&mut session.journal.listener_mut().0).join(", ")
}

fn each<T>(session: &Session, field: impl Fn(&Rc<ProcessReport>) -> T) -> Vec<T> {
    session.journal.aggregator().report().processes.iter().map(field).collect()
}

#[test]
fn events_of_all_sources_are_applied_in_time_order() {
    let (machine, mut session) = command();
    run(&machine, APP, "one");
    machine.call(APP);
    machine.exec(APP, "two");
    machine.call(APP);
    machine.exit(APP);
    assert_eq!(
        step(&mut session),
        "2 is one, 2 calls, 2 is two, 2 execs, 2 calls, 2 made 2, 2 exits"
    );
}

#[test]
fn an_exit_waits_for_the_earlier_calls_that_are_unread() {
    let (machine, mut session) = command();
    machine.state().drain_limit = Some(2);
    run(&machine, APP, "app");
    (0..3).for_each(|_| machine.call(APP));
    machine.exit(APP);
    session.advance(machine.now()).unwrap();
    assert_eq!(entries(&mut session), "2 is app, 2 calls, 2 calls");
    assert!(session.timeline.is_behind());
    assert_eq!(step(&mut session), "2 calls, 2 made 3, 2 exits");
}

#[test]
fn an_event_later_than_the_requested_time_is_kept_for_the_next_step() {
    let (machine, mut session) = whole_machine(false);
    run(&machine, APP, "app");
    let until = machine.now();
    machine.call(APP);
    session.advance(until).unwrap();
    assert_eq!(entries(&mut session), "1 is app");
    assert!(!session.timeline.is_idle());
    assert_eq!(step(&mut session), "1 calls");
    assert_eq!((step(&mut session), session.timeline.is_idle()), (String::new(), true));
}

#[test]
fn a_process_that_is_gone_before_its_events_are_read_is_reported_in_full() {
    let (machine, mut session) = command();
    run(&machine, APP, "app");
    machine.call(APP);
    machine.exit(APP);
    step(&mut session);
    let summary = each(&session, |it| (it.exited, it.identity.uid, it.totals.missed.late_attach));
    assert_eq!(summary, [(true, Some(UID), false)]);
    assert!(machine.state().calls.is_empty(), "its counts leave the kernel");
}

#[test]
fn a_call_that_arrives_after_the_exit_does_not_revive_the_process() {
    let (machine, mut session) = command();
    run(&machine, APP, "app");
    machine.exit(APP);
    assert_eq!(step(&mut session), "2 is app, 2 made 0, 2 exits");
    machine.call(APP);
    assert_eq!(step(&mut session), "");
    assert!(machine.state().calls.is_empty(), "the pid's next owner would get the count");
}

#[test]
fn a_reused_pid_is_a_new_process_with_its_own_counts() {
    let (machine, mut session) = command();
    run(&machine, APP, "one");
    machine.call(APP);
    machine.exit(APP);
    step(&mut session);
    run(&machine, APP, "two");
    machine.call(APP);
    machine.exit(APP);
    assert_eq!(step(&mut session), "3 is two, 3 calls, 3 made 1, 3 exits");
    assert_eq!(each(&session, |it| it.totals.missed.reused_pid), [false, false]);
}

#[test]
fn a_pid_that_is_reused_before_its_counts_are_taken_flags_both_processes() {
    let (machine, mut session) = command();
    for name in ["one", "two"] {
        run(&machine, APP, name);
        machine.call(APP);
        machine.exit(APP);
    }
    assert_eq!(
        step(&mut session),
        "2 is one, 2 calls, 2 made 2, 2 exits, 3 is two, 3 calls, 3 made 0, 3 exits"
    );
    run(&machine, APP, "three");
    step(&mut session);
    assert_eq!(each(&session, |it| it.totals.missed.reused_pid), [true, true, false]);
}

#[test]
fn reuse_is_flagged_even_while_the_fork_is_in_the_backlog() {
    let (machine, mut session) = whole_machine(false);
    run(&machine, APP, "one");
    machine.exit(APP);
    let until = machine.now();
    run(&machine, APP, "two");
    session.advance(until).unwrap();
    step(&mut session);
    assert_eq!(each(&session, |it| it.totals.missed.reused_pid), [true, true]);
}

#[test]
fn a_fork_ends_the_previous_owner_of_its_pid() {
    let (machine, mut session) = whole_machine(false);
    run(&machine, APP, "one");
    step(&mut session);
    machine.exit_unseen(APP);
    run(&machine, APP, "two");
    assert_eq!(step(&mut session), "1 made 0, 1 exits, 2 is two");
}

#[test]
fn a_command_is_over_when_its_last_descendant_exits() {
    let (machine, mut session) = command();
    machine.fork(SHELL, APP);
    machine.fork(APP, OTHER);
    [SHELL, APP].into_iter().for_each(|pid| machine.exit(pid));
    step(&mut session);
    assert!(!session.is_deserted());
    machine.exit(OTHER);
    assert_eq!(step(&mut session), "", "none of them used a GPU");
    assert!(session.is_deserted());
}

#[test]
fn a_process_ends_with_its_last_thread() {
    let (machine, mut session) = command();
    run(&machine, APP, "app");
    machine.report(APP, TaskChange::ThreadStarted);
    machine.report(APP, TaskChange::ThreadExited { thread: APP });
    assert_eq!(step(&mut session), "2 is app, 2 ends a thread");
    machine.exit(APP);
    assert_eq!(step(&mut session), "2 made 0, 2 exits");
}

#[test]
fn a_forked_child_is_reported_only_once_it_calls() {
    let (machine, mut session) = command();
    run(&machine, APP, "app");
    machine.fork(APP, OTHER);
    assert_eq!(step(&mut session), "2 is app");
    machine.call(OTHER);
    assert_eq!(step(&mut session), "3 is app, 3 calls");
}

#[test]
fn an_unrelated_caller_is_muted_until_it_exits() {
    let (machine, mut session) = command();
    machine.start_unseen(OTHER, 0, "other", true);
    machine.call(OTHER);
    assert_eq!(step(&mut session), "");
    assert_eq!(machine.state().calls[&OTHER], None);
    machine.exit_unseen(OTHER);
    step(&mut session);
    assert!(machine.state().calls.is_empty());
}

#[test]
fn a_descendant_that_perf_stopped_following_is_found_by_its_call() {
    let (machine, mut session) = command();
    machine.start_unseen(APP, SHELL, "setuid", true);
    machine.call(APP);
    assert_eq!(step(&mut session), "2 is setuid, 2 calls");
    machine.exit_unseen(APP);
    assert_eq!(step(&mut session), "2 made 1, 2 exits");
    assert_eq!(each(&session, |it| it.totals.missed.late_attach), [true]);
}

#[test]
fn tracing_one_pid_leaves_out_its_children() {
    let machine = Machine::new();
    machine.start_unseen(APP, 0, "app", true);
    let mut session = machine.trace(TraceTarget::One(APP));
    session.join(APP, &machine.regions(APP)).unwrap();
    machine.fork(APP, OTHER);
    [OTHER, APP].into_iter().for_each(|pid| machine.call(pid));
    session.finish(false).unwrap();
    assert_eq!(entries(&mut session), "1 is app, 1 calls, 1 made 1, 1 runs on");
    assert_eq!(each(&session, |it| it.totals.missed.late_attach), [true]);
}

#[test]
fn an_exec_starts_a_new_process_when_tracing_by_program() {
    let (machine, mut session) = whole_machine(true);
    run(&machine, APP, "one");
    machine.exec(APP, "two");
    machine.load_library(APP);
    assert_eq!(step(&mut session), "1 is one, 1 made 0, 1 exits, 2 is two");
    let causes: Vec<_> = session.take_pid_changes().iter().map(|it| it.cause).collect();
    assert!(matches!(causes[..], [Cause::Fork, Cause::Exec, Cause::Exec]));
}

#[test]
fn a_command_survives_a_lost_exit_and_reports_the_loss() {
    let (machine, mut session) = command();
    run(&machine, APP, "app");
    machine.state().loses_task_events = true;
    machine.exit(APP);
    assert_eq!(step(&mut session), "2 is app");
    assert_eq!(step(&mut session), "2 made 0, 2 exits");
    assert_eq!(session.journal.aggregator().report().missed.dropped_notices, 1);
}

#[test]
fn the_sweep_makes_up_for_lost_exits_and_loads() {
    let (machine, mut session) = whole_machine(false);
    run(&machine, APP, "one");
    machine.state().loses_task_events = true;
    machine.exit(APP);
    run(&machine, OTHER, "two");
    assert_eq!(step(&mut session), "1 is one");
    session.sweep().unwrap();
    assert_eq!(entries(&mut session), "1 made 0, 1 exits, 2 is two");
    assert_eq!(each(&session, |it| it.totals.missed.late_attach), [false, true]);
}

#[test]
fn counts_stay_exact_when_call_events_are_lost() {
    let (machine, mut session) = command();
    run(&machine, APP, "app");
    machine.state().loses_calls = true;
    (0..5).for_each(|_| machine.call(APP));
    step(&mut session);
    session.count().unwrap();
    session.count().unwrap();
    assert_eq!(entries(&mut session), "2 made 5");
}

#[test]
fn a_child_is_late_only_if_it_was_forked_before_the_probes_were_in() {
    let (machine, mut session) = command();
    machine.state().probed = None;
    run(&machine, APP, "app");
    machine.fork(APP, OTHER);
    step(&mut session);
    machine.fork(APP, OTHER + 1);
    [OTHER, OTHER + 1].into_iter().for_each(|pid| machine.call(pid));
    step(&mut session);
    assert_eq!(each(&session, |it| it.totals.missed.late_attach), [true, true, false]);
}

#[test]
fn a_library_that_cannot_be_probed_flags_each_process_and_warns_once() {
    let (machine, mut session) = command();
    machine.state().cannot_attach = true;
    [APP, OTHER].into_iter().for_each(|pid| run(&machine, pid, "app"));
    step(&mut session);
    assert_eq!(each(&session, |it| it.totals.missed.unprobed_library), [true, true]);
    assert_eq!(session.take_notes(), ["cannot probe /lib/libcuda.so.1: it is malformed"]);
}

#[test]
fn a_process_is_traced_once_it_moves_into_the_cgroup() {
    let cgroup = Some(Cgroup { id: 1, path: "/job".into() });
    let (machine, mut session) =
        start(TraceTarget::Machine { cgroup, keep: KEEP, by_program: false });
    run(&machine, APP, "app");
    assert_eq!(step(&mut session), "");
    machine.state().in_cgroup.insert(APP);
    session.sweep().unwrap();
    assert_eq!(entries(&mut session), "1 is app");
}

#[test]
fn an_unloaded_library_is_released_after_the_keep_period() {
    let (machine, mut session) = whole_machine(false);
    run(&machine, APP, "app");
    step(&mut session);
    machine.unload_library(APP);
    let mut holds_library_after = |time| {
        machine.sleep(time);
        session.sweep().unwrap();
        session.processes.table().get(APP).unwrap().coverage.has_libraries()
    };
    assert!(holds_library_after(KEEP / 2));
    assert!(!holds_library_after(KEEP));
}
