//! A process that used a GPU library and is traced no longer, and its part of the report.

use std::collections::BTreeSet;

use utpx_common::api::Vendor;

use crate::discover::Environment;
use crate::discover::kfd::Topology;
use crate::model::Totals;
use crate::output::{ProcessReport, TraceMissed};
use crate::text;
use crate::verdict::{self, Circumstances, Platform};

pub struct Departed {
    pub pid: u32,
    pub name: Vec<u8>,
    pub exited: bool,
    pub has_agent: bool,
    /// Those whose library it loaded or called.
    pub vendors: BTreeSet<Vendor>,
    pub environment: Option<Environment>,
    pub totals: Totals,
    /// Its place in the order of starting.
    pub rank: usize,
}

impl Departed {
    /// `command` starts what was traced.
    pub fn report(
        self,
        missed: TraceMissed,
        topology: Result<&Topology, &String>,
        command: &str,
    ) -> ProcessReport {
        let Self { pid, name, exited, has_agent, vendors, environment, totals, .. } = self;
        // A process is foreign for all of its life, so one with a call on record is not.
        let foreign_calls = if totals.calls.is_empty() { missed.foreign_calls } else { 0 };
        let circumstances = Circumstances {
            under_agent: has_agent,
            trace_has_gaps: TraceMissed { foreign_calls, ..missed } != TraceMissed::default(),
            command,
            amd: Platform { topology, environment: environment.as_ref() },
        };
        ProcessReport {
            pid,
            name: text::plain(&name),
            exited,
            agent: has_agent,
            vendors: vendors.into_iter().map(Vendor::name).collect(),
            judgement: verdict::judge(&totals, &circumstances),
            totals,
        }
    }
}
