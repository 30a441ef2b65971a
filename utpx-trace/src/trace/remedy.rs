//! `--pid PID --inject`: injects the traced process once its verdict calls for it.

use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use utpx_inject::{Outcome, Settings};
use utpx_linux::process::ProcessHandle;
use utpx_linux::procfs::Variables;
use utpx_model::report::Report;

use super::TraceArgs;
use crate::agent::AgentFile;
use crate::daemon::{OPT_OUT, opts_out, settings_for};

pub struct Remedy {
    target: ProcessHandle,
    settings: Settings,
    is_dry: bool,
    state: State,
}

enum State {
    Waiting,
    /// The trace goes on meanwhile.
    Injecting(JoinHandle<Result<Outcome, utpx_inject::Error>>),
    Done,
}

impl Remedy {
    pub fn prepare(pid: u32, args: &TraceArgs) -> Result<Self> {
        let settings = args.settings.check()?;
        AgentFile::find()?;
        let target = ProcessHandle::pin(pid).with_context(|| format!("pid {pid} has ended"))?;
        Ok(Self { target, settings, is_dry: args.dry_run, state: State::Waiting })
    }

    /// Returns what the user should be told, and whether it is of a failure.
    pub fn consider(&mut self, report: &Report) -> Option<(String, bool)> {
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
            format!("leaving pid {pid}, which opts out with {OPT_OUT}")
        } else if self.is_dry {
            format!("would inject pid {pid}")
        } else {
            let (target, settings) = (self.target, settings_for(verdict, self.settings.clone()));
            self.state = State::Injecting(thread::spawn(move || {
                utpx_inject::into_running(&target, crate::agent::image, &settings)
            }));
            format!("injecting pid {pid}")
        };
        Some((format!("{action}: the verdict is {}{evidence}", verdict.name()), false))
    }

    /// The last word.
    pub fn finish(&mut self) -> Option<(String, bool)> {
        let pid = self.target.pid;
        match std::mem::replace(&mut self.state, State::Done) {
            State::Waiting => {
                let note = format!(
                    "pid {pid} was not injected: no verdict called for it; `utpx-trace inject` needs none"
                );
                Some((note, false))
            }
            State::Injecting(thread) => Some(match thread.join().ok()? {
                Ok(Outcome::Injected) => (
                    format!(
                        "injected pid {pid}; earlier allocations stay native, so a restart would do better"
                    ),
                    false,
                ),
                Ok(Outcome::AlreadyThere) => (format!("pid {pid} has the agent already"), false),
                Err(error) => (format!("injecting pid {pid}: {error}"), true),
            }),
            State::Done => None,
        }
    }
}
