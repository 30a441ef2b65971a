//! The report as text.

use std::io::{Result, Write};

use super::units::{bytes, counted};
use super::{ProcessReport, Report, TraceMissed};
use crate::demangle;
use crate::model::{Calls, Missed, Totals, Usage};
use crate::verdict::{Judgement, Verdict};

/// The JSON report has every kernel, and whole names.
const MAX_KERNELS: usize = 20;
const MAX_NAME_CHARS: usize = 160;

pub fn write(report: &Report, out: &mut impl Write) -> Result<()> {
    let seconds = report.duration_seconds;
    let processes = counted(report.processes.len() as u64, "process", "processes");
    writeln!(out, "utpx-trace: {processes} used a GPU library in {seconds:.1} s")?;
    for line in trace_missed(report.missed) {
        writeln!(out, "missed: {line}")?;
    }
    report.processes.iter().try_for_each(|process| write_process(process, out))
}

fn write_process(process: &ProcessReport, out: &mut impl Write) -> Result<()> {
    let ProcessReport { pid, name, totals, judgement, .. } = process;
    let state = if process.exited { "exited" } else { "still running" };
    writeln!(out, "\npid {pid} ({name}), {state}")?;
    write_calls(totals, out)?;
    write_memory(totals, out)?;
    write_copies(totals, out)?;
    write_kernels(totals, out)?;
    writeln!(out)?;
    for line in missed(totals.missed) {
        writeln!(out, "  missed: {line}")?;
    }
    write_judgement(judgement, out)
}

fn write_calls(totals: &Totals, out: &mut impl Write) -> Result<()> {
    if totals.calls.is_empty() {
        return writeln!(out, "\n  no calls");
    }
    let rows: Vec<_> = totals.calls.iter().map(|(name, calls)| (function(name), calls)).collect();
    let width = rows.iter().map(|(name, _)| name.len()).fold("function".len(), usize::max);
    writeln!(out, "\n  {:width$} {:>10} {:>11}  failures", "function", "calls", "bytes")?;
    for (name, calls) in rows {
        let size = if calls.bytes == 0 { "-".into() } else { bytes(calls.bytes) };
        writeln!(out, "  {name:width$} {:>10} {size:>11}  {}", calls.count, failures(calls))?;
    }
    Ok(())
}

/// A C++ function loses its parameters, and is marked: a C function may have the same name.
fn function(symbol: &str) -> String {
    match demangle::readable(symbol.as_bytes()).split_once('(') {
        Some((name, _)) => format!("{name} (C++)"),
        None => symbol.into(),
    }
}

fn failures(calls: &Calls) -> String {
    let codes = calls.error_codes.iter().map(|(code, count)| format!("{count} with code {code}"));
    match (calls.errors_watched, calls.errors) {
        (false, _) => "not watched".into(),
        (true, 0) => "0".into(),
        (true, _) => codes.collect::<Vec<_>>().join(", "),
    }
}

fn write_memory(Totals { memory, .. }: &Totals, out: &mut impl Write) -> Result<()> {
    let kinds = [("device", memory.device), ("managed", memory.managed), ("pinned", memory.pinned)];
    let used = kinds.into_iter().filter(|(_, usage)| usage.allocations != 0);
    for (row, (kind, Usage { allocations, live_bytes, peak_bytes })) in used.enumerate() {
        if row == 0 {
            writeln!(out, "\n  memory   allocations        live        peak")?;
        }
        let (live, peak) = (bytes(live_bytes), bytes(peak_bytes));
        writeln!(out, "  {kind:8} {allocations:>11} {live:>11} {peak:>11}")?;
    }
    Ok(())
}

fn write_copies(Totals { copied_bytes: copied, .. }: &Totals, out: &mut impl Write) -> Result<()> {
    let directions = [
        ("host to device", copied.host_to_device),
        ("device to host", copied.device_to_host),
        ("device to device", copied.device_to_device),
        ("host to host", copied.host_to_host),
        ("unknown direction", copied.unknown),
    ];
    for (row, (direction, size)) in directions.into_iter().filter(|row| row.1 != 0).enumerate() {
        if row == 0 {
            writeln!(out, "\n  copied                   bytes")?;
        }
        writeln!(out, "  {direction:18} {:>11}", bytes(size))?;
    }
    Ok(())
}

fn write_kernels(totals: &Totals, out: &mut impl Write) -> Result<()> {
    if totals.kernels.is_empty() {
        return Ok(());
    }
    writeln!(out, "\n    launches  kernel")?;
    let (shown, rest) = totals.kernels.split_at(totals.kernels.len().min(MAX_KERNELS));
    for kernel in shown {
        let name = kernel.name.as_deref().unwrap_or("(name unknown)");
        match name.char_indices().nth(MAX_NAME_CHARS) {
            Some((end, _)) => writeln!(out, "  {:>10}  {}...", kernel.launches, &name[..end])?,
            None => writeln!(out, "  {:>10}  {name}", kernel.launches)?,
        }
    }
    if !rest.is_empty() {
        let launches: u64 = rest.iter().map(|kernel| kernel.launches).sum();
        writeln!(out, "  {launches:>10}  ({} more; --format json lists all)", rest.len())?;
    }
    if shown.len() > 1 {
        writeln!(out, "  {:>10}  in all", totals.launches)?;
    }
    Ok(())
}

fn write_judgement(judgement: &Judgement, out: &mut impl Write) -> Result<()> {
    let verdict = match judgement.verdict {
        Verdict::Ok => "ok",
        Verdict::Mirror => "mirror",
        Verdict::Advise => "advise",
        Verdict::Unknown => "unknown",
    };
    writeln!(out, "  verdict: {verdict}")?;
    judgement.evidence.iter().try_for_each(|line| writeln!(out, "    - {line}"))?;
    judgement.command.iter().try_for_each(|command| writeln!(out, "    run: {command}"))
}

fn missed(missed: Missed) -> impl Iterator<Item = String> {
    let flags = [
        (missed.late_attach, "all that happened before the probes were in; totals are partial"),
        (missed.unprobed_library, "all calls to a GPU library that could not be probed"),
        (missed.returns, "failures, bytes and memory, because there were no return probes"),
    ];
    let counts = [
        (missed.dropped_events, "events (the buffer was full); memory and copies are inexact"),
        (missed.dropped_updates, "updates (a map was full); counts are too low"),
        (missed.unmeasured_calls, "calls' sizes (unreadable, or of a kind that is not decoded)"),
        (missed.early_releases, "allocations' contexts; the peaks may be too low"),
    ];
    flags.into_iter().filter(|row| row.0).map(|row| row.1.to_owned()).chain(nonzero(counts))
}

fn trace_missed(missed: TraceMissed) -> impl Iterator<Item = String> {
    nonzero([
        (missed.dropped_notices, "notices of forks, exits and loads; a process may be absent"),
        (missed.foreign_calls, "calls from other pid namespaces; trace from the host to see them"),
        (missed.overflow_calls, "calls of processes that did not fit in the kernel's table"),
    ])
}

fn nonzero<const N: usize>(counts: [(u64, &str); N]) -> impl Iterator<Item = String> {
    counts.into_iter().filter(|row| row.0 != 0).map(|(count, what)| format!("{count} {what}"))
}
