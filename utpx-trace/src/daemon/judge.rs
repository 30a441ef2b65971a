//! Decides whether a process gets the agent, and acts on it. Any thread may ask.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use utpx_collect::session::Succession;
use utpx_inject::{Outcome, Settings};
use utpx_linux::process::{Pidfd, ProcessHandle};
use utpx_model::recorded::Topology;
use utpx_model::verdict::{Assessment, Placement, Platform, Verdict};

use super::exits::{Ending, Exits};
use super::log::{Action, Decision, Log};
use super::memory::Memory;
use super::policy::Policy;
use super::program::{Candidate, OPT_OUT, Program};

/// Injections into running processes at one time.
const MAX_AT_ONCE: usize = 16;
/// The agent can break a program without a signal, as by a child's crash or a GPU's error.
const MAX_FAILURES: u32 = 3;
const MAX_STARTED: usize = 1024;

pub struct Judge {
    pub log: Log,
    pub is_dry: bool,
    topology: Option<Topology>,
    books: Mutex<Books>,
    /// Each injection under way holds a clone.
    under_way: Arc<()>,
}

pub struct Books {
    pub policy: Policy,
    pub memory: Memory,
    /// Each with the failures that its program had when it got the agent.
    exits: Exits<(Program, u32)>,
    /// The latest processes whose case was decided at their start.
    started: VecDeque<ProcessHandle>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    Start,
    Running,
    /// The verdict came only with the process's end.
    Ended,
}

/// Leave to inject, with its grounds.
pub struct Warrant {
    pid: u32,
    program: Program,
    moment: Moment,
    reason: String,
    evidence: Vec<String>,
}

impl Judge {
    pub fn new(policy: Policy, memory: Memory, log: Log, is_dry: bool) -> Self {
        let (exits, state) = Exits::new();
        if let Err(error) = state {
            log.note(&format!(
                "crashes under the agent cannot be seen ({error}), so a program that crashes is injected \
                 again; use Linux 6.15, or the host's pid and network namespaces with CAP_NET_ADMIN"
            ));
        }
        let books = Mutex::new(Books { policy, memory, exits, started: VecDeque::new() });
        Self {
            log,
            is_dry,
            topology: utpx_collect::discover::kfd::topology().ok(),
            books,
            under_way: Arc::default(),
        }
    }

    pub fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// By what an earlier run showed. `None`, and nothing logged, if there was none.
    pub fn recalled(&self, candidate: &Candidate) -> Option<Assessment> {
        let record = self.books().memory.recall(&candidate.program.key)?;
        let evidence =
            record.evidence.iter().map(|line| format!("an earlier run: {line}")).collect();
        candidate.program.is_recognisable().then_some(Assessment {
            verdict: record.verdict,
            evidence,
            command: None,
        })
    }

    pub fn note_start(&self, target: ProcessHandle) {
        let started = &mut self.books().started;
        started.push_front(target);
        started.truncate(MAX_STARTED);
    }

    pub fn was_decided_at_start(&self, target: &ProcessHandle) -> bool {
        self.books().started.contains(target)
    }

    /// Logs the decision unless it is to inject, which [`Self::conclude`] logs with its outcome.
    pub fn decide(
        &self,
        candidate: &Candidate,
        assessment: &Assessment,
        moment: Moment,
    ) -> Option<(Settings, Warrant)> {
        let Candidate { pid, program, .. } = candidate;
        let evidence = &assessment.evidence;
        // Its last run may have crashed only just now.
        self.look_for_crashes();
        let (action, reason) = match self.weigh(candidate, assessment.verdict, moment) {
            Err(reason) => (Action::Leave, reason),
            Ok((_, reason)) if self.is_dry => (Action::WouldInject, reason),
            Ok((settings, reason)) => {
                let (program, evidence) = (program.clone(), evidence.clone());
                return Some((settings, Warrant { pid: *pid, program, moment, reason, evidence }));
            }
        };
        self.log.decision(&Decision { action, pid: *pid, program, reason: &reason, evidence });
        None
    }

    /// Returns at once.
    pub fn inject(self: &Arc<Self>, target: ProcessHandle, settings: Settings, warrant: Warrant) {
        let process = target.pidfd();
        let (judge, ticket) = (self.clone(), self.under_way.clone());
        let spawned = thread::Builder::new().spawn(move || {
            match utpx_inject::into_running(&target, crate::agent::image, &settings) {
                Ok(Outcome::AlreadyThere) => {}
                outcome => judge.conclude(warrant, process, outcome.map(drop)),
            }
            drop(ticket);
        });
        if let Err(error) = spawned {
            self.log.note(&format!(
                "cannot start a thread to inject pid {}: {error}; raise the limit on threads",
                target.pid
            ));
        }
    }

