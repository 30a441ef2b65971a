//! Judges what a process did. A pure function: facts in, a verdict with its reasons out.

mod amd;

pub use amd::{Placement, Platform};
use serde::{Deserialize, Serialize};

use crate::aggregate::{ManagedUse, Totals};
use crate::units::{bytes, counted};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// The agent has nothing to offer.
    Ok,
    /// Kernels reach managed memory over the link, and the agent would give it a device copy.
    Mirror,
    /// Managed memory is left to migrate on demand. A prefetch, or the agent, may help.
    Advise,
    /// Too much was missed to say.
    Unknown,
}

impl Verdict {
    /// Whether the agent has something to offer.
    pub fn needs_agent(self) -> bool {
        matches!(self, Self::Mirror | Self::Advise)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Mirror => "mirror",
            Self::Advise => "advise",
            Self::Unknown => "unknown",
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Assessment {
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
    /// Counts only if the managed memory is HIP's.
    pub amd: Platform<'a>,
}

pub fn judge(totals: &Totals, circumstances: &Circumstances) -> Assessment {
    let Circumstances { under_agent, trace_has_gaps, command, amd } = *circumstances;
    let mut evidence = Vec::from_iter(managed_evidence(totals));
    let finding = match (under_agent, totals.managed_by_hip) {
        (true, _) => None,
        (false, true) => on_amd(totals, amd),
        (false, false) => on_nvidia(totals),
    };
    let (verdict, reason) = finding.unzip();
    evidence.extend(reason);

    // What was seen stands, however much was missed. Only `ok` claims that there is nothing else.
    let (verdict, command) = match verdict.unwrap_or(Verdict::Ok) {
        Verdict::Mirror => (Verdict::Mirror, Some(format!("utpx-trace run -- {command}"))),
        Verdict::Advise => {
            (Verdict::Advise, Some(format!("utpx-trace run --mode ADVISE -- {command}")))
        }
        Verdict::Unknown => (Verdict::Unknown, None),
        Verdict::Ok if totals.missed.late_attach => {
            evidence.push("tracing began late, so earlier managed allocations are unknown".into());
            (Verdict::Unknown, Some(format!("sudo utpx-trace -- {command}")))
        }
        Verdict::Ok if totals.missed.hides_calls() || trace_has_gaps => {
            evidence.push("the trace is incomplete, so managed allocations may be unknown".into());
            (Verdict::Unknown, None)
        }
        Verdict::Ok if totals.missed.sampled && !under_agent && seems_unused(totals) => {
            evidence.push("launches were only sampled, so some may have gone unseen".into());
            (Verdict::Unknown, None)
        }
        Verdict::Ok => {
            if evidence.is_empty() {
                evidence.push("no managed memory was allocated".into());
            }
            (Verdict::Ok, None)
        }
    };
    if under_agent {
        evidence.push("the process already runs under the agent".into());
    }
    Assessment { verdict, evidence, command }
}

fn seems_unused(totals: &Totals) -> bool {
    totals.all_managed().allocations != 0 && totals.managed == ManagedUse::default()
}

fn on_amd(totals: &Totals, platform: Platform) -> Option<(Verdict, String)> {
    (totals.managed != ManagedUse::default()).then(|| match platform.placement() {
        Ok((Placement::HostOnly, why)) => (Verdict::Mirror, why),
        Ok((Placement::Migrates | Placement::Shared, why)) => (Verdict::Ok, why),
        Err(why) => (Verdict::Unknown, why),
    })
}

fn on_nvidia(Totals { managed, missed, .. }: &Totals) -> Option<(Verdict, String)> {
    const WHY: &str = "NVIDIA's driver migrates managed pages on demand, so no speed-up is \
        promised: add cudaMemPrefetchAsync, or time the program with and without the agent";
    // A late attach loses none: it sees an allocation's whole life, or nothing of it.
    let may_have_lost_a_prefetch = missed.dropped_events != 0 || missed.dropped_updates != 0;
    (managed.before_prefetch > managed.after_prefetch && !may_have_lost_a_prefetch)
        .then(|| (Verdict::Advise, WHY.into()))
}

fn managed_evidence(totals: &Totals) -> Option<String> {
    let managed = Some(totals.all_managed()).filter(|managed| managed.allocations != 0)?;
    let launches = |count| counted(count, "launch", "launches");
    let usage = match totals.managed {
        ManagedUse { before_prefetch: 0, after_prefetch: 0 } => "no launch meanwhile".to_owned(),
        ManagedUse { before_prefetch, after_prefetch: 0 } if totals.managed_by_hip => {
            format!("{} meanwhile", launches(before_prefetch))
        }
        ManagedUse { before_prefetch, after_prefetch: 0 } => {
            format!("{} with no prefetch before", launches(before_prefetch))
        }
        ManagedUse { before_prefetch, after_prefetch } => {
            format!("{} after a prefetch and {before_prefetch} before", launches(after_prefetch))
        }
    };
    let how = if totals.managed_requests.allocations == 0 { "" } else { " asked for" };
    Some(format!("up to {} of managed memory{how}, and {usage}", bytes(managed.peak_bytes)))
}

#[cfg(test)]
mod tests;
