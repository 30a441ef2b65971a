//! The `utpx-trace` command: traces GPU programs, and starts them under the agent.
//!
//! Data flows one way. [`discover`] finds GPU libraries and [`probe`] watches their calls. A
//! [`session`] posts both to the [`journal`], where [`model`] adds them up, and [`verdict`] and
//! [`findings`] judge the totals. [`output`], [`view`] and [`recording`] show or keep the result.

mod agent;
mod cli;
mod daemon;
mod demangle;
mod destination;
mod discover;
mod doctor;
mod exec;
mod failure;
mod files;
mod findings;
mod inject;
mod inspect;
mod journal;
mod kinds;
mod manual;
mod model;
mod output;
mod probe;
mod recording;
mod report;
mod run;
mod session;
mod text;
mod trace;
mod verdict;
mod view;

use std::process::ExitCode;

use cli::Verb;

fn main() -> ExitCode {
    let outcome = cli::parse().and_then(|cli| match cli.verb {
        None => trace::trace(&cli.trace),
        Some(Verb::Run(args)) => Err(run::run(&args)),
        Some(Verb::Inject(args)) => inject::command(&args),
        Some(Verb::Daemon(args)) => daemon::daemon(&args),
        Some(Verb::Report(args)) => report::report(&args),
        Some(Verb::Doctor(args)) => doctor::doctor(&args),
        Some(Verb::Inspect(args)) => inspect::inspect(&args),
        Some(Verb::AgentPath) => agent::print_path(),
        Some(Verb::Completions { shell }) => manual::print_completions(shell),
        Some(Verb::ManPages { directory }) => manual::write_man_pages(&directory),
        Some(Verb::ReadFiles) => files::serve(),
    });
    ExitCode::from(outcome.unwrap_or_else(|error| failure::report(&error)))
}
