//! `cargo xtask sim`: becomes a command that finds the simulator as its CUDA driver and as AMD's
//! kernel driver.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use e2e::{Artifact, topology};
use rocm::Stack;

const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";

/// Returns only if the command cannot be started.
pub fn exec(words: &[OsString], stack: Option<Stack>) -> Result<()> {
    let (program, args) = words.split_first().context("name a command to run")?;
    let (cuda, kfd) = (Artifact::Simulator.directory()?, Artifact::KfdSimulator.directory()?);
    let mut command = Command::new(program);
    if let Some(stack) = stack {
        command.envs(stack.install()?.runtime_env(&[&cuda, &kfd])?);
    } else {
        let inherited = env::var_os(LIBRARY_PATH).filter(|path| !path.is_empty());
        let directories =
            [cuda, kfd.clone()].into_iter().chain(inherited.iter().flat_map(env::split_paths));
        command.env(LIBRARY_PATH, env::join_paths(directories)?);
    }
    topology::describe_to(&mut command)?;
    Err(command.args(args).exec()).with_context(|| format!("cannot run {}", program.display()))
}
