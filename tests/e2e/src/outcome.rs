//! The result of a command: its status, its output and its counters.

use std::fmt;
use std::process::ExitStatus;

use crate::Counters;

pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    pub simulator: Counters,
    pub agent: Counters,
}

impl Outcome {
    #[track_caller]
    pub fn assert_success(&self) -> &Self {
        assert!(self.status.success(), "{self}");
        self
    }

    /// `utpx-trace` ended with `status`, and one line that has both phrases.
    #[track_caller]
    pub fn assert_refused(&self, status: i32, phrases: [&str; 2]) {
        let Self { stdout, stderr, .. } = self;
        assert_eq!((self.status.code(), stdout.as_str()), (Some(status), ""), "{self}");
        assert!(stderr.starts_with("utpx-trace: ") && stderr.lines().count() == 1, "{self}");
        assert!(phrases.iter().all(|phrase| stderr.contains(phrase)), "{self}");
    }

    /// Whether the agent terminated the program, with an error message as the last line.
    pub fn was_stopped(&self) -> bool {
        let last = self.stderr.lines().next_back().unwrap_or_default();
        !self.status.success() && last.starts_with("utpx[") && last.contains("]: error: ")
    }

    /// The agent's warnings.
    pub fn warnings(&self) -> Vec<&str> {
        let own = self.stderr.lines().filter(|line| line.starts_with("utpx["));
        own.filter_map(|line| Some(line.split_once("]: warning: ")?.1)).collect()
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { status, stdout, stderr, simulator, agent } = self;
        write!(f, "{status}\nstdout:\n{stdout}\nstderr:\n{stderr}\n")?;
        write!(f, "simulator: {simulator}\nagent: {agent}")
    }
}
