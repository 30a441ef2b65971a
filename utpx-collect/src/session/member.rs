//! What a session knows of one process. The journal hears of it only once it comes near a GPU.

use std::time::Instant;

use utpx_common::api::Vendor;
use utpx_linux::procfs;
use utpx_linux::procfs::{Region, Variables};
use utpx_model::recorded::{
    Action, AgentStatus, Call, Counters, Frame, Identity, ProcessId, ProcessInfo, TraceHeader,
    VendorName,
};
use utpx_model::text::Raw;

use super::stacks::Stacks;
use crate::discover::address_space::AddressSpace;
use crate::discover::{self, StatusBlock, gpus, identity};
use crate::files::Reader;
use crate::probe::{Probed, StackCopy};

/// How often the process's GPUs are sought before they are given up as unknown.
const GPU_SEARCHES: u8 = 3;
/// A stack in code that no file has leads to a survey at most this often.
const BETWEEN_SURVEYS: u64 = 1_000_000_000;

#[derive(Default)]
pub struct Member {
    pub id: ProcessId,
    facts: ProcessInfo,
    has_news: bool,
    is_described: bool,
    /// Whether its identity has been read since its last exec.
    pub is_identified: bool,
    gpu_searches: u8,
    pub parent: Option<u32>,
    /// `None` when no notices tell of its threads.
    pub threads: Option<u32>,
    /// One of an unknown number of threads has ended. Until the time, that is recent.
    pub may_have_ended: bool,
    pub ending_until: u64,
    /// It has a GPU library, and is outside the traced cgroup so far.
    pub is_outside: bool,
    /// Its GPU libraries, and when it was last seen to have them.
    pub libraries: Vec<Probed>,
    pub libraries_seen: Option<Instant>,
    /// Until this time, a GPU library in its address space had no probes. `u64::MAX` is permanent.
    blind_until: u64,
    /// When its handles were last renewed after an exec. The new program's calls before that may
    /// be misnamed or lost.
    pub renewed: u64,
    pub has_launched: bool,
    /// The last that the journal was given.
    pub counters: Counters,
    /// Its agent's counters, and the last that the journal was given.
    pub status_block: Option<StatusBlock>,
    status: Option<AgentStatus>,
    space: AddressSpace,
    surveyed: u64,
    stacks: Stacks,
}

impl Member {
    pub fn new(id: ProcessId, pid: u32, name: Raw, threads: Option<u32>, started: u64) -> Self {
        let facts = ProcessInfo { pid, name, started, ..ProcessInfo::default() };
        Self { id, facts, has_news: true, threads, ..Self::default() }
    }

    /// A child has its parent's libraries, and none of its GPU state.
    pub fn inherit(&mut self, parent: &Member, time: u64) {
        let ProcessInfo { name, has_agent, environment, identity, .. } = parent.facts.clone();
        self.facts = ProcessInfo { name, has_agent, environment, identity, ..self.facts.clone() };
        (self.space, self.libraries) = (parent.space.clone(), parent.libraries.clone());
        self.is_outside = parent.is_outside;
        self.note_probing(time, parent.blind_until);
    }

    pub fn exec(&mut self, name: &[u8]) {
        let facts = self.facts_mut();
        (facts.name, facts.has_agent, facts.environment) = (Raw::new(name), false, None);
        (self.blind_until, self.gpu_searches, self.space) = Default::default();
        // One that the journal knows keeps its identity until it loads a GPU library again.
        (self.is_identified, self.is_outside) = (self.is_described, false);
        if !self.is_described {
            self.facts.identity = Identity::default();
        }
        self.libraries.clear();
        self.status_block = None;
        self.stacks.forget_addresses();
    }

    pub fn facts(&self) -> &ProcessInfo {
        &self.facts
    }

    pub fn facts_mut(&mut self) -> &mut ProcessInfo {
        self.has_news = true;
        &mut self.facts
    }

    /// Whether it belongs in the report.
    pub fn is_known(&self) -> bool {
        self.is_described || !self.facts.vendors.is_empty()
    }

