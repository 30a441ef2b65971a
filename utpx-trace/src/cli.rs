//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, Args, Parser, Subcommand, ValueEnum};

use crate::daemon::DaemonArgs;
use crate::doctor::DoctorArgs;
use crate::inject::{InjectArgs, Settings};
use crate::report::ReportArgs;
use crate::run::RunArgs;
use crate::trace::TraceArgs;
use crate::{failure, files};

pub const USAGE: &str = "sudo utpx-trace [OPTIONS]             every GPU process, live
       sudo utpx-trace [OPTIONS] --pid PID   trace a running process
       sudo utpx-trace [OPTIONS] -- CMD...   start CMD and trace it
       utpx-trace COMMAND ...";

#[derive(Parser)]
#[command(version, about, override_usage = USAGE)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
#[command(mut_args = only_with_inject)]
pub struct Cli {
    #[command(subcommand)]
    pub verb: Option<Verb>,
    #[command(flatten)]
    pub trace: TraceArgs,
}

#[derive(Subcommand)]
pub enum Verb {
    /// Start a command under the agent, which mirrors its managed memory; needs no root
    Run(RunArgs),
    /// Put the agent into a running process
    Inject(InjectArgs),
    /// Trace the machine continuously, serve metrics, and inject by policy
    Daemon(DaemonArgs),
    /// Render a recording as a report, a timeline or a flame graph; needs no root
    Report(ReportArgs),
    /// Say what works on this machine, and how to fix the rest
    Doctor(DoctorArgs),
    /// List the AMD kernels in a file, with the layout of their arguments; needs no root
    Inspect(InspectArgs),
    /// Print the path of the agent's library, for LD_PRELOAD in a job script
    AgentPath,
    /// Print a shell's completions for this command
    Completions {
        #[arg(value_enum, ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Write this command's man pages into a directory
    #[command(hide = true)]
    ManPages { directory: PathBuf },
    #[command(name = files::WORKER_VERB, hide = true)]
    ReadFiles,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Args)]
pub struct InspectArgs {
    /// The form of the report
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = Format::Text)]
    pub format: Format,
    /// A HIP program or shared library, an offload bundle or a code object
    pub file: PathBuf,
}

/// A trace takes the agent's settings for `--inject` alone.
fn only_with_inject(arg: Arg) -> Arg {
    let is_setting = arg.get_long().is_some_and(|name| Settings::NAMES.contains(&name));
    if is_setting { arg.requires("inject").hide_short_help(true) } else { arg }
}

/// Exits after printing the help or the version.
pub fn parse() -> Result<Cli> {
    let cli = Cli::try_parse().map_err(|error| failure::usage(one_line(&error)))?;
    // An unset variable in a script must not turn its trace into one of the whole machine.
    if cli.verb.is_none()
        && cli.trace.command.is_empty()
        && std::env::args_os().any(|word| word == "--")
    {
        return Err(failure::usage("no CMD follows `--`; see --help".into()));
    }
    Ok(cli)
}

/// Clap's first paragraph, without the usage that follows it.
fn one_line(error: &clap::Error) -> String {
    let word = error.get(ContextKind::InvalidArg);
    let is_option = word.is_some_and(|word| word.to_string().starts_with('-'));
    let remedy = match error.kind() {
        ErrorKind::DisplayHelp
        | ErrorKind::DisplayVersion
        | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => error.exit(),
        ErrorKind::ValueValidation | ErrorKind::InvalidValue => "",
        ErrorKind::UnknownArgument | ErrorKind::InvalidSubcommand if !is_option => {
            "; a command goes after `--`, and --help lists the options"
        }
        _ => "; see --help",
    };
    let rendered = error.to_string();
    let lines: Vec<_> =
        rendered.lines().take_while(|line| !line.is_empty()).map(str::trim).collect();
    format!("{}{remedy}", lines.join(" ").trim_start_matches("error: "))
}

/// The kernel takes only powers of two, so the size is rounded up to one.
pub fn buffer_size(text: &str) -> Result<u32, &'static str> {
    let lower = text.to_ascii_lowercase();
    let bare = lower.trim_end_matches("ib").trim_end_matches('b');
    let with_unit = |(unit, shift)| Some((bare.strip_suffix(unit)?, shift));
    let (number, shift) =
        [('k', 10), ('m', 20), ('g', 30)].into_iter().find_map(with_unit).unwrap_or((bare, 0));
    let bytes = number.parse::<u32>().ok().map(|number| u64::from(number) << shift);
    let bytes = bytes.filter(|bytes| (64 << 10..=1 << 30).contains(bytes));
    bytes.map(|bytes| bytes.next_power_of_two() as u32).ok_or("use a size from 64K to 1G")
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let units = [("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];
    let with_unit = |(unit, seconds)| Some((text.strip_suffix(unit)?, seconds));
    let (number, seconds) = units.into_iter().find_map(with_unit).unwrap_or((text, 1.0));
    let number = number.parse::<f64>().ok();
    number
        .and_then(|number| Duration::try_from_secs_f64(number * seconds).ok())
        .filter(|duration| !duration.is_zero())
        .ok_or("use a positive time, such as 10, 2.5s, 500ms, 3m or 1h")
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;
    use utpx_common::settings::{Addressing, Choice, Fallback, Faults, LogLevel, Mode};

    use super::*;

    #[test]
    fn a_duration_is_in_seconds_unless_it_has_a_unit() {
        for (text, millis) in [("10", 10_000), ("2.5s", 2500), ("500ms", 500), ("3m", 180_000)] {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)));
        }
        for text in ["", "0", "-1", "s", "nan", "inf", "1e30", "5 minutes"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_buffer_is_rounded_up_to_a_power_of_two() {
        assert_eq!(
            ["64K", "100MiB", "1g", "65537"].map(buffer_size),
            [16, 27, 30, 17].map(|it| Ok(1 << it))
        );
        for text in ["", "4K", "2G", "-1M", "1.5M", "big"] {
            assert!(buffer_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn only_a_word_that_is_no_option_is_taken_for_a_command() {
        let message = |word| one_line(&Cli::try_parse_from(["utpx-trace", word]).err().unwrap());
        assert!(message("./app").contains("after `--`"));
        assert!(message("--bogus").ends_with("; see --help"));
    }

    #[test]
    fn a_format_is_accepted_in_any_case() {
        let cli = Cli::try_parse_from(["utpx-trace", "--format", "JSON", "--", "true"]).unwrap();
        assert!(matches!(cli.trace.format, Format::Json));
    }

    #[test]
    fn the_help_for_run_names_every_value_and_variable() {
        fn check<C: Choice>(flag: &str) {
            let cli = Cli::command();
            let run = cli.find_subcommand("run").unwrap();
            let arg = run.get_arguments().find(|arg| arg.get_id() == flag).unwrap();
            let help = arg.get_help().unwrap().to_string();
            for word in C::VALUES.iter().map(|(name, _)| *name).chain([C::VARIABLE]) {
                assert!(help.contains(word), "the help for --{flag} lacks {word}");
            }
        }
        check::<Mode>("mode");
        check::<Addressing>("addressing");
        check::<Fallback>("fallback");
        check::<Faults>("faults");
        check::<LogLevel>("log");
    }
}
