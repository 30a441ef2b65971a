//! Follows each GPU process from its first notice to its end, and brings its case to the judge.

use std::collections::HashMap;
use std::sync::Arc;

use utpx_collect::session::Session;
use utpx_linux::located::Located;
use utpx_linux::process::ProcessHandle;
use utpx_linux::procfs;
use utpx_linux::procfs::Variables;
use utpx_model::journal::{Aggregator, Listener};
use utpx_model::recorded::{Entry, ProcessId};
use utpx_model::report::ProcessReport;
use utpx_model::verdict::{Assessment, Verdict};

use super::doorman::Doorman;
use super::judge::{Judge, Moment};
use super::program::Candidate;

/// The processes that have loaded a GPU library as a program that they were not before.
#[derive(Default)]
pub struct Arrivals(pub Vec<ProcessId>);

impl Listener for Arrivals {
    fn on_entry(&mut self, entry: &Entry, aggregator: &Aggregator) {
        if let Entry::ProcessInfo(id, facts) = entry
            && aggregator.process(*id).is_none_or(|(known, _)| known.identity != facts.identity)
        {
            self.0.push(*id);
        }
    }
}

struct Case {
    target: ProcessHandle,
    candidate: Candidate,
    file: Arc<Located>,
    /// The verdict that has been acted on.
    settled: Option<Verdict>,
}

pub struct Steward {
    judge: Arc<Judge>,
    pub doorman: Option<Doorman>,
    cases: HashMap<ProcessId, Case>,
}

impl Steward {
    pub fn new(judge: Arc<Judge>) -> Self {
        Self { judge, doorman: None, cases: HashMap::new() }
    }

    pub fn receive(
        &mut self,
        id: ProcessId,
        pid: u32,
        has_agent: bool,
        session: &mut Session<Arrivals>,
    ) {
        self.cases.remove(&id);
        let Some(mut case) = Case::open(pid, session) else { return };
        // A remembered program that was not held at its start, such as a copy, is injected now,
        // which is often still before it allocates.
        if let Some(assessment) = self.judge.recalled(&case.candidate).filter(|_| !has_agent)
            && (self.judge.was_decided_at_start(&case.target) || self.act(&mut case, &assessment))
        {
            case.settled = Some(assessment.verdict);
        }
        self.cases.insert(id, case);
    }

    pub fn review(&mut self, process: &ProcessReport) {
        let Some(mut case) = self.cases.remove(&process.id) else { return };
        let assessment = &process.assessment;
        if process.agent_status.as_ref().is_some_and(|status| status.injected && status.stopped) {
            self.judge.ban(process.pid, &case.candidate.program, "the agent had to stop it");
        }
        let needs_agent = assessment.verdict.needs_agent();
        if needs_agent && case.settled != Some(assessment.verdict) && !process.agent {
            let is_settled = if process.exited {
                self.close(&case, assessment)
            } else {
                self.act(&mut case, assessment)
            };
            case.settled = is_settled.then_some(assessment.verdict);
            if case.candidate.program.is_recognisable() {
                self.judge.books().memory.remember(&case.candidate.program, assessment);
            }
        } else if process.exited
            && case.settled.is_none()
            && !process.agent
            && process.totals.all_managed().allocations != 0
        {
            self.judge.decide(&case.candidate, assessment, Moment::Ended);
        }
        if !process.exited {
            self.cases.insert(process.id, case);
        }
    }

    pub fn cases(&self) -> usize {
        self.cases.len()
    }

    /// Has the running processes judged again, under a new policy.
    pub fn reopen(&mut self) {
        self.cases.values_mut().for_each(|case| case.settled = None);
    }

    /// Returns whether the case was decided. If not, it comes up again in the next round.
    fn act(&mut self, case: &mut Case, assessment: &Assessment) -> bool {
        if self.judge.is_busy() || !case.refresh() {
            return false;
        }
        self.watch(case);
        if let Some((settings, warrant)) =
            self.judge.decide(&case.candidate, assessment, Moment::Running)
        {
            self.judge.inject(case.target, settings, warrant);
        }
        true
    }

    /// For a process that ended before its verdict was in.
    fn close(&mut self, case: &Case, assessment: &Assessment) -> bool {
        self.watch(case);
        self.judge.decide(&case.candidate, assessment, Moment::Ended);
        true
    }

    fn watch(&mut self, case: &Case) {
        if let Some(doorman) = &mut self.doorman {
            doorman.watch(&case.candidate.program, &case.file);
        }
    }
}

impl Case {
    /// Reads again what may have changed since the process came. Returns whether it is still the
    /// same program, and is not stopped.
    fn refresh(&mut self) -> bool {
        let pid = self.target.pid;
        let link = procfs::path(procfs::live_thread(pid), "exe");
        let is_same = Located::at(&link).is_ok_and(|it| it.key.id == self.file.key.id);
        is_same
            && self.candidate.refresh().is_some()
            && !procfs::is_stopped(pid)
            && self.target.has_pid()
    }

    /// `None` if the process is gone.
    fn open(pid: u32, session: &mut Session<Arrivals>) -> Option<Self> {
        let (target, thread) = (ProcessHandle::pin(pid)?, procfs::live_thread(pid));
        let link = procfs::path(thread, "exe");
        let (file, arguments, variables) =
            (Located::at(&link).ok()?, procfs::command(thread), Variables::of(thread)?);
        let arguments: Vec<_> = arguments.iter().map(Vec::as_slice).collect();
        let mut candidate = Candidate::read(pid, &link, String::new(), &arguments, &variables)?;
        // It may have become another program since the notice, and the verdict will not be that one's.
        session.may_have_gpu_code(pid, &procfs::regions(pid).ok()?).then_some(())?;
        // Asked for last: the process may not outlive the question.
        candidate.program.key.build_id = session.reader().build_id(&file)?;
        Some(Self { target, candidate, file: Arc::new(file), settled: None })
    }
}
