//! The `utpx-trace` command: traces GPU programs, and starts them under the agent.
//!
//! Data flows one way: [`discover`] finds GPU libraries, [`probe`] watches their calls, [`model`]
//! adds them up, [`verdict`] judges the totals and [`output`] prints both. [`trace`] drives them.
//! [`run`] and [`inspect`] stand alone, and need no root.

mod cli;
mod demangle;
mod discover;
mod failure;
mod inject;
mod inspect;
mod model;
mod output;
mod probe;
mod run;
mod text;
mod trace;
mod verdict;

use std::process::ExitCode;

use cli::Invocation;

fn main() -> ExitCode {
    let outcome = cli::parse().and_then(|invocation| match invocation {
        Invocation::Inject(args) => inject::command(&args),
        Invocation::Inspect(args) => inspect::inspect(&args),
        Invocation::Run(args) => Err(run::exec(&args)),
        Invocation::Trace(args) => trace::trace(&args),
    });
    ExitCode::from(outcome.unwrap_or_else(|error| failure::report(&error)))
}
