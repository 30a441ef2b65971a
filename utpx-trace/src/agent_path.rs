//! `utpx-trace agent-path`: prints the path of the agent, for `LD_PRELOAD` in a job script.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result};

use crate::agent::{AgentFile, is_split};
use crate::failure;

pub fn print() -> Result<u8> {
    let path = AgentFile::find()?.unpack()?;
    if is_split(path.as_os_str()) {
        failure::note(
            "LD_PRELOAD cannot hold a path with a space or a colon; use a copy elsewhere",
        );
    }
    let line = [path.as_os_str().as_bytes(), b"\n"].concat();
    io::stdout().write_all(&line).context("cannot write the path")?;
    Ok(0)
}
