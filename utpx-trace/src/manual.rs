//! Shell completions and man pages, made from the command line's own description.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::cli::Cli;
use crate::output;

pub fn print_completions(shell: Shell) -> Result<u8> {
    // The generator panics on a failed write, and offers hidden commands too.
    let (mut script, all) = (Vec::new(), Cli::command());
    let visible = all.get_subcommands().filter(|verb| !verb.is_hide_set()).cloned();
    let mut command = clap::Command::new(env!("CARGO_BIN_NAME"))
        .version(env!("CARGO_PKG_VERSION"))
        .disable_help_subcommand(true)
        .args(all.get_arguments())
        .groups(all.get_groups())
        .subcommands(visible);
    clap_complete::generate(shell, &mut command, all.get_name(), &mut script);
    // For bash, it spells a hyphen in the command's name in two ways, and so finds no verb.
    let script = String::from_utf8(script)?.replace("utpx__subcmd__trace", "utpx__trace");
    output::settle(io::stdout().write_all(script.as_bytes())).map(|()| 0)
}

/// One page for the command, and one for each of its verbs.
pub fn write_man_pages(folder: &Path) -> Result<u8> {
    clap_mangen::generate_to(Cli::command(), folder)
        .with_context(|| format!("cannot write in {}; name another folder", folder.display()))?;
    Ok(0)
}
