//! Puts the agent in a command's `LD_PRELOAD`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use utpx_model::AGENT_FILE_NAME;

use super::variable;

const PRELOAD_SEPARATORS: &[u8] = b" :";

/// Whether the loader would split this path in `LD_PRELOAD`, which has no escapes.
pub fn is_split(path: &OsStr) -> bool {
    path.as_bytes().iter().any(|byte| PRELOAD_SEPARATORS.contains(byte))
}

/// The loader does not split `LD_LIBRARY_PATH` at spaces, so a directory that has one goes there.
pub fn preload(command: &mut Command, agent: &Path) -> Result<()> {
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
    // Remove any other agent: only the first one works, and the site's may be another version.
    let inherited = variable("LD_PRELOAD").unwrap_or_default();
    let others = without_agents(&inherited).filter(|it| *it != entry);
    // Last, because some preloads, such as sanitisers, insist on being first.
    command.env("LD_PRELOAD", list(others.chain([entry])));
    Ok(())
}

/// Takes any agent out of the `LD_PRELOAD` that the command inherits.
pub fn preload_none(command: &mut Command) {
    if let Some(inherited) = variable("LD_PRELOAD") {
        command.env("LD_PRELOAD", list(without_agents(&inherited)));
    }
}

fn without_agents(preloads: &OsStr) -> impl Iterator<Item = &OsStr> {
    let entries = preloads.as_bytes().split(|byte| PRELOAD_SEPARATORS.contains(byte));
    entries
        .map(OsStr::from_bytes)
        .filter(|it| !it.is_empty() && !Path::new(it).ends_with(AGENT_FILE_NAME))
}

fn list<'a>(parts: impl Iterator<Item = &'a OsStr>) -> OsString {
    parts.collect::<Vec<_>>().join(OsStr::new(":"))
}
