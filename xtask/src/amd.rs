//! `cargo xtask amd`: the HIP cases and the STREAM benchmark on a real AMD card, with the system's
//! own compiler and runtime.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use e2e::{Case, Hip, Leg, Target};

use crate::shell::{self, cargo};

const BENCHMARKS: [(&str, &str); 2] =
    [("stream", "hip/stream.hip"), ("stdpar_stream", "hip/stdpar_stream.hip")];

#[derive(clap::Args)]
pub struct Options {
    /// Run only the cases and benchmarks whose names contain this
    #[arg(default_value = "", hide_default_value = true)]
    filter: String,
    /// Compile for this GPU, such as gfx90a [default: those that hipcc finds]
    #[arg(long)]
    arch: Vec<String>,
    /// The size of each of STREAM's three arrays
    #[arg(long, default_value_t = 256)]
    mib: u32,
}

pub fn run(Options { filter, arch, mib }: Options) -> Result<()> {
    let hip = Hip::on_card(arch)?;
    let mut results = cases(&hip, &filter)?;
    for (name, source) in BENCHMARKS.into_iter().filter(|(name, _)| name.contains(&filter)) {
        results.extend(benchmark(&hip, name, source, mib)?);
    }
    ensure!(!results.is_empty(), "no case or benchmark has {filter:?} in its name");
    let failed = results.iter().filter(|passed| !**passed).count();
    println!("\n{} passed, {failed} failed", results.len() - failed);
    ensure!(failed == 0, "{failed} runs failed; their output is above");
    Ok(())
}

/// Whether each run passed. Legs that are meant to fault are left out: that can reset a card.
fn cases(hip: &Hip, filter: &str) -> Result<Vec<bool>> {
    let chosen = Case::all().filter(|case| case.name.contains(filter) && !case.needs_simulator());
    let mut results = Vec::new();
    for case in chosen {
        for leg in case.legs(hip.runtime()).into_iter().filter(|leg| !case.has("gpu_fault", *leg)) {
            // A program that does not build would fail every case in the same way.
            hip.cases_program().build()?;
            let result = Target::Hip(hip).check(&case, leg);
            match &result {
                Ok(()) => println!("ok      {} {}", case.name, leg.name()),
                Err(error) => println!("FAILED  {} {}\n{error:#}\n", case.name, leg.name()),
            }
            results.push(result.is_ok());
        }
    }
    Ok(results)
}

/// Runs a STREAM program alone and in each mode that every card has, and prints its bandwidth.
fn benchmark(hip: &Hip, name: &str, source: &str, mib: u32) -> Result<Vec<bool>> {
    let (program, agent) = (hip.program(source).build()?, optimised_agent()?);
    println!("\n{name}");
    let results = [None, Some("HOST"), Some("ADVISE"), Some("MIRROR")].map(|mode| {
        let run = hip.run(&program).arg(mib.to_string());
        let outcome = match mode {
            None => run.leg(Leg::NoAgent),
            // Some modes are meant to use the runtime's own allocator, so the guard must be off.
            Some(mode) => run.leg(Leg::NoAgent).env("LD_PRELOAD", &agent).env("UTPX_MODE", mode),
        }
        .finish();
        print!("  {:<8} {}{}", mode.unwrap_or("no agent"), outcome.stdout, outcome.stderr);
        // The agent writes its counters only if it saw the runtime.
        let passed = outcome.status.success() && outcome.agent.lines.len() == mode.iter().len();
        if !passed {
            println!("FAILED  {outcome}");
        }
        passed
    });
    Ok(results.into())
}

fn optimised_agent() -> Result<PathBuf> {
    shell::run(cargo().args(["build", "--quiet", "--release", "--package", "utpx-agent"]))?;
    Ok(e2e::target_dir().join("release/libutpx.so"))
}