    pub fn is_busy(&self) -> bool {
        Arc::strong_count(&self.under_way) > MAX_AT_ONCE
    }

    pub fn is_injecting(&self) -> bool {
        Arc::strong_count(&self.under_way) > 1
    }

    /// From here on the process's crash is the agent's, unless it was left untouched.
    pub fn conclude(
        &self,
        warrant: Warrant,
        process: Option<Pidfd>,
        outcome: Result<(), utpx_inject::Error>,
    ) {
        let Warrant { pid, program, moment, reason, evidence } = warrant;
        let (action, reason) = match (&outcome, moment) {
            (Ok(()), Moment::Start) => (Action::InjectedAtStart, reason),
            (Ok(()), _) => (Action::Injected, reason + "; a restart will do better"),
            (Err(error), _) => (Action::NotInjected, format!("{reason}, but: {error}")),
        };
        self.log.decision(&Decision {
            action,
            pid,
            program: &program,
            reason: &reason,
            evidence: &evidence,
        });
        if let Some(process) =
            process.filter(|_| !matches!(outcome, Err(utpx_inject::Error::Refused(_))))
        {
            let mut books = self.books();
            let failures = books.memory.recall(&program.key).map_or(0, |record| record.failures);
            books.exits.watch(process, (program, failures));
        }
    }

    /// After an exec, a process's crash is another program's.
    pub fn note_successions(&self, successions: Vec<Succession>) {
        let exits = &mut self.books().exits;
        successions.into_iter().for_each(|it| exits.note_succession(it));
    }

    pub fn look_for_crashes(&self) {
        let endings = self.books().exits.endings();
        for (pid, (program, earlier_failures), ending) in endings {
            // The ranks of one run all start from the same count, and so fail once.
            let failures = earlier_failures + 1;
            match ending {
                Ending::Crashed(signal) => self.ban(pid, &program, &format!("it died of {signal}")),
                Ending::Failed(status) if failures >= MAX_FAILURES => {
                    self.ban(
                        pid,
                        &program,
                        &format!("{failures} runs in a row failed, the last with status {status}"),
                    );
                }
                Ending::Failed(_) => self.books().memory.set_failures(&program.key, failures),
                Ending::Succeeded => self.books().memory.set_failures(&program.key, 0),
                Ending::Killed => {}
            }
        }
    }

    pub fn ban(&self, pid: u32, program: &Program, how: &str) {
        if self.books().memory.note_crash(program, how) {
            let (reason, evidence) =
                ("it is not injected again", &[format!("under the agent, {how}")]);
            self.log.decision(&Decision { action: Action::Ban, pid, program, reason, evidence });
        }
    }

    /// The settings and the rule; or else why not.
    fn weigh(
        &self,
        candidate: &Candidate,
        verdict: Verdict,
        moment: Moment,
    ) -> Result<(Settings, String), String> {
        let mut books = self.books();
        if let Some(how) =
            books.memory.recall(&candidate.program.key).and_then(|record| record.crash)
        {
            return Err(format!("under the agent, {how}"));
        }
        let because = format!("the verdict is {}", verdict.name());
        if !verdict.needs_agent() {
            return Err(because);
        }
        let rule = books.policy.rule_for(&candidate.program, &candidate.cgroup);
        let rule = rule.ok_or_else(|| format!("{because}, but no rule allows an injection"))?;
        let environment = Some(&candidate.environment);
        let placement = self
            .topology
            .as_ref()
            .and_then(|it| Platform { topology: Ok(it), environment }.placement().ok());
        let obstacle = match placement {
            _ if !rule.injects => format!("{} only observes", rule.title()),
            _ if !rule.verdicts.contains(&verdict) => format!("{} is not for that", rule.title()),
            _ if moment == Moment::Ended => {
                format!("it has ended; {} is for its next start", rule.title())
            }
            _ if moment == Moment::Running && !rule.running => {
                format!("{} waits for its next start", rule.title())
            }
            _ if candidate.opts_out => {
                format!("it opts out with {OPT_OUT}, or has overwritten that")
            }
            Some((Placement::Migrates | Placement::Shared, why)) if verdict == Verdict::Mirror => {
                format!("this time {why}")
            }
            _ => {
                return Ok((
                    rule.settings(verdict),
                    format!("{because}, and {} allows it", rule.title()),
                ));
            }
        };
        Err(format!("{because}, but {obstacle}"))
    }
}
