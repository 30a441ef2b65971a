//! Running other programs, as the user or as root.

use std::env;
use std::ffi::OsStr;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Runs a command with this process's stdio, and fails if it does.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot run {}", describe(command)))?;
    ensure!(status.success(), "{} failed ({status})", describe(command));
    Ok(())
}

/// What a command prints, if it succeeds. Its messages go to this process's stderr.
pub fn output(command: &mut Command) -> Result<String> {
    let result = command.stderr(Stdio::inherit()).output();
    let result = result.with_context(|| format!("cannot run {}", describe(command)))?;
    ensure!(result.status.success(), "{} failed ({})", describe(command), result.status);
    Ok(String::from_utf8(result.stdout)?)
}

/// Whether a command exists and succeeds. Its output is dropped.
pub fn succeeds(command: &mut Command) -> bool {
    command.stdout(Stdio::null()).stderr(Stdio::null()).status().is_ok_and(|s| s.success())
}

/// Cargo, in the repository's root, building into the directory that this program was built in.
pub fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(e2e::workspace()).env("CARGO_TARGET_DIR", e2e::target_dir());
    command
}

/// Whether [`as_root`] will work. At a terminal, sudo may ask for a password.
pub fn can_become_root() -> bool {
    e2e::is_root() || succeeds(Command::new("sudo").arg("true"))
}

/// `program` as root, through sudo unless this process is root already.
pub fn as_root(program: impl AsRef<OsStr>) -> Command {
    if e2e::is_root() {
        return Command::new(program);
    }
    let mut command = Command::new("sudo");
    command.arg(program);
    command
}

fn describe(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    format!("`{}`", words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" "))
}
