//! Tests that need what the machine may not give them.

use std::fs::OpenOptions;
use std::io::Write;
use std::{env, fs, thread};

/// Names a file in which tests that need root list themselves, as `BINARY<tab>TEST` lines, for
/// `cargo xtask test` to run again through sudo.
pub const DEFERRED_TESTS: &str = "E2E_DEFERRED_TESTS";

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

pub fn is_ci() -> bool {
    env::var_os("CI").is_some_and(|ci| ci == "true")
}

/// Whether `mlockall` has no limit. In a container, even root may lack `CAP_IPC_LOCK`.
pub fn may_lock_memory() -> bool {
    const CAP_IPC_LOCK: u32 = 14;
    let status = fs::read_to_string("/proc/self/status").expect("/proc is mounted");
    let mask = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask & (1 << CAP_IPC_LOCK) != 0)
}

/// Whether the calling test needs root and lacks it. Start the test with
/// `if needs_root() { return; }`.
#[must_use]
pub fn needs_root() -> bool {
    if is_root() {
        return false;
    }
    match env::var_os(DEFERRED_TESTS) {
        Some(list) => {
            let binary = env::current_exe().expect("a test knows its binary");
            let line = format!("{}\t{}\n", binary.display(), test_name());
            let list = OpenOptions::new().append(true).open(list);
            list.and_then(|mut list| list.write_all(line.as_bytes()))
                .expect("the list is writable");
        }
        None => cannot_run("it needs root; run `cargo xtask test`"),
    }
    true
}

/// Says that the calling test is skipped, and why. With `CI=true`, fails it instead.
#[track_caller]
pub fn cannot_run(reason: &str) {
    assert!(!is_ci(), "this test cannot run: {reason}");
    // Not `eprintln!`, whose output the test runner hides when a test passes.
    writeln!(std::io::stderr(), "skipped {}: {reason}", test_name()).expect("stderr is writable");
}

fn test_name() -> String {
    thread::current().name().expect("the test runner names each test's thread").to_owned()
}
