//! One process's entries, added up, and its part of the report.

use utpx_common::api::Vendor;

use crate::aggregate::Missed;
use crate::recorded::{
    AgentStatus, Counters, ProcessId, ProcessInfo, Scope, TraceHeader, VendorName,
};
use crate::report::{ProcessReport, Shortage};
use crate::verdict::{self, Circumstances, Platform};
use crate::{aggregate, findings, text};

#[derive(Default)]
pub struct Account {
    pub facts: ProcessInfo,
    pub model: aggregate::Process,
    pub counters: Counters,
    pub agent: Option<AgentStatus>,
    /// The first few, and the time of the last that the user was told of.
    pub shortages: Vec<Shortage>,
    pub last_alert: Option<u64>,
}

/// The last times at which the trace as a whole missed something.
#[derive(Clone, Copy, Default)]
pub struct Gaps {
    pub foreign_call: Option<u64>,
    pub other: Option<u64>,
}

impl Account {
    pub fn describe(&mut self, facts: ProcessInfo) {
        // HIP and XPU start each thread on device 0. CUDA has no default.
        let has_default = !facts.late_attach && !facts.vendors.contains(&VendorName(Vendor::Cuda));
        self.model.default_device = (has_default || facts.gpus.len() == 1).then_some(0);
        self.facts = facts;
    }

    pub fn report(
        &self,
        id: ProcessId,
        exited: bool,
        header: &TraceHeader,
        gaps: Gaps,
        now: u64,
    ) -> ProcessReport {
        let facts = &self.facts;
        let ProcessInfo { late_attach, unprobed_library, sampled, reused_pid, .. } = *facts;
        let returns = !header.has_returns;
        let missed = Missed {
            late_attach,
            unprobed_library,
            returns,
            sampled,
            reused_pid,
            ..Missed::default()
        };
        let totals = self.model.totals(&self.counters, missed, now);

        // A process is foreign for all of its life, so one with a call on record is not.
        let last_gap = gaps.other.max(gaps.foreign_call.filter(|_| totals.calls.is_empty()));
        let command = match (&header.scope, &facts.identity.arguments[..]) {
            (Scope::Command(words), _) => words,
            (_, []) => std::slice::from_ref(&facts.name),
            (_, words) => words,
        };
        // An agent that came late has left the earlier allocations as they were.
        let serves_all = |agent: &AgentStatus| {
            let served = agent.mirrored.saturating_add(agent.host).saturating_add(agent.device);
            agent.hooked && (!agent.late || served >= totals.all_managed().allocations)
        };
        let circumstances = Circumstances {
            under_agent: facts.has_agent && self.agent.as_ref().is_none_or(serves_all),
            trace_has_gaps: last_gap.is_some_and(|time| time >= facts.started),
            command: &text::command_line(command),
            amd: Platform {
                topology: header.topology.as_ref(),
                environment: facts.environment.as_ref(),
            },
        };
        let assessment = verdict::judge(&totals, &circumstances);
        let mut vendors = facts.vendors.clone();
        vendors.extend(self.counters.tallies.iter().map(|it| VendorName(it.function.vendor)));
        ProcessReport {
            id,
            pid: facts.pid,
            name: facts.name.clone(),
            exited,
            agent: facts.has_agent,
            agent_status: self.agent.clone(),
            vendors,
            identity: facts.identity.clone(),
            gpus: facts.gpus.clone(),
            failed_allocations: self.shortages.clone(),
            findings: findings::find(&totals, &assessment),
            totals,
            assessment,
        }
    }
}
