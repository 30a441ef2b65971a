//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::error::{ContextKind, ErrorKind};
use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};

use crate::failure;
use crate::inject::InjectArgs;
use crate::run::RunArgs;

const USAGE: &str = "sudo utpx-trace [OPTIONS] -- CMD...   start CMD and trace it
       sudo utpx-trace [OPTIONS] --pid PID   trace a running process
       utpx-trace run [OPTIONS] -- CMD...    start CMD under the agent
       sudo utpx-trace inject --pid PID      put the agent into a running process
       utpx-trace inspect [OPTIONS] FILE     list the AMD kernels in FILE";

pub enum Invocation {
    Trace(TraceArgs),
    Run(RunArgs),
    Inject(InjectArgs),
    Inspect(InspectArgs),
}

#[derive(Parser)]
#[command(version, about, override_usage = USAGE, arg_required_else_help = true)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(disable_help_subcommand = true)]
struct Cli {
    #[command(subcommand)]
    verb: Option<Verb>,
    #[command(flatten)]
    trace: TraceArgs,
}

#[derive(Subcommand)]
enum Verb {
    /// Start a command under the agent, which mirrors its managed memory; needs no root
    Run(RunArgs),
    /// Put the agent into a running process
    Inject(InjectArgs),
    /// List the AMD kernels in a file, with the layout of their arguments; needs no root
    Inspect(InspectArgs),
}

#[derive(Args)]
#[command(group = ArgGroup::new("target").args(["pid", "command"]).required(true))]
pub struct TraceArgs {
    /// Trace this running process
    #[arg(short, long, value_parser = clap::value_parser!(u32).range(1..=i32::MAX.into()))]
    pub pid: Option<u32>,
    /// Stop tracing after this long, such as 10, 2.5s, 500ms, 3m or 1h
    #[arg(short, long, value_name = "TIME", value_parser = duration, allow_hyphen_values = true)]
    pub duration: Option<Duration>,
    /// Write the report here; - is stdout [default: stderr with CMD, stdout with --pid]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// The form of the report
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = Format::Text)]
    pub format: Format,
    /// Also watch launches for failure, at the price of a second probe in each
    #[arg(long)]
    pub launch_errors: bool,
    /// Set no return probes: count calls and launches, but not failures, bytes or memory
    #[arg(long, conflicts_with = "launch_errors", hide_short_help = true)]
    pub no_returns: bool,
    /// Give CMD no mount namespace of its own; a GPU library in an odd place is then probed late
    #[arg(long, conflicts_with = "pid", hide_short_help = true)]
    pub no_hold: bool,
    /// Attach one perf event for each probe, as on kernels without multi-uprobe links
    #[arg(long, hide_short_help = true)]
    pub perf_events: bool,
    /// The command to start, as the user who called sudo; its children are traced too
    #[arg(last = true, value_name = "CMD")]
    pub command: Vec<OsString>,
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

/// Exits after printing the help or the version.
pub fn parse() -> Result<Invocation> {
    match Cli::try_parse() {
        Ok(Cli { verb: Some(Verb::Run(args)), .. }) => Ok(Invocation::Run(args)),
        Ok(Cli { verb: Some(Verb::Inject(args)), .. }) => Ok(Invocation::Inject(args)),
        Ok(Cli { verb: Some(Verb::Inspect(args)), .. }) => Ok(Invocation::Inspect(args)),
        Ok(Cli { verb: None, trace }) => Ok(Invocation::Trace(trace)),
        Err(error) => Err(failure::usage(one_line(&error))),
    }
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

fn duration(text: &str) -> Result<Duration, &'static str> {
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
