//! The traced processes: who belongs, and what is known of each.

use std::collections::{BTreeSet, HashMap};

use utpx_common::api::Vendor;

use super::departed::Departed;
use crate::discover::{Environment, Symbols, procfs};
use crate::model::{self, Counters, Event, Missed};

/// More generations than any real family has; `/proc` can show a cycle while pids are reused.
const MAX_ANCESTORS: usize = 1000;

#[derive(Default)]
pub struct Member {
    pub name: Vec<u8>,
    /// `None` when no notices tell of its threads.
    pub threads: Option<u32>,
    pub has_agent: bool,
    /// Those whose library it has loaded.
    pub vendors: BTreeSet<Vendor>,
    /// Read when it loads HIP.
    pub environment: Option<Environment>,
    pub symbols: Symbols,
    /// Until this time, a GPU library in its address space had no probes. `u64::MAX` is for good.
    pub blind_until: u64,
    /// When its handles were last renewed after an exec. The new program's calls before that may
    /// be misnamed or lost.
    pub renewed: u64,
    pub missed: Missed,
    pub model: model::Process,
    /// Its place in the order of starting.
    rank: usize,
}

#[derive(Default)]
pub struct Family {
    members: HashMap<u32, Member>,
    departed: Vec<Departed>,
    started: usize,
}

impl Member {
    /// Applies what happened before `now`. A HIP kernel whose registration was missed takes the
    /// name of the symbol that is its handle.
    pub fn apply(&mut self, pid: u32, now: u64, mut event: Event) {
        if let Event::Sighting { handle, guess, .. } = &mut event
            && guess.is_empty()
            && !self.model.knows_kernel(*handle)
            && let Some(name) = self.symbols.name_at(pid, *handle, now)
        {
            *guess = name.into();
        }
        self.model.apply(event);
    }

    /// Keeps what the verdict will need of a process that may be gone by then.
    pub fn note_loading(&mut self, pid: u32, vendor: Vendor) {
        if vendor == Vendor::Hip {
            self.environment = Environment::of(pid).or(self.environment.take());
        }
    }

    /// Records that a GPU library, which it could call from `usable` on, was probed at `probed`.
    pub fn note_probing(&mut self, usable: u64, probed: u64) {
        if usable < probed {
            self.blind_until = self.blind_until.max(probed);
            match probed {
                u64::MAX => self.missed.unprobed_library = true,
                _ => self.missed.late_attach = true,
            }
        }
    }
}

impl Family {
    /// The pid must be free.
    pub fn add(&mut self, pid: u32, name: Vec<u8>, threads: Option<u32>) -> &mut Member {
        self.started += 1;
        let member = Member { name, threads, rank: self.started, ..Member::default() };
        self.members.entry(pid).insert_entry(member).into_mut()
    }

    /// Adds a child, which has its parent's libraries and none of its GPU state.
    pub fn fork(&mut self, pid: u32, parent: u32, time: u64) {
        let inherited = |parent: &Member| {
            (parent.name.clone(), parent.has_agent, parent.environment.clone(), parent.blind_until)
        };
        let (name, has_agent, environment, blind_until) =
            self.members.get(&parent).map(inherited).unwrap_or_default();
        let child = self.add(pid, name, Some(1));
        (child.has_agent, child.environment) = (has_agent, environment);
        child.note_probing(time, blind_until);
    }

    pub fn get(&mut self, pid: u32) -> Option<&mut Member> {
        self.members.get_mut(&pid)
    }

    pub fn members(&self) -> impl Iterator<Item = (u32, &Member)> {
        self.members.iter().map(|(pid, member)| (*pid, member))
    }

    /// Whether `/proc` shows a member, or the tracer, among the process's ancestors.
    pub fn is_ancestor_of(&self, pid: u32) -> bool {
        let ancestors = std::iter::successors(procfs::parent(pid), |&pid| procfs::parent(pid));
        let is_ours = |pid| pid == std::process::id() || self.members.contains_key(&pid);
        ancestors.take(MAX_ANCESTORS).any(is_ours)
    }

    /// Closes a member's account. One that never came near a GPU leaves no trace.
    pub fn remove(&mut self, pid: u32, counters: Counters, exited: bool, returns_missed: bool) {
        let Some(member) = self.members.remove(&pid) else { return };
        let Member { name, has_agent, mut vendors, environment, missed, model, rank, .. } = member;
        vendors.extend(counters.tallies.iter().map(|tally| tally.symbol.vendor));
        if !vendors.is_empty() || counters.lost != Default::default() {
            let totals = model.finish(counters, Missed { returns: returns_missed, ..missed });
            self.departed.push(Departed {
                pid,
                name,
                exited,
                has_agent,
                vendors,
                environment,
                totals,
                rank,
            });
        }
    }

    /// In the order in which they started.
    pub fn into_departed(mut self) -> Vec<Departed> {
        self.departed.sort_by_key(|process| process.rank);
        self.departed
    }
}
