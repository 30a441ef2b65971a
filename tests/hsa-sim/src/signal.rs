//! Signals: integers that the host and the GPU wait on, and the handlers that watch them.
//!
//! A handle is a reference to a signal, and signals are never freed, so no handle can dangle. As in
//! ROCr, one thread runs all handlers: while a program's callback runs, no other handler does.

use std::sync::{Condvar, LazyLock, Mutex, MutexGuard};
use std::time::Duration;

use gpu_sim::lock;

use crate::abi::{In, Out, UserData};
use crate::agent::Agent;
use crate::status::Status;
use crate::system::now;
use crate::worker::Worker;

#[derive(Default)]
pub struct Signal {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    value: i64,
    /// When the work that last completed this signal started and ended.
    times: [u64; 2],
    handlers: Vec<Handler>,
}

/// `hsa_signal_condition_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Condition(pub u32);

impl Condition {
    pub fn holds(self, value: i64, operand: i64) -> bool {
        [value == operand, value != operand, value < operand, value >= operand][self.0 as usize]
    }
}

/// Returns whether it wants to be called again.
type Callback = extern "C" fn(i64, UserData) -> bool;

struct Handler {
    signal: &'static Signal,
    condition: Condition,
    operand: i64,
    callback: Callback,
    data: UserData,
}

/// Handlers whose condition has been met, each with the value that met it.
static DUE: LazyLock<&Worker<(Handler, i64)>> = LazyLock::new(|| {
    Worker::start(|(handler, value): (Handler, i64)| {
        if (handler.callback)(value, handler.data) {
            handler.signal.change(|state| state.handlers.push(handler));
        }
    })
});

impl Signal {
    pub fn new(value: i64) -> &'static Self {
        let state = Mutex::new(State { value, ..State::default() });
        Box::leak(Box::new(Self { state, changed: Condvar::new() }))
    }

    fn change(&self, edit: impl FnOnce(&mut State)) {
        let state = &mut *lock(&self.state);
        edit(state);
        let value = state.value;
        for handler in state.handlers.extract_if(.., |h| h.condition.holds(value, h.operand)) {
            DUE.push((handler, value));
        }
        self.changed.notify_all();
    }

    /// Marks the end of work that began at the time `started`.
    pub fn complete(&self, started: u64) {
        self.change(|state| {
            state.times = [started, now()];
            state.value -= 1;
        });
    }

    /// `satisfied` is called at once, and again after each store.
    pub fn wait_until(&self, satisfied: impl Fn(i64) -> bool) {
        drop(self.wait_at_most(Duration::MAX, satisfied));
    }

    fn wait_at_most(
        &self,
        limit: Duration,
        satisfied: impl Fn(i64) -> bool,
    ) -> MutexGuard<'_, State> {
        let waited =
            self.changed.wait_timeout_while(lock(&self.state), limit, |s| !satisfied(s.value));
        waited.expect("a panic ends the process").0
    }
}

pub extern "C" fn create(value: i64, _count: u32, _users: In<Agent>, out: Out<&Signal>) -> Status {
    out.set(Signal::new(value))
}

pub extern "C" fn create_with_attributes(
    value: i64,
    count: u32,
    users: In<Agent>,
    _attributes: u64,
    out: Out<&Signal>,
) -> Status {
    create(value, count, users, out)
}

pub extern "C" fn destroy(signal: &Signal) -> Status {
    lock(&signal.state).handlers.clear();
    Ok(())
}

pub extern "C" fn load(signal: &Signal) -> i64 {
    lock(&signal.state).value
}

pub extern "C" fn store(signal: &Signal, value: i64) {
    signal.change(|state| state.value = value);
}

pub extern "C" fn add(signal: &Signal, amount: i64) {
    signal.change(|state| state.value += amount);
}

pub extern "C" fn subtract(signal: &Signal, amount: i64) {
    add(signal, -amount);
}

pub extern "C" fn wait(signal: &Signal, condition: Condition, operand: i64, ticks: u64) -> i64 {
    signal.wait_at_most(Duration::from_nanos(ticks), |value| condition.holds(value, operand)).value
}

pub extern "C" fn watch(
    signal: &'static Signal,
    condition: Condition,
    operand: i64,
    callback: Callback,
    data: UserData,
) -> Status {
    let handler = Handler { signal, condition, operand, callback, data };
    signal.change(|state| state.handlers.push(handler));
    Ok(())
}

pub extern "C" fn copy_times(signal: &Signal, out: Out<[u64; 2]>) -> Status {
    let times = lock(&signal.state).times;
    out.set(times)
}

pub extern "C" fn dispatch_times(_agent: Agent, signal: &Signal, out: Out<[u64; 2]>) -> Status {
    copy_times(signal, out)
}
