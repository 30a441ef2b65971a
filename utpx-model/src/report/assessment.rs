//! The conclusions about a process: its verdict and its findings.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// The agent would not help.
    Ok,
    /// Kernels reach managed memory over PCIe, and the agent would give it a device copy.
    Mirror,
    /// Managed memory is left to migrate on demand. A prefetch, or the agent, may help.
    Advise,
    /// Too much was missed to say.
    Unknown,
}

impl Verdict {
    /// Whether the agent could help.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(into = "&str")]
pub enum FindingKind {
    ReturnProbe,
    ManagedOnHost,
    PageableCopies,
    TinyCopies,
    AllocationInLoop,
    SteadyGrowth,
}

/// A performance problem or a risk, with the evidence for it and what to do about it.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub summary: &'static str,
    pub evidence: Vec<String>,
    pub remedy: String,
}

impl From<FindingKind> for &str {
    fn from(kind: FindingKind) -> Self {
        match kind {
            FindingKind::ReturnProbe => "return_probe",
            FindingKind::ManagedOnHost => "managed_on_host",
            FindingKind::PageableCopies => "pageable_copies",
            FindingKind::TinyCopies => "tiny_copies",
            FindingKind::AllocationInLoop => "allocation_in_loop",
            FindingKind::SteadyGrowth => "steady_growth",
        }
    }
}
