//! `utpx-trace run`: checks the agent's settings, then becomes the command with the agent
//! preloaded.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::OpenOptions;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{self, Command};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use utpx_common::settings;
use utpx_model::AGENT_FILE_NAME;

use crate::agent::{AgentFile, PRELOAD_SEPARATORS, is_split};
use crate::exec::exec;
use crate::failure;
use crate::options::SettingsArgs;

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub settings: SettingsArgs,
    /// The command to start
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

/// Returns only on failure.
pub fn run(args: &RunArgs) -> anyhow::Error {
    match prepare(args) {
        Ok(mut command) => exec(&mut command),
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
    preload(&mut command, &AgentFile::find()?.unpack()?)?;
    if let Some(path) = chosen.stats_file() {
        OpenOptions::new().append(true).create(true).open(path).map_err(|error| {
            anyhow!("cannot append to {}: {error}; choose another --stats-file", path.display())
        })?;
    }
    if leaves_remote_ranks_out(&args.command) {
        failure::note(
            "Open MPI does not pass the agent on to ranks on other nodes; start each rank under \
             it, as in `mpirun utpx-trace run -- CMD`",
        );
    }
    Ok(command)
}

/// Whether the command is an MPI launcher that is given hosts in Open MPI's spelling.
fn leaves_remote_ranks_out(command: &[OsString]) -> bool {
    const LAUNCHERS: [&str; 3] = ["mpirun", "mpiexec", "orterun"];
    const HOSTS: [&str; 4] = ["H", "host", "hostfile", "machinefile"];
    let program = Path::new(&command[0]).file_stem().unwrap_or_default();
    let words = || command.iter().filter_map(|word| word.to_str()?.split('=').next());
    let mut options = words().filter_map(|word| Some(word.strip_prefix('-')?.trim_matches('-')));
    LAUNCHERS.iter().any(|name| program == *name)
        && options.any(|option| HOSTS.contains(&option))
        && !words().any(|word| word == "LD_PRELOAD")
}

/// An empty variable is an unset one.
fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// The loader does not split its search path at spaces, so a directory that has one goes there.
fn preload(command: &mut Command, agent: &Path) -> Result<()> {
    let mut entry = agent.as_os_str();
    if is_split(entry) {
        let dir = agent.parent().unwrap_or(agent).as_os_str();
        entry = agent.file_name().unwrap_or(entry);
        ensure!(
            !dir.as_bytes().iter().any(|byte| b":;".contains(byte)) && !is_split(entry),
            "the loader cannot preload {}; move it to a path without spaces or colons",
            agent.display()
        );
        // First, so that no other file of the agent's name is found instead.
        let inherited = variable("LD_LIBRARY_PATH");
        command.env("LD_LIBRARY_PATH", list([dir].into_iter().chain(inherited.as_deref())));
    }
    // Of two agents only the first works, and one that the site preloads may be another version.
    let inherited = variable("LD_PRELOAD").unwrap_or_default();
    let others =
        inherited.as_bytes().split(|byte| PRELOAD_SEPARATORS.contains(byte)).map(OsStr::from_bytes);
    let others = others
        .filter(|it| !it.is_empty() && *it != entry && !Path::new(it).ends_with(AGENT_FILE_NAME));
    // Last, because some preloads, such as sanitisers, insist on being first.
    command.env("LD_PRELOAD", list(others.chain([entry])));
    Ok(())
}

fn list<'a>(parts: impl Iterator<Item = &'a OsStr>) -> OsString {
    parts.collect::<Vec<_>>().join(OsStr::new(":"))
}
