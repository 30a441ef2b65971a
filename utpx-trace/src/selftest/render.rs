//! The report as text.

use std::io::{self, Write};

use utpx_model::units;

use super::machine::Machine;
use super::report::{Check, GpuReport, Report, State};
use super::setup::{Setup, Vendor};

const SIMULATOR: &str = "Simulated GPU";
const NAME_WIDTH: usize = 22;
const CELL_WIDTH: usize = 15;

pub fn write(report: &Report, out: &mut impl Write) -> io::Result<()> {
    write_machine(&report.machine, out)?;
    for gpu in &report.gpus {
        writeln!(out)?;
        write_gpu(gpu, out)?;
    }
    let checks = || report.gpus.iter().flat_map(|gpu| &gpu.checks);
    if checks().next().is_none() {
        return writeln!(out, "\nFAILED: there is no GPU to test");
    }
    let states = [State::Ok, State::Limited, State::Skipped, State::Failed, State::NotRun];
    let counts = states.into_iter().filter_map(|state| {
        let count = checks().filter(|check| check.state == state).count();
        (count > 0).then(|| format!("{count} {}", label(state).to_lowercase()))
    });
    let verdict = if report.passed { "PASSED" } else { "FAILED" };
    writeln!(out, "\n{verdict} in {}: {}", units::seconds(report.seconds), join(counts))
}

fn write_machine(machine: &Machine, out: &mut impl Write) -> io::Result<()> {
    let Machine { utpx, agent, kernel, glibc, distribution, variables, ignored } = machine;
    writeln!(out, "utpx {utpx} self-test; the agent is {agent}")?;
    let system = [format!("Linux {kernel}"), format!("glibc {glibc}")];
    writeln!(out, "{}", join(system.into_iter().chain(distribution.clone())))?;
    variables.iter().try_for_each(|(name, value)| writeln!(out, "{name}={value}"))?;
    if !ignored.is_empty() {
        writeln!(out, "ignored, since the test chooses the settings: {}", ignored.join(", "))?;
    }
    Ok(())
}

fn write_gpu(gpu: &GpuReport, out: &mut impl Write) -> io::Result<()> {
    let vendor = gpu.vendor.name();
    if let Some(why) = &gpu.absent {
        return writeln!(out, "{vendor}: no GPU to test: {why}");
    }
    let mut facts = Vec::new();
    if let Some(device) = &gpu.device {
        let api = if gpu.vendor == Vendor::Amd { "HIP" } else { "CUDA" };
        let [major, minor] = device.api_version;
        facts.push(device.name.clone());
        facts.extend(device.architecture.clone());
        facts.extend([units::bytes(device.memory_bytes), format!("{api} {major}.{minor}")]);
        facts.extend((device.count > 1).then(|| format!("the first of {} GPUs", device.count)));
    } else {
        facts.push("an unknown GPU".into());
    }
    facts.extend(gpu.driver.version.iter().map(|version| format!("driver {version}")));
    writeln!(out, "{vendor}: {}", facts.join(", "))?;
    if let Some(xnack) = &gpu.driver.xnack {
        let svm = gpu.driver.svm.iter().map(|has| if *has { "yes" } else { "no" }.into());
        writeln!(out, "  XNACK: {xnack}\n  SVM: {}", join(svm))?;
    }
    if gpu.device.as_ref().is_some_and(|device| device.name == SIMULATOR) {
        writeln!(out, "  This is the simulator, so times and bandwidths mean nothing.")?;
    }
    writeln!(out)?;
    write_table(gpu, out)?;
    write_triads(gpu, out)?;
    write_grouped(gpu, out, "\n", |check| {
        check.why.iter().map(|why| format!("{}: {why}", label(check.state))).collect()
    })?;
    let heading = "\n  Messages (some cases demote memory on purpose):\n";
    write_grouped(gpu, out, heading, |check| {
        check.messages.iter().map(|it| format!("> {it}")).collect()
    })
}

/// A row for each case, and a column for each setup.
fn write_table(gpu: &GpuReport, out: &mut impl Write) -> io::Result<()> {
    let setups = distinct(gpu.checks.iter().map(|check| check.setup));
    let mut row = |name: &str, cell: &dyn Fn(Setup) -> String| {
        let cells: String = setups.iter().map(|it| format!("{:CELL_WIDTH$} ", cell(*it))).collect();
        writeln!(out, "{}", format!("  {name:NAME_WIDTH$}{cells}").trim_end())
    };
    for line in 0..2 {
        row("", &|setup| setup.name().split('/').nth(line).unwrap_or_default().into())?;
    }
    for name in distinct(gpu.checks.iter().map(|check| check.name)) {
        row(name, &|setup| {
            let found = gpu.checks.iter().find(|check| check.name == name && check.setup == setup);
            match found {
                None => "-".into(),
                Some(Check {
                    state: state @ (State::Ok | State::Failed),
                    seconds: Some(it),
                    ..
                }) => {
                    format!("{} {:.0} ms", label(*state), it * 1e3)
                }
                Some(check) => label(check.state).into(),
            }
        })?;
    }
    Ok(())
}

fn write_triads(gpu: &GpuReport, out: &mut impl Write) -> io::Result<()> {
    for (index, (setup, bandwidth)) in gpu.triads().enumerate() {
        let when = if matches!(setup, Setup::Mirror(..)) { "after: " } else { "before:" };
        let (gap, size) = (if index == 0 { "\n" } else { "" }, units::bytes(bandwidth.array_bytes));
        let (rate, setup) = (bandwidth.gb_per_second, setup.name());
        writeln!(out, "{gap}  triad {when} {rate:7.1} GB/s ({setup}, 3 x {size})")?;
    }
    gpu.speedup.iter().try_for_each(|ratio| writeln!(out, "  after/before: {ratio:7.2}x"))
}

/// Each distinct line once, with the checks that have it.
fn write_grouped(
    gpu: &GpuReport,
    out: &mut impl Write,
    heading: &str,
    lines_of: fn(&Check) -> Vec<String>,
) -> io::Result<()> {
    for (index, line) in distinct(gpu.checks.iter().flat_map(lines_of)).iter().enumerate() {
        let checks = || gpu.checks.iter().filter(|check| lines_of(check).contains(line));
        let names = distinct(checks().map(|check| check.name));
        let setups = distinct(checks().map(|check| check.setup.name()));
        let heading = if index == 0 { heading } else { "" };
        writeln!(out, "{heading}  {line}\n      in: {} ({})", names.join("; "), setups.join(", "))?;
    }
    Ok(())
}

fn label(state: State) -> &'static str {
    match state {
        State::Ok => "ok",
        State::Limited => "limited",
        State::Skipped => "skipped",
        State::Failed => "FAILED",
        State::NotRun => "NOT RUN",
    }
}

fn join(parts: impl Iterator<Item = String>) -> String {
    parts.collect::<Vec<_>>().join(", ")
}

/// In the order in which they first appear.
fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut seen = Vec::new();
    for item in items {
        if !seen.contains(&item) {
            seen.push(item);
        }
    }
    seen
}
