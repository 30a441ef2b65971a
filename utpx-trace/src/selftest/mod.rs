//! `utpx-trace selftest`: tests the agent on this machine's GPU, and prints a report to publish.
//!
//! This process never loads a GPU library. It starts itself again as a [`worker`] for each part of
//! the [`plan`], so it survives any crash or hang, and always ends within its time limit.

mod gpu;
mod machine;
mod plan;
mod process;
mod protocol;
mod render;
mod report;
mod setup;
mod worker;

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Args, ValueEnum};
use utpx_model::units;

use self::machine::Machine;
use self::plan::{Limits, Plan};
pub use self::protocol::WORKER_VERB;
use self::report::Report;
use self::setup::Vendor;
pub use self::worker::serve;
use crate::agent::AgentFile;
use crate::options::{self, Format};
use crate::{failure, output};

/// One step may take this part of the time limit, so a few hangs leave time for the rest.
const SHARE_OF_A_STEP: u32 = 6;
const MAX_TIME_LIMIT: Duration = Duration::from_secs(24 * 3600);
/// Each vendor may have two workers to kill when the time runs out.
const KILLS_AT_THE_END: u32 = 4;

#[derive(Args)]
pub struct SelftestArgs {
    /// Test only this vendor's GPU [default: each vendor that has one]
    #[arg(long, value_enum, ignore_case = true)]
    vendor: Option<Vendor>,
    /// End within this time; one check may take a sixth of it
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = options::duration)]
    time_limit: Duration,
    /// The output format
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = Format::Text)]
    format: Format,
}

/// The exit status is 1 unless a GPU was tested and nothing failed.
pub fn selftest(args: &SelftestArgs) -> Result<u8> {
    let (start, limit) = (Instant::now(), args.time_limit.min(MAX_TIME_LIMIT));
    let reserve = (KILLS_AT_THE_END * process::TIME_TO_DIE).min(limit / 2);
    let limits = Limits { step: limit / SHARE_OF_A_STEP, deadline: start + limit - reserve };
    let agent = AgentFile::find()?;
    let agent_path = agent.unpack()?;
    if io::stderr().is_terminal() {
        failure::note(&format!("testing, for up to {}", units::seconds(limit.as_secs_f64())));
    }

    let vendors = args.vendor.as_ref().map_or(Vendor::value_variants(), std::slice::from_ref);
    let plans = vendors.iter().map(|vendor| Plan::probe(&agent_path, *vendor, limits));
    let plans = plans.collect::<Result<Vec<_>>>()?;
    let mut waiting = plans.iter().filter(|plan| plan.is_ready()).count() as u32;
    let mut gpus = Vec::new();
    for plan in plans {
        // One GPU's hangs must leave the other its share of the time.
        let share = limits.deadline.saturating_duration_since(Instant::now()) / waiting.max(1);
        waiting -= u32::from(plan.is_ready());
        gpus.push(plan.finish(Instant::now() + share)?);
    }

    let report = Report::new(Machine::describe(&agent), gpus, start.elapsed().as_secs_f64());
    output::write_as(&report, render::write, args.format, io::stdout().lock())?;
    Ok((!report.passed).into())
}
