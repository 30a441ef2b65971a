//! libc's input and output on mirrored memory.

use std::path::PathBuf;
use std::process::Command;

use e2e::{Hip, Leg, Outcome, Program, Run, cannot_run, needs_root, on_both_stacks};

const EVERY_FILE_CALL: &str = "every_file_call_moves_the_full_count_and_the_right_bytes";

fn cuda_program() -> PathBuf {
    Program::on_shim("io/io.cpp").source("cases/main.cpp").build().unwrap()
}

fn hip_program(hip: &Hip) -> PathBuf {
    let program = hip.program("io/io.cpp").include("cases/main.cpp").include("shim/runtime.hip");
    program.build().unwrap()
}

#[track_caller]
fn check(run: Run, case: &str, leg: Leg) -> Outcome {
    let outcome = run.arg(case).leg(leg).finish();
    assert!(outcome.assert_success().agent.get("mirrored") > 0, "{outcome}");
    outcome
}

#[track_caller]
fn check_both_back_ends(run: impl Fn() -> Run, case: &str) {
    for faults in ["userfaultfd", "mprotect"] {
        let outcome = check(run().env("UTPX_FAULTS", faults), case, Leg::Same);
        assert_eq!(outcome.agent.lines[0]["back_end"], faults, "{outcome}");
    }
}

macro_rules! cases {
    ($($case:ident),+ $(,)?) => {
        $(
            #[test]
            fn $case() {
                check_both_back_ends(|| Run::unprivileged(&cuda_program()), stringify!($case));
            }
        )+
    };
}

cases! {
    every_file_call_moves_the_full_count_and_the_right_bytes,
    cpp_streams_write_and_read_an_array,
    short_reads_and_errors_leave_the_rest_alone,
    direct_io_gets_aligned_memory,
    a_large_file_transfer_takes_little_extra_memory,
    a_read_that_blocks_survives_launches,
    a_blocked_reader_can_be_cancelled,
    a_stream_socket_carries_an_array,
    datagrams_keep_their_bounds_and_addresses,
    a_descriptor_passes_in_a_managed_control_buffer,
}

on_both_stacks!(an_ordinary_user_s_io_works_on_hip, root_s_io_works_on_hip);

fn an_ordinary_user_s_io_works_on_hip(hip: &Hip) {
    for case in [
        EVERY_FILE_CALL,
        "cpp_streams_write_and_read_an_array",
        "a_read_that_blocks_survives_launches",
    ] {
        check(hip.run_unprivileged(&hip_program(hip)), case, Leg::Rewrite);
    }
}

fn root_s_io_works_on_hip(hip: &Hip) {
    if needs_root() {
        return;
    }
    check(hip.run(hip_program(hip)), EVERY_FILE_CALL, Leg::Rewrite);
}

#[test]
fn root_s_io_works_on_cuda() {
    if needs_root() {
        return;
    }
    check_both_back_ends(|| Run::new(cuda_program()), EVERY_FILE_CALL);
}

#[test]
fn fortran_writes_and_reads_an_array() {
    if Command::new("gfortran").arg("--version").output().is_err() {
        return cannot_run("it needs gfortran");
    }
    let program = Program::on_shim("io/fortran.cpp").source("cases/main.cpp");
    let program = program.source("io/arrays.f90").flag("-lgfortran").build().unwrap();
    check(Run::unprivileged(&program), "fortran_writes_and_reads_an_array", Leg::Same);
}

#[test]
fn a_fortified_program_s_calls_take_closed_pages() {
    let program = Program::on_shim("cases/pinning.cpp").source("cases/main.cpp");
    let program = program.flag("-D_FORTIFY_SOURCE=3").build().unwrap();
    check(Run::unprivileged(&program), "other_system_calls_accept_inaccessible_pages", Leg::Same);
}

/// `uring` is the flag that links liburing.
fn library_program(uring: &str) -> Option<PathBuf> {
    let headers = ["-E", "-include", "liburing.h", "-include", "libaio.h", "-x", "c", "/dev/null"];
    if !Command::new("cc").args(headers).output().is_ok_and(|output| output.status.success()) {
        cannot_run("it needs liburing-dev and libaio-dev");
        return None;
    }
    let program = Program::on_shim("io/libraries.cpp").source("cases/main.cpp");
    Some(program.flag(uring).flag("-laio").build().unwrap())
}

#[track_caller]
fn check_library(uring: &str, case: &str, demoted: u64) {
    let Some(program) = library_program(uring) else { return };
    let outcome = check(Run::unprivileged(&program), case, Leg::Same);
    assert_eq!(outcome.agent.get("demoted"), demoted, "{outcome}");
}

#[test]
fn libaio_demotes_only_what_a_launch_meets_in_flight() {
    check_library("-luring", "libaio_reads_beside_and_between_launches", 1);
}

#[test]
fn liburing_demotes_only_the_buffers_that_it_is_given() {
    check_library("-luring", "liburing_reads_beside_a_launch", 2);
}

#[test]
fn a_ring_that_no_wrapper_sees_demotes_everything() {
    check_library("-l:liburing.a", "liburing_reads_beside_a_launch", 3);
}

#[test]
fn a_program_that_holds_its_buffers_keeps_its_mirrors() {
    for uring in ["-luring", "-l:liburing.a"] {
        check_library(uring, "liburing_reads_into_a_held_buffer", 0);
    }
}
