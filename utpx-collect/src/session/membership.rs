//! Which processes belong to the trace, and when each ends.
//!
//! A command's family is known from the notices of forks, and strangers are muted in the kernel at
//! first sight. On a whole machine every process is followed, lightly, until it loads a GPU library.

use anyhow::Result;
use utpx_linux::lifecycle::{Change, Notice};
use utpx_linux::{clock, procfs};
use utpx_model::journal::Listener;
use utpx_model::recorded::{Entry, Event};
use utpx_model::text::Raw;

use super::{Reach, Session};

/// For how long after a thread's end its process is checked at every tick. The sweep does the rest.
const ENDING: u64 = 200_000_000;

/// A pid has come to stand for another program, or another process. Either may be no member.
#[derive(Clone, Copy)]
pub struct Succession {
    pub pid: u32,
    /// On the clock of [`clock::now`].
    pub time: u64,
    pub cause: Cause,
}

#[derive(Clone, Copy)]
pub enum Cause {
    Exec,
    Fork,
}

/// What needs looking into once all earlier events are applied.
pub(super) enum Doubt {
    /// A member has ended, and no notice is sure to say so.
    Vanished(u32),
    /// A process that has made a call is no member, unless a notice is about to make it one.
    Unannounced(u32),
}

impl<L: Listener> Session<L> {
    pub(super) fn doubts(&self) -> Result<Vec<Doubt>> {
        let members = self.family.members();
        let (unsure, callers): (Vec<_>, _) = match self.reach {
            Reach::One(_) => return Ok(Vec::new()),
            Reach::Family { .. } => {
                let is_whole = self.lifecycle.lost() == 0;
                let unsure = members.filter(|(_, member)| member.threads.is_none() || !is_whole);
                (unsure.collect(), self.maps.callers()?)
            }
            Reach::Machine { .. } => {
                (members.filter(|(_, member)| member.ending_until > self.now).collect(), Vec::new())
            }
        };
        Ok(self.doubts_about(unsure.into_iter().map(|(pid, _)| pid), callers))
    }

    fn doubts_about(&self, unsure: impl Iterator<Item = u32>, callers: Vec<u32>) -> Vec<Doubt> {
        let vanished = unsure.filter(|&pid| !procfs::is_running(pid)).map(Doubt::Vanished);
        let strangers = callers.into_iter().filter(|&pid| !self.family.has(pid));
        vanished.chain(strangers.map(Doubt::Unannounced)).collect()
    }

    pub(super) fn resolve(&mut self, doubts: Vec<Doubt>) -> Result<()> {
        doubts.into_iter().try_for_each(|doubt| match doubt {
            // Its pid may have been given to another since.
            Doubt::Vanished(pid) if procfs::is_running(pid) => Ok(()),
            Doubt::Vanished(pid) => self.remove(pid, true),
            Doubt::Unannounced(pid) if self.family.has(pid) => Ok(()),
            Doubt::Unannounced(pid) => self.vet(pid),
        })
    }

    /// On a whole machine, looks for what the notices may have left out.
    pub(super) fn sweep(&mut self) -> Result<()> {
        let Reach::Machine { keep, .. } = self.reach else { return Ok(()) };
        let lost = self.lifecycle.lost();
        let has_gap = std::mem::replace(&mut self.lost_at_sweep, lost) != lost;
        if has_gap {
            self.family.forget_threads();
        }
        let unsure = self.family.members().filter(|(_, member)| member.may_have_ended);
        let doubts = self.doubts_about(unsure.map(|(pid, _)| pid), self.maps.callers()?);
        if !doubts.is_empty() {
            self.catch_up()?;
            self.resolve(doubts)?;
        }
        self.review_libraries(keep, has_gap);
        Ok(())
    }

    /// Deals with a caller that no fork announced. In a family, that is a stranger, or a descendant
    /// that perf lost when it ran a set-user-ID program.
    pub(super) fn vet(&mut self, pid: u32) -> Result<()> {
        let is_recording = self.maps.is_recording(pid)?;
        match self.reach {
            Reach::Machine { .. } if is_recording => {}
            Reach::Machine { .. } | Reach::One(_) => return Ok(()),
            Reach::Family { .. } if !procfs::is_running(pid) => {
                self.maps.forget_scan();
                return self.maps.harvest(pid).map(drop);
            }
            Reach::Family { .. } if is_recording && self.family.is_ancestor_of(pid) => {}
            Reach::Family { .. } => return self.maps.ignore(pid),
        }
        let member = self.family.add(pid, procfs::name(pid), None, 0);
        (member.facts_mut().late_attach, member.may_have_ended) = (true, true);
        self.join_or_note(pid, &procfs::regions(pid).unwrap_or_default());
        Ok(())
    }

