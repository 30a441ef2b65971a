//! `utpx-trace doctor`: what works on this machine, and how to fix the rest. It changes nothing,
//! and attaches no probe. Every text of a check is part of the JSON output.

mod agent;
mod gpus;
mod tracing;
mod userfaultfd;

use std::io::{self, Write};

use anyhow::Result;
use clap::Args;
use serde::Serialize;
use utpx_model::text;

use crate::options::Format;
use crate::output;

#[derive(Args)]
pub struct DoctorArgs {
    /// The output format
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = Format::Text)]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Ok,
    /// It works, with fewer features or more slowly.
    Limited,
    Missing,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    state: State,
    found: String,
    remedy: Option<String>,
}

#[derive(Serialize)]
struct Diagnosis {
    schema: u32,
    checks: Vec<Check>,
}

impl Check {
    fn ok(name: &'static str, found: impl AsRef<str>) -> Self {
        Self { name, state: State::Ok, found: text::one_line(found.as_ref()), remedy: None }
    }

    fn limited(name: &'static str, found: impl AsRef<str>, remedy: &str) -> Self {
        Self { state: State::Limited, remedy: Some(remedy.into()), ..Self::ok(name, found) }
    }

    fn missing(name: &'static str, found: impl AsRef<str>, remedy: &str) -> Self {
        Self { state: State::Missing, ..Self::limited(name, found, remedy) }
    }
}

/// The exit status is 1 if anything is missing.
pub fn doctor(args: &DoctorArgs) -> Result<u8> {
    crate::preflight::check_variables()?;
    let checks =
        [tracing::checks(), gpus::checks(), agent::checks()].into_iter().flatten().collect();
    let diagnosis = Diagnosis { schema: 1, checks };
    output::write_as(&diagnosis, write, args.format, io::stdout().lock())?;
    Ok(diagnosis.checks.iter().any(|check| check.state == State::Missing).into())
}

fn write(diagnosis: &Diagnosis, out: &mut impl Write) -> io::Result<()> {
    let width = diagnosis.checks.iter().map(|check| check.name.len()).max().unwrap_or(0);
    for Check { name, state, found, remedy } in &diagnosis.checks {
        let state = match state {
            State::Ok => "ok",
            State::Limited => "limited",
            State::Missing => "MISSING",
        };
        writeln!(out, "{state:8} {name:width$}  {found}")?;
        remedy
            .iter()
            .try_for_each(|remedy| writeln!(out, "{:8} {:width$}  remedy: {remedy}", "", ""))?;
    }
    Ok(())
}
