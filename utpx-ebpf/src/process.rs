//! The calling process and its counters.

use crate::event::{Count, Header, Key, Process, UnattributedCalls};
use crate::maps::{AtomicField, CONFIG, COUNTS, MapValue, PROCESSES, UNATTRIBUTED, field};
use crate::{log, sys};

pub struct Caller {
    pid: u32,
    /// In the tracer's pid namespace.
    pub thread: u32,
    state: MapValue<Process>,
}

impl Caller {
    /// `None` when the call is not to be recorded. If it should be and cannot be, `weight` is
    /// added to the unattributed calls: 1 at the entry and 0 at the return, so that it counts once.
    #[inline(always)]
    pub fn current(weight: u64) -> Option<Self> {
        let config = CONFIG.get(0).filter(|config| config.enabled != 0)?;
        let is_wanted = || config.cgroup == 0 || sys::is_under_cgroup(config.cgroup);
        let Some((pid, thread)) = sys::ids(config) else {
            if is_wanted() {
                field!(UnattributedCalls, MapValue::only_entry(&UNATTRIBUTED)?, foreign)
                    .add(weight);
                log::foreign_caller();
            }
            return None;
        };
        let state = match MapValue::find(&PROCESSES, &pid) {
            None if !is_wanted() || (config.wanted_pid != 0 && config.wanted_pid != pid) => {
                return None;
            }
            None => {
                let (cgroup, user) = (sys::cgroup(), sys::user().into());
                MapValue::insert(&PROCESSES, &pid, Process { cgroup, user, ..Process::default() })
            }
            known => known,
        };
        let Some(state) = state else {
            field!(UnattributedCalls, MapValue::only_entry(&UNATTRIBUTED)?, overflow).add(weight);
            log::processes_full();
            return None;
        };
        (field!(Process, state, ignored).get() == 0).then_some(Self { pid, thread, state })
    }

    /// `None` unless the process has made a call that was recorded.
    #[inline(always)]
    pub fn known() -> Option<Self> {
        let (pid, thread) = sys::ids(CONFIG.get(0).filter(|config| config.enabled != 0)?)?;
        let state = MapValue::find(&PROCESSES, &pid)?;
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
        let Some(count) = MapValue::entry(&COUNTS, &Key { symbol, ..self.key(outcome) }) else {
            log::counts_full(symbol);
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
    pub fn generation(&self) -> AtomicField {
        field!(Process, self.state, generation)
    }

    #[inline(always)]
    pub fn launches(&self) -> AtomicField {
        field!(Process, self.state, launches)
    }

    #[inline(always)]
    pub fn stack_switches(&self) -> AtomicField {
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
