//! The report as text.

use std::io::{Result, Write};

use utpx_model::recorded::{AgentStatus, TraceMissed};
use utpx_model::report::Missed;
use utpx_model::report::{ProcessReport, ReplayStatus, Report};
use utpx_model::text;
use utpx_model::units::{bytes, counted};

use super::{memory, tables};

/// The JSON report has every row, and whole names.
const MAX_KERNELS: usize = 20;
const MAX_SITES: usize = 8;
const MAX_STACKS: usize = 5;

pub fn write(report: &Report, out: &mut impl Write) -> Result<()> {
    let seconds = report.duration_seconds;
    let processes = counted(report.processes.len() as u64, "process", "processes");
    writeln!(out, "utpx-trace: {processes} used a GPU library in {seconds:.1} s")?;
    for line in trace_missed(report) {
        writeln!(out, "missed: {line}")?;
    }
    report.processes.iter().try_for_each(|process| write_process(process, out))
}

fn write_process(process: &ProcessReport, out: &mut impl Write) -> Result<()> {
    let totals = &process.totals;
    writeln!(out, "\n{}", heading(process))?;
    let outstanding: Vec<_> =
        totals.outstanding().take(MAX_SITES).map(|site| &site.stack).collect();
    let sections = [
        tables::calls(totals),
        memory::usage(process),
        memory::outstanding(process, MAX_SITES),
        tables::copies(totals),
        tables::kernels(totals, MAX_KERNELS),
        tables::stacks(totals, MAX_STACKS, &outstanding),
        process.failed_allocations.iter().take(1).flat_map(memory::failed_allocation).collect(),
        assessment(process),
    ];
    for lines in sections.into_iter().filter(|lines| !lines.is_empty()) {
        writeln!(out)?;
        lines.iter().try_for_each(|line| writeln!(out, "  {line}"))?;
    }
    Ok(())
}

pub fn heading(process: &ProcessReport) -> String {
    let state = if process.exited { "exited" } else { "still running" };
    let places: String = process.identity.places().map(|place| format!(", {place}")).collect();
    format!("pid {} ({}), {state}{places}", process.pid, process.name)
}

/// What the agent did, the findings, what was missed, and the verdict.
pub fn assessment(process: &ProcessReport) -> Vec<String> {
    let point = |line: &String| format!("  - {line}");
    let mut lines: Vec<_> = process.agent_status.iter().flat_map(agent).collect();
    for finding in &process.findings {
        lines.push(format!("finding: {}", finding.summary));
        // The verdict is about to give the same.
        if finding.evidence != process.assessment.evidence {
            lines.extend(finding.evidence.iter().map(point));
            lines.push(format!("  remedy: {}", finding.remedy));
        }
    }
    lines.extend(missed(process.totals.missed).map(|line| format!("missed: {line}")));
    lines.push(format!("verdict: {}", process.assessment.verdict.name()));
    lines.extend(process.assessment.evidence.iter().map(point));
    lines.extend(process.assessment.command.iter().map(|command| format!("  run: {command}")));
    lines
}

fn agent(status: &AgentStatus) -> [String; 3] {
    let AgentStatus { mirrored, demoted, host, device, advised, native, refused, faults, .. } =
        *status;
    let how = match (status.injected, status.late) {
        (false, _) => "preloaded",
        (true, false) => "injected at its start",
        (true, true) => "injected as it ran",
    };
    let trouble = match (status.stopped, status.hooked) {
        (true, _) => "; it stopped the program",
        (false, false) => "; its hooks are not in",
        (false, true) => "",
    };
    let others = nonzero([
        (demoted, "of them demoted"),
        (host, "on the host"),
        (device, "on the device"),
        (advised, "advised"),
        (native, "native"),
        (refused, "refused"),
    ]);
    let others: String = others.map(|part| format!(", {part}")).collect();
    [
        format!("agent: {how}, mode {}{trouble}", text::one_line(&status.mode)),
        format!(
            "  - managed allocations: {mirrored} mirrored ({}){others}",
            bytes(status.mirrored_bytes)
        ),
        format!(
            "  - moved {} up and {} down; {faults} faults",
            bytes(status.bytes_up),
            bytes(status.bytes_down)
        ),
    ]
}

fn missed(missed: Missed) -> impl Iterator<Item = String> {
    const LATE: &str = "all that happened before the probes were in; calls, copies and launches \
        count from then, and memory leaves out earlier allocations";
    let flags = [
        (missed.late_attach, LATE),
        (missed.unprobed_library, "calls to a GPU library or function that could not be probed"),
        (missed.reused_pid, "whose calls are whose; another process had this pid within moments"),
        (missed.returns, "failures, bytes and memory, because there were no return probes"),
    ];
    let counts = [
        (
            missed.dropped_events,
            "events (the buffer was full; raise --buffer); memory and copies are inexact",
        ),
        (
            missed.unwatched_calls,
            "calls' failures, bytes and memory (the process switches stacks inside GPU calls, so \
             it was traced as with --no-returns from then on)",
        ),
        (missed.dropped_stacks, "calls' stacks (the buffer was half full; raise --buffer)"),
        (missed.dropped_updates, "updates (a table was full); counts are too low"),
        (missed.unmeasured_calls, "calls' sizes (unreadable, or of a kind that is not decoded)"),
        (missed.early_releases, "allocations' contexts; the peaks may be too low"),
    ];
    flags.into_iter().filter(|row| row.0).map(|row| row.1.to_owned()).chain(nonzero(counts))
}

pub fn trace_missed(report: &Report) -> impl Iterator<Item = String> {
    let TraceMissed { dropped_notices, foreign_calls, overflow_calls } = report.missed;
    let ReplayStatus { cut_short, unread_bytes, skipped_records } =
        report.recording.unwrap_or_default();
    let cut = cut_short.then(|| match unread_bytes {
        0 => "the end of the trace; the recording is cut short".to_owned(),
        _ => format!(
            "the end of the trace; the recording is cut short or damaged, and its last {} are unread",
            bytes(unread_bytes)
        ),
    });
    cut.into_iter().chain(nonzero([
        (skipped_records, "records that only a later utpx-trace understands"),
        (
            report.omitted_processes,
            "processes that ended early in the trace; --record keeps all calls",
        ),
        (dropped_notices, "notices of forks, exits and loads; a process may be absent"),
        (foreign_calls, "calls from other pid namespaces; trace from the host to see them"),
        (overflow_calls, "calls of processes that did not fit in the kernel's table"),
    ]))
}

fn nonzero<const N: usize>(counts: [(u64, &str); N]) -> impl Iterator<Item = String> {
    counts.into_iter().filter(|row| row.0 != 0).map(|(count, what)| format!("{count} {what}"))
}
