//! What a trace missed, as lines for the report and the live view.

use utpx_model::recorded::TraceMissed;
use utpx_model::report::{Missed, ReplayStatus, Report};
use utpx_model::units::bytes;

use super::tables::nonzero;

pub fn of_process(missed: Missed) -> impl Iterator<Item = String> {
    const LATE: &str = "everything before the probes were attached; calls, copies and launches \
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

pub fn of_trace(report: &Report) -> impl Iterator<Item = String> {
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
        (dropped_notices, "fork, exit and library load events; a process may be absent"),
        (foreign_calls, "calls from other pid namespaces; trace from the host to see them"),
        (overflow_calls, "calls of processes that did not fit in the probes' process map"),
    ]))
}
