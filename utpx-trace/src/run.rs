//! `utpx-trace run`: checks the agent's settings, then becomes the command with the agent
//! preloaded.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, OpenOptions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{self, Command};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use goblin::elf::Elf;
use goblin::elf::header::EM_X86_64;
use utpx_common::settings::{self, Addressing, Choice, Fallback, Faults, LogLevel, Mode, Stats};

use crate::discover::AGENT_FILE_NAME;
use crate::failure;

/// Names the agent's file, where it is not installed with the command.
const AGENT_VARIABLE: &str = "UTPX_AGENT";

/// The settings stay text here: `run` checks each against its variable's values.
#[derive(Args)]
pub struct RunArgs {
    /// What a managed allocation becomes: MIRROR (default), ADVISE, DEVICE or HOST [env: UTPX_MODE]
    #[arg(long)]
    pub mode: Option<OsString>,
    /// How kernels reach a mirror: same (CUDA's default) or rewrite [env: UTPX_ADDRESSING]
    #[arg(long)]
    pub addressing: Option<OsString>,
    /// Where an unmirrored allocation goes: native (default), host or fail [env: UTPX_FALLBACK]
    #[arg(long)]
    pub fallback: Option<OsString>,
    /// How the host's accesses are caught: auto (default), userfaultfd or mprotect [env: UTPX_FAULTS]
    #[arg(long)]
    pub faults: Option<OsString>,
    /// What the agent prints: off, error, warn (default), info, debug or trace [env: UTPX_LOG]
    #[arg(long, value_name = "LEVEL")]
    pub log: Option<OsString>,
    /// Print what the agent did when each process exits [env: UTPX_STATS=1]
    #[arg(long)]
    pub stats: bool,
    /// Append the same to FILE, as one JSON line for each process [env: UTPX_STATS_FILE]
    #[arg(long, value_name = "FILE")]
    pub stats_file: Option<OsString>,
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
    choose::<Mode>(&mut command, "--mode", args.mode.as_deref())?;
    choose::<Addressing>(&mut command, "--addressing", args.addressing.as_deref())?;
    choose::<Fallback>(&mut command, "--fallback", args.fallback.as_deref())?;
    choose::<Faults>(&mut command, "--faults", args.faults.as_deref())?;
    choose::<LogLevel>(&mut command, "--log", args.log.as_deref())?;
    choose::<Stats>(&mut command, "--stats", args.stats.then(|| Stats::On.name().as_ref()))?;
    let agent = find_agent()?;
    check_agent(&agent).map_err(|error| {
        let remedy = format!("set {AGENT_VARIABLE} to the path of a readable {AGENT_FILE_NAME}");
        anyhow!("cannot preload {}: {error}; {remedy}", agent.display())
    })?;
    preload(&mut command, &agent)?;
    match args.stats_file.clone().or_else(|| variable(settings::STATS_FILE)) {
        Some(file) => command.env(settings::STATS_FILE, stats_file(file.as_ref())?),
        None => command.env_remove(settings::STATS_FILE),
    };
    Ok(command)
}

/// An empty variable is an unset one.
fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// Passes a setting on from its flag, or else from its variable.
fn choose<C: Choice>(command: &mut Command, flag: &str, given: Option<&OsStr>) -> Result<()> {
    let inherited = variable(C::VARIABLE);
    let (source, text) = match (given, &inherited) {
        (Some(text), _) => (flag, text.to_string_lossy()),
        (None, Some(text)) => (C::VARIABLE, text.to_string_lossy()),
        (None, None) => {
            command.env_remove(C::VARIABLE);
            return Ok(());
        }
    };
    let value = C::parse(&text).map_err(|error| failure::usage(format!("{source}: {error}")))?;
    command.env(C::VARIABLE, value.name());
    Ok(())
}

/// The path made absolute, for a program that changes its directory.
fn stats_file(path: &Path) -> Result<PathBuf> {
    let open = |path| OpenOptions::new().append(true).create(true).open(&path).map(|_| path);
    path::absolute(path).and_then(open).map_err(|error| {
        anyhow!("cannot append to {}: {error}; choose another --stats-file", path.display())
    })
}

fn find_agent() -> Result<PathBuf> {
    if let Some(path) = variable(AGENT_VARIABLE) {
        let path = path::absolute(path)?;
        ensure!(
            path.is_file(),
            "{AGENT_VARIABLE}: {} is not a file; set it to the path of {AGENT_FILE_NAME}",
            path.display()
        );
        return Ok(path);
    }
    let executable = env::current_exe().context("cannot find this executable")?;
    let dirs = executable.ancestors().skip(1).zip(["", "lib"]).map(|(dir, sub)| dir.join(sub));
    dirs.map(|dir| dir.join(AGENT_FILE_NAME)).find(|path| path.is_file()).with_context(|| {
        format!(
            "{AGENT_FILE_NAME} is neither beside {} nor in ../lib; build it with `cargo build \
             --release`, or set {AGENT_VARIABLE} to its path",
            executable.display()
        )
    })
}

/// The loader would skip a file that it cannot load, and start the program without the agent.
fn check_agent(path: &Path) -> Result<()> {
    let fits = |elf: Elf| elf.is_lib && elf.is_64 && elf.header.e_machine == EM_X86_64;
    ensure!(Elf::parse(&fs::read(path)?).is_ok_and(fits), "not an x86-64 ELF shared object");
    Ok(())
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
