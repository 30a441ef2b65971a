//! Judges what a process did. A pure function: totals in, a verdict with its reasons out.

use serde::Serialize;

use crate::model::{ManagedUse, Totals};
use crate::output::units::{bytes, counted};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// The agent has nothing to offer.
    Ok,
    /// Managed memory is left to migrate on demand. A prefetch, or the agent, may help.
    Advise,
    /// Too much was missed to say.
    Unknown,
}

#[derive(Debug, Serialize)]
pub struct Judgement {
    pub verdict: Verdict,
    pub evidence: Vec<String>,
    /// What to run next.
    pub command: Option<String>,
}

pub struct Circumstances<'a> {
    pub under_agent: bool,
    /// The trace as a whole missed something, which may have been this process's.
    pub trace_has_gaps: bool,
    /// The shell command that starts the process.
    pub command: &'a str,
}

pub fn judge(totals: &Totals, circumstances: &Circumstances) -> Judgement {
    let Circumstances { under_agent, trace_has_gaps, command } = *circumstances;
    let missed = totals.missed;
    let ManagedUse { before_prefetch, after_prefetch } = totals.managed;
    // A late attach does not weaken what was seen: an allocation's whole life, prefetches included.
    let may_have_lost_a_prefetch = missed.dropped_events != 0 || missed.dropped_updates != 0;
    let mut evidence = Vec::from_iter(managed_evidence(totals));

    let (verdict, command) =
        if !under_agent && before_prefetch > after_prefetch && !may_have_lost_a_prefetch {
            evidence.push(
            "NVIDIA's driver migrates managed pages on demand, so no speed-up is promised: add \
             cudaMemPrefetchAsync, or time the program with and without the agent"
                .into(),
        );
            (Verdict::Advise, Some(format!("utpx-trace run -- {command}")))
        } else if missed.late_attach {
            evidence.push("tracing began late, so earlier managed allocations are unknown".into());
            (Verdict::Unknown, Some(format!("sudo utpx-trace -- {command}")))
        } else if missed.hides_calls() || trace_has_gaps {
            evidence.push("the trace is incomplete, so managed allocations may be unknown".into());
            (Verdict::Unknown, None)
        } else {
            if evidence.is_empty() {
                evidence.push("no managed memory was allocated".into());
            }
            (Verdict::Ok, None)
        };
    if under_agent {
        evidence.push("the process already runs under the agent".into());
    }
    Judgement { verdict, evidence, command }
}

fn managed_evidence(totals: &Totals) -> Option<String> {
    let managed = Some(totals.memory.managed).filter(|managed| managed.allocations != 0)?;
    let launches = |count| counted(count, "launch", "launches");
    let usage = match totals.managed {
        ManagedUse { before_prefetch: 0, after_prefetch: 0 } => "no launch meanwhile".to_owned(),
        ManagedUse { before_prefetch, after_prefetch: 0 } => {
            format!("{} with no prefetch before", launches(before_prefetch))
        }
        ManagedUse { before_prefetch, after_prefetch } => {
            format!("{} after a prefetch and {before_prefetch} before", launches(after_prefetch))
        }
    };
    Some(format!("up to {} of managed memory, and {usage}", bytes(managed.peak_bytes)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Missed, Usage};

    const ALONE: Circumstances =
        Circumstances { under_agent: false, trace_has_gaps: false, command: "./app -n 3" };

    fn managed(before_prefetch: u64, after_prefetch: u64) -> Totals {
        let managed = ManagedUse { before_prefetch, after_prefetch };
        let mut totals = Totals { managed, ..Totals::default() };
        totals.memory.managed = Usage { allocations: 1, live_bytes: 0, peak_bytes: 3 << 30 };
        totals
    }

    #[test]
    fn launches_that_follow_no_prefetch_get_advice_and_no_promise() {
        let Judgement { verdict, evidence, command } = judge(&managed(100, 0), &ALONE);
        assert_eq!(verdict, Verdict::Advise);
        assert_eq!(
            evidence[0],
            "up to 3.0 GiB of managed memory, and 100 launches with no prefetch before"
        );
        assert!(evidence[1].contains("no speed-up is promised"));
        assert_eq!(command.unwrap(), "utpx-trace run -- ./app -n 3");
    }

    #[test]
    fn prefetched_unused_or_absent_managed_memory_is_ok() {
        for totals in [managed(1, 99), managed(0, 0), Totals::default()] {
            let Judgement { verdict, evidence, command } = judge(&totals, &ALONE);
            assert_eq!((verdict, evidence.len(), command), (Verdict::Ok, 1, None));
        }
    }

    #[test]
    fn a_process_under_the_agent_is_not_sent_there_again() {
        let judgement = judge(&managed(100, 0), &Circumstances { under_agent: true, ..ALONE });
        assert_eq!((judgement.verdict, judgement.command), (Verdict::Ok, None));
        assert_eq!(judgement.evidence[1], "the process already runs under the agent");
    }

    #[test]
    fn a_late_attach_is_never_ok_and_asks_for_a_rerun() {
        let missed = Missed { late_attach: true, ..Missed::default() };
        for under_agent in [false, true] {
            let circumstances = Circumstances { under_agent, ..ALONE };
            let judgement = judge(&Totals { missed, ..managed(0, 5) }, &circumstances);
            assert_eq!(judgement.verdict, Verdict::Unknown);
            assert_eq!(judgement.command.unwrap(), "sudo utpx-trace -- ./app -n 3");
        }
        assert_eq!(judge(&Totals { missed, ..managed(5, 0) }, &ALONE).verdict, Verdict::Advise);
    }

    #[test]
    fn an_incomplete_trace_is_unknown() {
        let none = Missed::default();
        for totals in [
            Totals { missed: Missed { dropped_events: 1, ..none }, ..managed(100, 0) },
            Totals { missed: Missed { dropped_updates: 1, ..none }, ..managed(100, 0) },
            Totals { missed: Missed { returns: true, ..none }, ..Totals::default() },
            Totals { missed: Missed { unprobed_library: true, ..none }, ..Totals::default() },
        ] {
            assert_eq!(judge(&totals, &ALONE).verdict, Verdict::Unknown);
        }
        let gaps = Circumstances { trace_has_gaps: true, ..ALONE };
        assert_eq!(judge(&Totals::default(), &gaps).verdict, Verdict::Unknown);
    }
}