    pub(super) fn apply_notice(&mut self, Notice { pid, time, change }: Notice) -> Result<()> {
        self.note_succession(pid, time, &change);
        let was_known = self.family.get(pid).is_some_and(|member| member.is_known());
        match (&change, &self.reach) {
            (Change::Forked { .. }, Reach::One(_)) => return Ok(()),
            (&Change::Forked { parent }, _) => {
                // The pid's last owner, if it was a member, ended unannounced.
                self.remove(pid, true)?;
                self.family.fork(pid, parent, time.saturating_sub(self.began), time);
                if let Some(member) = self.family.get(pid).filter(|_| self.mingled.remove(&pid)) {
                    member.facts_mut().reused_pid = true;
                }
                return Ok(());
            }
            (Change::Executed { .. }, Reach::Machine { by_program: true, .. }) if was_known => {
                self.remove(pid, true)?;
                self.family.add(pid, Vec::new(), None, time.saturating_sub(self.began));
            }
            (Change::Executed { .. }, Reach::Machine { .. }) if !self.family.has(pid) => {
                self.family.add(pid, Vec::new(), None, time.saturating_sub(self.began));
            }
            (Change::Mapped(region), Reach::Machine { .. })
                if !self.family.has(pid)
                    && (crate::discover::Role::of_region(region).is_some()
                        || self.catalog.of_region(pid, region, &mut self.reader).is_some()) =>
            {
                self.family.add(pid, procfs::name(pid), None, 0);
            }
            _ => {}
        }
        let Some(member) = self.family.get(pid) else { return Ok(()) };
        let (id, is_known) = (member.id, member.is_known());
        let event = match change {
            Change::ThreadEnded { .. } if member.threads == Some(1) => {
                return self.remove(pid, true);
            }
            Change::ThreadEnded { thread } => {
                member.threads = member.threads.map(|threads| threads - 1);
                if member.threads.is_none() {
                    (member.ending_until, member.may_have_ended) = (time + ENDING, true);
                }
                Some(Event::ThreadEnded(thread))
            }
            Change::ThreadStarted => {
                member.threads = member.threads.map(|threads| threads + 1);
                None
            }
            Change::Renamed { name } => {
                member.facts_mut().name = Raw::new(name);
                None
            }
            Change::Executed { name } => {
                member.exec(&name);
                if member.has_launched {
                    self.maps.renew_handles(pid)?;
                    member.renewed = clock::now();
                }
                is_known
                    .then(|| self.maps.launches(pid))
                    .transpose()?
                    .map(|launches| Event::Exec { launches })
            }
            Change::Mapped(region) => {
                if let Err(error) = self.mapped(pid, &region, time) {
                    self.note(format!("{error:#}"));
                }
                None
            }
            Change::Forked { .. } => None,
        };
        if self.family.get(pid).is_some_and(|member| member.is_known()) {
            self.describe(pid);
            event.into_iter().for_each(|event| self.journal.append(Entry::Event(id, event)));
        }
        Ok(())
    }

    fn note_succession(&mut self, pid: u32, time: u64, change: &Change) {
        let cause = match change {
            Change::Executed { .. } => Cause::Exec,
            Change::Forked { .. } => Cause::Fork,
            _ => return,
        };
        if let Reach::Machine { by_program: true, .. } = self.reach {
            self.successions.push(Succession { pid, time, cause });
        }
    }

    pub(super) fn remove(&mut self, pid: u32, exited: bool) -> Result<()> {
        if !self.family.has(pid) {
            return Ok(());
        }
        let last_fork = self.last_forks.get(&pid).copied();
        if let Some(member) = self.family.get(pid).filter(|it| last_fork > Some(it.facts().started))
        {
            member.facts_mut().reused_pid = true;
            self.mingled.insert(pid);
        }
        self.complete_identity(pid)?;
        let counters = self.maps.harvest(pid)?;
        self.post_counters(pid, counters);
        self.post_status(pid);
        if let Some(member) = self.family.remove(pid).filter(|member| member.is_known()) {
            self.journal.append(Entry::ProcessEnd { process: member.id, exited });
        }
        Ok(())
    }
}
