//! Ends a test that needs something which this machine or this user lacks.
//!
//! Each function here returns only if the test can continue. Otherwise it unwinds to the runner.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::process::Command;
use std::{env, fs, panic};

/// Names a file to which tests that need root are appended, as `BINARY<tab>TEST` lines, for
/// `cargo xtask test` to run through sudo.
pub const DEFERRED_TESTS: &str = "E2E_DEFERRED_TESTS";

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

pub fn is_ci() -> bool {
    env::var_os("CI").is_some_and(|ci| ci == "true")
}

/// The payload with which a skipped test unwinds.
pub(crate) enum Skip {
    NeedsRoot,
    Other(String),
}

impl Skip {
    /// The reason to show beside the ignored test, or as an error the message with which it fails.
    pub(crate) fn conclude(self, test: &str) -> Result<String, String> {
        let reason = match (self, env::var_os(DEFERRED_TESTS)) {
            (Self::NeedsRoot, Some(list)) => {
                let append = || -> io::Result<()> {
                    let line = format!("{}\t{test}\n", env::current_exe()?.display());
                    OpenOptions::new().append(true).open(&list)?.write_all(line.as_bytes())
                };
                append().map_err(|error| format!("cannot write {}: {error}", list.display()))?;
                return Ok("deferred to the run as root".into());
            }
            (Self::NeedsRoot, None) => "it needs root; run `cargo xtask test`".into(),
            (Self::Other(reason), _) => reason,
        };
        if is_ci() { Err(format!("this test cannot run: {reason}")) } else { Ok(reason) }
    }
}

/// Ends the calling test as ignored, or with `CI=true` as failed.
pub fn skip(reason: impl ToString) -> ! {
    panic::resume_unwind(Box::new(Skip::Other(reason.to_string())))
}

/// Skips the calling test if `result` is an error, which is shown with its causes as the reason.
pub fn or_skip<T>(result: anyhow::Result<T>) -> T {
    result.unwrap_or_else(|error| skip(format!("{error:#}")))
}

pub fn require_root() {
    if !is_root() {
        panic::resume_unwind(Box::new(Skip::NeedsRoot));
    }
}

/// Requires that `mlockall` has no limit. In a container, even root may lack `CAP_IPC_LOCK`.
pub fn require_unlimited_mlock() {
    const CAP_IPC_LOCK: u32 = 14;
    let status = fs::read_to_string("/proc/self/status").expect("/proc is mounted");
    let mask = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    if mask.is_none_or(|mask| mask & (1 << CAP_IPC_LOCK) == 0) {
        skip("it needs CAP_IPC_LOCK");
    }
}

/// Returns the output of `probe`, a command that succeeds if `packages` are installed.
pub fn require_packages(packages: &str, probe: &str) -> String {
    let mut words = probe.split(' ');
    match Command::new(words.next().expect("a command has a program")).args(words).output() {
        Ok(output) if output.status.success() => String::from_utf8_lossy(&output.stdout).into(),
        _ => skip(format!("it needs {packages}; run `cargo xtask test`")),
    }
}
