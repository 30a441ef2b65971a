//! What the journal is told of the members: their facts, their events and their counts.

use anyhow::Result;
use utpx_model::journal::Listener;
use utpx_model::recorded::{Counters, Entry, Event, TraceMissed};

use super::Session;
use super::member::Member;
use crate::probe::Record;

impl<L: Listener> Session<L> {
    /// Brings the journal's counts up to date.
    pub fn count(&mut self) -> Result<()> {
        self.reach_now(true)?;
        // Any other that has made a call is ahead of the notices that will say what it is.
        let is_ready = |member: &Member| member.is_known() || !member.libraries.is_empty();
        if !self.family.members().any(|(_, member)| is_ready(member)) {
            return Ok(());
        }
        for (pid, counters) in self.maps.counters()? {
            if self.family.get(pid).is_some_and(|it| is_ready(it) && it.counters != counters) {
                self.complete_identity(pid)?;
                self.post_counters(pid, counters);
            }
        }
        self.family.pids().into_iter().for_each(|pid| self.post_status(pid));
        Ok(())
    }

    pub(super) fn apply_record(
        &mut self,
        Record { pid, mut event, stack, .. }: Record,
    ) -> Result<()> {
        if self.family.get(pid).is_none() {
            self.vet(pid)?;
        }
        let Some(member) = self.family.get(pid) else { return Ok(()) };
        let id = member.id;
        let mut defined = None;
        match &mut event {
            Event::Call(call) => {
                call.entered = call.entered.saturating_sub(self.began);
                member.find_gpus(call, self.journal.aggregator().header());
                if let Some(copy) = stack {
                    let is_whole = self.options.stacks.covers(&call.function) && copy.is_deep();
                    (call.stack, defined) =
                        member.stack_of(&copy, is_whole, &mut self.reader, self.now);
                }
            }
            Event::FirstLaunch { handle, guess, .. } => {
                member.has_launched = true;
                let model = self.journal.aggregator().process(id).map(|(_, model)| model);
                // A HIP kernel whose registration was missed has the name of the symbol that is its handle.
                if guess.is_empty() && !model.is_some_and(|model| model.knows_kernel(*handle)) {
                    *guess =
                        member.symbol_at(*handle, &mut self.reader, self.now).unwrap_or_default();
                }
            }
            _ => {}
        }
        self.describe(pid);
        for event in defined.map(Event::Stack).into_iter().chain([event]) {
            self.journal.append(Entry::Event(id, event));
        }
        Ok(())
    }

    /// Tells the journal of a member, unless it knows all.
    pub(super) fn describe(&mut self, pid: u32) {
        let Some(member) = self.family.get(pid) else { return };
        if !member.is_identified {
            member.identify();
        }
        if let Some(facts) = member.take_news() {
            self.journal.append(Entry::ProcessInfo(member.id, facts.into()));
        }
    }

    /// With what the probes saw, for a process that ended before it could be asked.
    pub(super) fn complete_identity(&mut self, pid: u32) -> Result<()> {
        let unknown = self.family.get(pid).filter(|it| it.facts().identity.uid.is_none());
        if let Some(member) = unknown
            && let Some((user, cgroup)) = self.maps.owner(pid)?
        {
            member.complete_identity(user, cgroup);
        }
        Ok(())
    }

    pub(super) fn post_counters(&mut self, pid: u32, counters: Counters) {
        let Some(member) = self.family.get(pid) else { return };
        // One that never came near a GPU leaves no trace.
        if member.is_known() || !counters.tallies.is_empty() || counters.lost != Default::default()
        {
            let id = member.id;
            member.counters = counters.clone();
            self.describe(pid);
            self.journal.append(Entry::Counters(id, counters));
        }
    }

    pub(super) fn post_status(&mut self, pid: u32) {
        if let Some(member) = self.family.get(pid).filter(|member| member.is_known())
            && let Some(status) = member.take_status()
        {
            self.journal.append(Entry::AgentStatus(member.id, status.into()));
        }
    }

    /// Tells the journal the time and the losses. Unless `is_needed`, only new losses are worth it.
    pub(super) fn reach_now(&mut self, is_needed: bool) -> Result<()> {
        let strays = self.ring.strays()?;
        let missed = TraceMissed {
            dropped_notices: self.lifecycle.lost(),
            foreign_calls: strays.foreign,
            overflow_calls: strays.overflow,
        };
        let time = self.now - self.began;
        if missed != self.reached.1 || (is_needed && time != self.reached.0) {
            self.reached = (time, missed);
            self.journal.append(Entry::Progress { time, missed });
        }
        Ok(())
    }
}
