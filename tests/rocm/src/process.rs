//! Running the package managers.

use std::io;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Runs a command, and fails if it does. All its output goes to stderr, since the caller's stdout
/// may be a report.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command.stdout(io::stderr()).status();
    let status = status.with_context(|| format!("cannot run {command:?}"))?;
    ensure!(status.success(), "{command:?} failed ({status})");
    Ok(())
}

/// Whether a command exists and succeeds. Its output is dropped.
pub fn succeeds(command: &mut Command) -> bool {
    command.stdout(Stdio::null()).stderr(Stdio::null()).status().is_ok_and(|s| s.success())
}