    pub fn take_news(&mut self) -> Option<ProcessInfo> {
        self.is_described = true;
        std::mem::take(&mut self.has_news).then(|| self.facts.clone())
    }

    /// What its agent says, if that is new.
    pub fn take_status(&mut self) -> Option<AgentStatus> {
        let status =
            self.status_block.as_ref()?.read().filter(|it| Some(it) != self.status.as_ref())?;
        Some(self.status.insert(status).clone())
    }

    /// Keeps what the report will need of a process that may be gone by then.
    pub fn identify(&mut self) {
        self.is_identified = true;
        let thread = procfs::live_thread(self.facts.pid);
        let variables = Variables::of(thread);
        let facts = self.facts_mut();
        if variables.is_some() || facts.identity.uid.is_none() {
            facts.identity =
                identity::of(thread, variables.as_ref().unwrap_or(&Variables::default()));
        }
        facts.environment =
            variables.as_ref().map(discover::environment).or(facts.environment.take());
    }

    /// With what the probes saw at its first call.
    pub fn complete_identity(&mut self, user: u32, cgroup: u64) {
        if !self.is_identified {
            self.identify();
        }
        if self.facts.identity.uid.is_none() {
            identity::complete(&mut self.facts_mut().identity, user, cgroup);
        }
    }

    pub fn note_vendor(&mut self, vendor: Vendor) {
        self.facts_mut().vendors.insert(VendorName(vendor));
    }

    /// Records that a GPU library, which it could call from `usable` on, was probed at `probed`.
    pub fn note_probing(&mut self, usable: u64, probed: u64) {
        if usable < probed {
            self.blind_until = self.blind_until.max(probed);
            match probed {
                u64::MAX => self.facts_mut().unprobed_library = true,
                _ => self.facts_mut().late_attach = true,
            }
        }
    }

    /// A call that takes a device shows that the vendor's runtime has opened the GPUs.
    pub fn find_gpus(&mut self, call: &Call, header: &TraceHeader) {
        if matches!(call.action, Action::Allocate { .. } | Action::NewContext { .. }) {
            self.seek_gpus(call.function.vendor, header);
        }
    }

    pub fn seek_gpus(&mut self, vendor: Vendor, header: &TraceHeader) {
        if self.gpu_searches < GPU_SEARCHES {
            let gpus = gpus::of(self.facts.pid, vendor, header.topology.as_ref().ok());
            self.gpu_searches = if gpus.is_empty() { self.gpu_searches + 1 } else { GPU_SEARCHES };
            if !gpus.is_empty() {
                self.facts_mut().gpus = gpus;
            }
        }
    }

    pub fn map(&mut self, region: &Region) {
        if self.space.insert(region) {
            self.stacks.forget_addresses();
        }
    }

    /// The number of a call's stack, and its frames if the journal has yet to hear of them.
    pub fn stack_of(
        &mut self,
        copy: &StackCopy,
        is_whole: bool,
        reader: &mut Reader,
        now: u64,
    ) -> (Option<u32>, Option<Vec<Frame>>) {
        let pid = self.facts.pid;
        let mut addresses = super::stacks::unwind(copy, is_whole, pid, &self.space, reader);
        // What was mapped before the trace, or while notices were lost, is not known.
        if addresses.iter().any(|&address| self.space.find(address).is_none())
            && now - self.surveyed >= BETWEEN_SURVEYS
        {
            self.survey(now);
            addresses = super::stacks::unwind(copy, is_whole, pid, &self.space, reader);
        }
        self.stacks.number(addresses, is_whole, pid, &self.space, reader)
    }

    /// Calls with the same `now` share one survey.
    pub fn symbol_at(&mut self, address: u64, reader: &mut Reader, now: u64) -> Option<Raw> {
        if self.surveyed != now {
            self.survey(now);
        }
        let spot = self.space.find(address)?;
        reader.variable(spot.locate(self.facts.pid)?, spot.offset)
    }

    /// If the process has ended, what was known stands.
    fn survey(&mut self, now: u64) {
        self.surveyed = now;
        procfs::regions(self.facts.pid).iter().flatten().for_each(|region| self.map(region));
    }
}
