//! `cargo xtask sim`: becomes a command that finds the simulator as its `libcuda.so.1`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use e2e::Artifact;

/// Returns only if the command cannot be started.
pub fn exec(command: &[OsString]) -> Result<()> {
    let (program, args) = command.split_first().context("name a command to run")?;
    let search_path = Artifact::simulator_search_path()?;
    let error = Command::new(program).args(args).env("LD_LIBRARY_PATH", search_path).exec();
    Err(error).with_context(|| format!("cannot run {}", program.display()))
}
