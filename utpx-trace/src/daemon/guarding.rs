//! Which policy is in force, and whether starts are watched: only while a rule may inject, and
//! there are descriptors to spare.

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit};

use super::doorman::Doorman;
use super::{Daemon, wait_while};

/// Besides four for each GPU process: for the probes, and for a burst of starts.
const SPARE_DESCRIPTORS: u64 = 1500;

impl Daemon<'_> {
    pub(super) fn reload(&mut self) {
        let reloaded = self.args.read_policy().and_then(|policy| {
            let summary = policy.summary();
            let old = std::mem::replace(&mut self.judge.books().policy, policy);
            self.guard_starts().inspect_err(|_| self.judge.books().policy = old)?;
            self.steward.reopen();
            Ok(summary)
        });
        self.is_policy_current = reloaded.is_ok();
        self.judge.log.note(&match reloaded {
            Ok(summary) => format!("reloaded the policy; {summary}"),
            Err(error) => format!("the old policy stays in force: {error:#}"),
        });
    }

    /// Files stay watched across a reload, so that no start slips through meanwhile.
    pub(super) fn guard_starts(&mut self) -> Result<()> {
        let is_needed = !self.judge.is_dry && self.judge.books().policy.injects();
        if !is_needed || self.is_short_of_descriptors {
            self.steward.doorman = None;
        } else if self.steward.doorman.is_none() {
            self.steward.doorman = Some(Doorman::new(&self.judge, self.cgroup.clone())?);
        }
        let watching = self.steward.doorman.as_ref().and_then(Doorman::watch_remembered);
        wait_while(|| watching.as_ref().is_some_and(|thread| !thread.is_finished()));
        Ok(())
    }

    /// The kernel fails a watched program's start if it cannot give the daemon a descriptor for it.
    pub(super) fn mind_descriptors(&mut self) {
        let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
        let slack = SPARE_DESCRIPTORS * if self.is_short_of_descriptors { 2 } else { 1 };
        let is_short = 4 * self.steward.cases() as u64 + slack > limit;
        if std::mem::replace(&mut self.is_short_of_descriptors, is_short) != is_short {
            if is_short {
                self.judge.log.note(
                    "descriptors are short, so no start is watched for now; raise `ulimit -Hn`",
                );
            }
            if let Err(error) = self.guard_starts() {
                self.judge.log.note(&format!("{error:#}"));
            }
        }
    }
}
