//! `utpx-trace run`: checks the agent's settings, then becomes the command with the agent
//! preloaded.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::OpenOptions;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use utpx_common::settings;

use crate::failure;
use crate::inject::{SettingsArgs, find_agent};

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub settings: SettingsArgs,
    /// The command to start
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

/// Returns only on failure.
pub fn exec(args: &RunArgs) -> anyhow::Error {
    match prepare(args) {
        Ok(mut command) => failure::cannot_execute(&args.command[0], &command.exec()),
        Err(error) => error,
    }
}

fn prepare(args: &RunArgs) -> Result<Command> {
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]).env(settings::ROOT_PID, process::id().to_string());
    let chosen = args.settings.check()?;
    for (name, value) in chosen.variables() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    preload(&mut command, &find_agent()?)?;
    if let Some(path) = chosen.stats_file() {
        OpenOptions::new().append(true).create(true).open(path).map_err(|error| {
            anyhow!("cannot append to {}: {error}; choose another --stats-file", path.display())
        })?;
    }
    Ok(command)
}

/// An empty variable is an unset one.
fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// The loader splits `LD_PRELOAD` at spaces and colons, and has no escapes. It does not split its
/// search path at spaces, so a directory that has one goes there.
fn preload(command: &mut Command, agent: &Path) -> Result<()> {
    let has = |path: &OsStr, any: &[u8]| path.as_bytes().iter().any(|byte| any.contains(byte));
    let mut entry = agent.as_os_str();
    if has(entry, b" :") {
        let dir = agent.parent().unwrap_or(agent).as_os_str();
        entry = agent.file_name().unwrap_or(entry);
        ensure!(
            !has(dir, b":;") && !has(entry, b" :"),
            "the loader cannot preload {}; move it to a path without spaces or colons",
            agent.display()
        );
        // First, so that no other file of the agent's name is found instead.
        command.env("LD_LIBRARY_PATH", list([Some(dir), variable("LD_LIBRARY_PATH").as_deref()]));
    }
    // Last, because some preloads, such as sanitisers, insist on being first.
    let others = variable("LD_PRELOAD");
    let mut preloaded = others.iter().flat_map(|list| list.as_bytes().split(|&byte| byte == b':'));
    if !preloaded.any(|other| other == entry.as_bytes()) {
        command.env("LD_PRELOAD", list([others.as_deref(), Some(entry)]));
    }
    Ok(())
}

fn list(parts: [Option<&OsStr>; 2]) -> OsString {
    parts.into_iter().flatten().collect::<Vec<_>>().join(OsStr::new(":"))
}
