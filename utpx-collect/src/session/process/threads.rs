//! Tells when a process may have exited. Perf reports only the exits of threads.

/// For how long after a thread's exit an uncounted process is checked at every tick. After that,
/// only the sweep checks it.
const EXIT_WINDOW: u64 = 200_000_000;

#[derive(Clone, Copy)]
pub struct Threads(State);

#[derive(Clone, Copy)]
enum State {
    /// Task events have reported every thread.
    Counted(u32),
    /// The count is unknown, and no thread has exited.
    Uncounted,
    /// The count is unknown, and may be zero. Until this time, the last exit counts as recent.
    MayHaveExited { recent_until: u64 },
}

impl Threads {
    pub fn single() -> Self {
        Self(State::Counted(1))
    }

    pub fn uncounted() -> Self {
        Self(State::Uncounted)
    }

    pub fn on_start(&mut self) {
        if let State::Counted(count) = &mut self.0 {
            *count += 1;
        }
    }

    /// Returns whether that was certainly the last thread.
    pub fn on_exit(&mut self, time: u64) -> bool {
        self.0 = match self.0 {
            State::Counted(1) => return true,
            State::Counted(count) => State::Counted(count - 1),
            _ => State::MayHaveExited { recent_until: time + EXIT_WINDOW },
        };
        false
    }

    /// Records that some of the process's task events may have been missed.
    pub fn lose_count(&mut self) {
        if !self.may_have_exited() {
            self.0 = State::MayHaveExited { recent_until: 0 };
        }
    }

    pub fn is_counted(self) -> bool {
        matches!(self.0, State::Counted(_))
    }

    pub fn may_have_exited(self) -> bool {
        matches!(self.0, State::MayHaveExited { .. })
    }

    pub fn may_have_just_exited(self, now: u64) -> bool {
        matches!(self.0, State::MayHaveExited { recent_until } if recent_until > now)
    }
}
