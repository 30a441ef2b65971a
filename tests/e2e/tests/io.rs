//! libc's input and output on mirrored memory.

use std::path::PathBuf;

use e2e::{Hip, Leg, Outcome, Program, Run, require_packages};

e2e::main!();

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
            #[e2e::test]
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

#[e2e::test(hip)]
fn an_ordinary_user_s_io_works_on_hip(hip: &Hip) {
    for case in [
        EVERY_FILE_CALL,
        "cpp_streams_write_and_read_an_array",
        "a_read_that_blocks_survives_launches",
    ] {
        check(hip.run_unprivileged(&hip_program(hip)), case, hip.default_leg());
    }
}

#[e2e::test(root, hip)]
fn root_s_io_works_on_hip(hip: &Hip) {
    check(hip.run(hip_program(hip)), EVERY_FILE_CALL, hip.default_leg());
}

#[e2e::test(root)]
fn root_s_io_works_on_cuda() {
    check_both_back_ends(|| Run::new(cuda_program()), EVERY_FILE_CALL);
}

#[e2e::test]
fn fortran_writes_and_reads_an_array() {
    require_packages("gfortran", "gfortran --version");
    let program = Program::on_shim("io/fortran.cpp").source("cases/main.cpp");
    let program = program.source("io/arrays.f90").flag("-lgfortran").build().unwrap();
    check(Run::unprivileged(&program), "fortran_writes_and_reads_an_array", Leg::Same);
}

#[e2e::test]
fn a_fortified_program_s_calls_accept_inaccessible_pages() {
    let program = Program::on_shim("cases/pinning.cpp").source("cases/main.cpp");
    let program = program.flag("-D_FORTIFY_SOURCE=3").build().unwrap();
    check(Run::unprivileged(&program), "other_system_calls_accept_inaccessible_pages", Leg::Same);
}

/// `uring` is the flag that links liburing.
fn library_program(uring: &str) -> PathBuf {
    let headers = "cc -E -include liburing.h -include libaio.h -x c /dev/null";
    require_packages("liburing-dev and libaio-dev", headers);
    let program = Program::on_shim("io/libraries.cpp").source("cases/main.cpp");
    program.flag(uring).flag("-laio").build().unwrap()
}

#[track_caller]
fn check_library(uring: &str, case: &str, demoted: u64) {
    let outcome = check(Run::unprivileged(&library_program(uring)), case, Leg::Same);
    assert_eq!(outcome.agent.get("demoted"), demoted, "{outcome}");
}

#[e2e::test]
fn libaio_demotes_only_buffers_in_flight_at_a_launch() {
    check_library("-luring", "libaio_reads_beside_and_between_launches", 1);
}

#[e2e::test]
fn liburing_demotes_only_the_buffers_that_it_is_given() {
    check_library("-luring", "liburing_reads_beside_a_launch", 2);
}

#[e2e::test]
fn an_io_uring_that_bypasses_the_wrappers_demotes_everything() {
    check_library("-l:liburing.a", "liburing_reads_beside_a_launch", 3);
}

#[e2e::test]
fn a_program_that_holds_its_buffers_keeps_its_mirrors() {
    for uring in ["-luring", "-l:liburing.a"] {
        check_library(uring, "liburing_reads_into_a_held_buffer", 0);
    }
}
