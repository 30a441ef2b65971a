//! Events, on which the runtime sleeps until the GPU raises an interrupt.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use gpu_sim::lock;
use nix::errno::Errno;

use crate::ioctl::{EventData, Result};

const SIGNAL: u32 = 0;
/// A signal event's id is its slot in a page of this many. The others' ids follow.
const SLOTS: u32 = 4096;

struct Event {
    resets_itself: bool,
    is_set: bool,
    /// Grows each time that it is set, so that no waiter misses that.
    age: u64,
}

static EVENTS: Mutex<BTreeMap<u32, Event>> = Mutex::new(BTreeMap::new());
static CHANGED: Condvar = Condvar::new();

pub fn create(kind: u32, resets_itself: bool) -> Result<u32> {
    let mut events = lock(&EVENTS);
    let mut ids = if kind == SIGNAL { 1..SLOTS } else { SLOTS..u32::MAX };
    let next = events.range(ids.clone()).next_back().map_or(ids.start, |(id, _)| id + 1);
    let id = Some(next).filter(|id| ids.contains(id));
    let id = id.or_else(|| ids.find(|id| !events.contains_key(id))).ok_or(Errno::ENOSPC)?;
    events.insert(id, Event { resets_itself, is_set: false, age: 1 });
    Ok(id)
}

pub fn destroy(id: u32) -> Result {
    lock(&EVENTS).remove(&id).map(|_| CHANGED.notify_all()).ok_or(Errno::EINVAL)
}

pub fn set(id: u32) -> Result {
    lock(&EVENTS).get_mut(&id).map(Event::set).ok_or(Errno::EINVAL)
}

pub fn reset(id: u32) -> Result {
    lock(&EVENTS).get_mut(&id).map(|event| event.is_set = false).ok_or(Errno::EINVAL)
}

/// An interrupt that names no event wakes every waiter, which then looks at its signal.
pub fn interrupt(id: u32) {
    if id >= SLOTS || set(id).is_err() {
        lock(&EVENTS).range_mut(..SLOTS).for_each(|(_, event)| event.set());
    }
}

impl Event {
    fn set(&mut self) {
        (self.is_set, self.age) = (true, self.age + 1);
        CHANGED.notify_all();
    }
}

/// Returns whether the events were set in time.
pub fn wait(list: &mut [EventData], for_all: bool, limit: Duration) -> Result<bool> {
    let events = lock(&EVENTS);
    let seen = |data: &EventData| {
        let event = events.get(&data.id).ok_or(Errno::EINVAL)?;
        let last_age =
            if data.id < SLOTS && data.last_age != 0 { data.last_age } else { event.age };
        Ok(if event.is_set { 0 } else { last_age })
    };
    let ages = list.iter().map(seen).collect::<Result<Vec<_>>>()?;
    let is_over = |events: &BTreeMap<u32, Event>| {
        let is_new =
            |(data, age): (&EventData, &u64)| events.get(&data.id).is_none_or(|it| it.age != *age);
        let mut all = list.iter().zip(&ages).map(is_new);
        if for_all { all.all(|is_new| is_new) } else { all.any(|is_new| is_new) }
    };
    let waited = CHANGED.wait_timeout_while(events, limit, |events| !is_over(events));
    let (mut events, timeout) = waited.expect("a panic ends the process");
    for data in list {
        let event = events.get_mut(&data.id).ok_or(Errno::EIO)?;
        event.is_set &= timeout.timed_out() || !event.resets_itself;
        if data.id < SLOTS && data.last_age != 0 && !timeout.timed_out() {
            data.last_age = event.age;
        }
    }
    Ok(!timeout.timed_out())
}
