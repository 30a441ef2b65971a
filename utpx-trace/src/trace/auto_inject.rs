//! `--pid PID --inject`: injects the traced process once its verdict calls for it.

use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use utpx_inject::{Outcome, Settings};
use utpx_linux::process::ProcessHandle;
use utpx_linux::procfs::Variables;
use utpx_model::report::Report;

use super::TraceArgs;
use super::notice::Notice;
use crate::agent::{self, AgentFile};
use crate::daemon::{OPT_OUT, opts_out, settings_for};

pub struct AutoInjector {
    target: ProcessHandle,
    settings: Settings,
    is_dry_run: bool,
    state: State,
}

enum State {
    Waiting,
    /// On another thread, so that the trace continues.
    Injecting(JoinHandle<Result<Outcome, utpx_inject::Error>>),
    Done,
}

impl AutoInjector {
    pub fn prepare(pid: u32, args: &TraceArgs) -> Result<Self> {
        let settings = args.settings.check()?;
        AgentFile::find()?;
        let target = ProcessHandle::pin(pid).with_context(|| format!("pid {pid} has ended"))?;
        Ok(Self { target, settings, is_dry_run: args.dry_run, state: State::Waiting })
    }

    /// Starts the injection if the latest report calls for it, or collects its outcome.
    pub fn poll(&mut self, report: &Report) -> Option<Notice> {
        let pid = self.target.pid;
        match &self.state {
            State::Injecting(thread) if thread.is_finished() => return self.finish(),
            State::Waiting => {}
            _ => return None,
        }
        let process = report.processes.iter().find(|it| !it.exited && !it.agent)?;
        let verdict = Some(process.assessment.verdict).filter(|it| it.needs_agent())?;
        let evidence: String =
            process.assessment.evidence.iter().map(|line| format!(" [{line}]")).collect();
        self.state = State::Done;
        let action = if Variables::of(pid).is_none_or(|variables| opts_out(&variables)) {
            format!("skipping pid {pid}, which opts out with {OPT_OUT}")
        } else if process.assessment.needs_restart {
            format!("skipping pid {pid}, which must be restarted with `utpx-trace run`")
        } else if self.is_dry_run {
            format!("would inject pid {pid}")
        } else {
            let (target, settings) = (self.target, settings_for(verdict, self.settings.clone()));
            self.state = State::Injecting(thread::spawn(move || {
                utpx_inject::into_running(&target, agent::image, &settings)
            }));
            format!("injecting pid {pid}")
        };
        Some(Notice::info(format!("{action}: the verdict is {}{evidence}", verdict.name())))
    }

    /// Waits for an injection that is under way, and returns its outcome.
    pub fn finish(&mut self) -> Option<Notice> {
        let pid = self.target.pid;
        match std::mem::replace(&mut self.state, State::Done) {
            State::Waiting => Some(Notice::info(format!(
                "pid {pid} was not injected: no verdict called for it; `utpx-trace inject` needs none"
            ))),
            State::Injecting(thread) => Some(match thread.join().ok()? {
                Ok(Outcome::Injected) => Notice::info(format!(
                    "injected pid {pid}; earlier allocations stay native, so a restart would do better"
                )),
                Ok(Outcome::AlreadyThere) => {
                    Notice::info(format!("pid {pid} has the agent already"))
                }
                Err(error) => Notice::failure(format!("injecting pid {pid}: {error}")),
            }),
            State::Done => None,
        }
    }
}
