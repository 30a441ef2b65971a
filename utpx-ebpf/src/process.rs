//! The calling process and its counters.

use crate::event::{Count, Header, Key, Process, Strays};
use crate::maps::{CONFIG, COUNTS, PROCESSES, STRAYS, Shared, Word, field};
use crate::sys;

pub struct Caller {
    pid: u32,
    /// As the tracer numbers it.
    pub thread: u32,
    state: Shared<Process>,
}

impl Caller {
    /// `None` when the call is not to be recorded. One that should be and cannot be is added to
    /// the strays `weight` times, so that its two probes can count it once.
    #[inline(always)]
    pub fn current(weight: u64) -> Option<Self> {
        let config = CONFIG.get(0).filter(|config| config.enabled != 0)?;
        let is_wanted = || config.cgroup == 0 || sys::is_under_cgroup(config.cgroup);
        let Some((pid, thread)) = sys::ids(config) else {
            if is_wanted() {
                field!(Strays, Shared::only_entry(&STRAYS)?, foreign).add(weight);
            }
            return None;
        };
        let state = match Shared::find(&PROCESSES, &pid) {
            None if !is_wanted() || (config.wanted_pid != 0 && config.wanted_pid != pid) => {
                return None;
            }
            None => {
                let (cgroup, user) = (sys::cgroup(), sys::user().into());
                Shared::insert(&PROCESSES, &pid, Process { cgroup, user, ..Process::default() })
            }
            known => known,
        };
        let Some(state) = state else {
            field!(Strays, Shared::only_entry(&STRAYS)?, overflow).add(weight);
            return None;
        };
        (field!(Process, state, ignored).get() == 0).then_some(Self { pid, thread, state })
    }

    /// `None` unless the process has made a call that was recorded.
    #[inline(always)]
    pub fn known() -> Option<Self> {
        let (pid, thread) = sys::ids(CONFIG.get(0).filter(|config| config.enabled != 0)?)?;
        let state = Shared::find(&PROCESSES, &pid)?;
        (field!(Process, state, ignored).get() == 0).then_some(Self { pid, thread, state })
    }

    #[inline(always)]
    pub fn key(&self, item: u64) -> Key {
        Key { pid: self.pid, symbol: 0, item }
    }

    #[inline(always)]
    pub fn header(&self, kind: u32) -> Header {
        Header { kind, pid: self.pid, time: sys::now(), generation: self.generation().get() }
    }

    #[inline(always)]
    pub fn count(&self, symbol: u32, outcome: u64, bytes: u64, nanoseconds: u64) {
        let Some(count) = Shared::entry(&COUNTS, &Key { symbol, ..self.key(outcome) }) else {
            return self.lose_update();
        };
        field!(Count, count, calls).add(1);
        if bytes != 0 {
            field!(Count, count, bytes).add(bytes);
        }
        if outcome != Key::ENTERED {
            field!(Count, count, nanoseconds).add(nanoseconds);
        }
    }

    #[inline(always)]
    pub fn generation(&self) -> Word {
        field!(Process, self.state, generation)
    }

    #[inline(always)]
    pub fn launches(&self) -> Word {
        field!(Process, self.state, launches)
    }

    #[inline(always)]
    pub fn stack_switches(&self) -> Word {
        field!(Process, self.state, stack_switches)
    }

    #[inline(always)]
    pub fn lose_return(&self) {
        field!(Process, self.state, lost.returns).add(1);
    }

    #[inline(always)]
    pub fn lose_event(&self) {
        field!(Process, self.state, lost.events).add(1);
    }

    #[inline(always)]
    pub fn lose_call(&self) {
        field!(Process, self.state, lost.calls).add(1);
    }

    #[inline(always)]
    pub fn lose_stack(&self) {
        field!(Process, self.state, lost.stacks).add(1);
    }

    #[inline(always)]
    pub fn lose_update(&self) {
        field!(Process, self.state, lost.updates).add(1);
    }

    #[inline(always)]
    pub fn lose_operands(&self) {
        field!(Process, self.state, lost.operands).add(1);
    }
}
