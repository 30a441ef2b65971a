//! Shell completions and man pages, generated from the clap definition.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;

use crate::cli::{Cli, USAGE};
use crate::output;

const SOURCE: &str = concat!("utpx ", env!("CARGO_PKG_VERSION"));
const CLOSING_SECTIONS: &str = r#".SH "EXIT STATUS"
That of CMD, where there is one. Otherwise 0 for success, 1 if \fBdoctor\fR or \fBinspect\fR found
something missing or \fBselftest\fR did not pass,
2 for a mistake in the arguments, 125 for any other failure, 126 if CMD cannot be
executed, and 127 if it is not found.
.SH ENVIRONMENT
.TP
.B UTPX_AGENT
The agent's library, instead of the installed or the built\-in one.
.TP
.B UTPX_CACHE_DIR
The directory into which the built\-in one is unpacked.
.SH "SEE ALSO"
The manual, which starts at share/doc/utpx/README.md under the prefix of the installation.
"#;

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
    // For bash, the generator spells the hyphen in the command's name in two ways, and so completes
    // no verb.
    let script = String::from_utf8(script)?.replace("utpx__subcmd__trace", "utpx__trace");
    output::settle(io::stdout().write_all(script.as_bytes())).map(|()| 0)
}

/// One page for the command, and one for each of its verbs.
pub fn write_man_pages(directory: &Path) -> Result<u8> {
    // The generator leaves out the description of whatever `-h` does not list.
    let mut command = Cli::command().mut_args(|arg| arg.hide_short_help(false));
    command.build();
    let verbs = command.get_subcommands().filter(|verb| !verb.is_hide_set());
    for described in verbs.chain([&command]) {
        let (man, mut page) = (Man::new(described.clone()).source(SOURCE), Vec::new());
        man.render(&mut page)?;
        let mut page = String::from_utf8(page)?;
        if described.has_subcommands() {
            // Its own synopsis lacks the `--` before CMD.
            let forms: Vec<_> = USAGE.lines().map(str::trim).collect();
            let synopsis = format!(".SH SYNOPSIS\n.nf\n{}\n.fi\n", forms.join("\n"));
            let [start, end] = [".SH SYNOPSIS", ".SH DESCRIPTION"]
                .map(|section| page.find(section).expect("every page has it"));
            page.replace_range(start..end, &synopsis.replace('-', "\\-"));
        }
        fs::write(directory.join(man.get_filename()), page + CLOSING_SECTIONS).with_context(
            || format!("cannot write in {}; name another directory", directory.display()),
        )?;
    }
    Ok(0)
}
