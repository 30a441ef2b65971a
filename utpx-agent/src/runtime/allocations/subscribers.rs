//! The C API's subscribers, and which of them has been notified of which allocation.
//!
//! Callbacks run with no lock held, so they may allocate, free and subscribe. Each published
//! allocation lists the subscribers that were notified of it: they are not notified again, and only
//! they are notified when it is freed. That keeps a replay exact while other threads continue.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use super::Allocation;
use crate::sys;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Allocated,
    Freeing,
}

pub type Callback = Arc<dyn Fn(Event, &Allocation) + Send + Sync>;

pub struct Subscribers {
    state: Mutex<State>,
    delivered: Condvar,
}

struct State {
    callbacks: BTreeMap<u64, Callback>,
    /// The id of each published allocation, and the subscribers that were notified of it.
    published: BTreeMap<u64, Vec<u64>>,
    deliveries: Vec<Delivery>,
}

/// A callback that is running.
#[derive(Clone, Copy, PartialEq)]
struct Delivery {
    thread: u32,
    subscriber: u64,
    allocation: u64,
}

type Guard<'a> = MutexGuard<'a, State>;

impl Subscribers {
    pub const fn new() -> Subscribers {
        let state = State {
            callbacks: BTreeMap::new(),
            published: BTreeMap::new(),
            deliveries: Vec::new(),
        };
        Subscribers { state: Mutex::new(state), delivered: Condvar::new() }
    }

    pub fn is_published(&self, allocation: &Allocation) -> bool {
        self.lock().published.contains_key(&allocation.id)
    }

    pub fn publish(&self, allocation: &Allocation) {
        let mut state = self.lock();
        state.published.insert(allocation.id, Vec::new());
        for subscriber in state.callbacks.keys().copied().collect::<Vec<_>>() {
            state = self.notify_once(state, subscriber, allocation);
        }
    }

    /// Sends [`Event::Freeing`]. Returns false if it was not published, as when another thread has
    /// withdrawn it first.
    pub fn withdraw(&self, allocation: &Allocation) -> bool {
        let mut state = self.lock();
        let Some(notified) = state.published.remove(&allocation.id) else { return false };
        state = self.wait_for(state, |delivery| delivery.allocation == allocation.id);
        for subscriber in notified {
            state = self.deliver(state, subscriber, Event::Freeing, allocation);
        }
        true
    }

    /// Replays those of the `existing` allocations that are published. They are listed once the
    /// callback is in place, so none is missed.
    pub fn add(&self, id: u64, callback: Callback, existing: impl FnOnce() -> Vec<Allocation>) {
        self.lock().callbacks.insert(id, callback);
        let existing = existing();
        let mut state = self.lock();
        for allocation in &existing {
            state = self.notify_once(state, id, allocation);
        }
    }

    /// Returns whether there was such a subscriber.
    pub fn remove(&self, id: u64) -> bool {
        let mut state = self.lock();
        let existed = state.callbacks.remove(&id).is_some();
        state.published.values_mut().for_each(|notified| notified.retain(|other| *other != id));
        // Two callbacks that each waited for the other would deadlock.
        let thread = sys::thread_id();
        if state.deliveries.iter().all(|delivery| delivery.thread != thread) {
            drop(self.wait_for(state, |delivery| delivery.subscriber == id));
        }
        existed
    }

    /// Sends [`Event::Allocated`], unless the subscriber has had it or the allocation is withdrawn.
    fn notify_once<'a>(
        &'a self,
        mut state: Guard<'a>,
        subscriber: u64,
        allocation: &Allocation,
    ) -> Guard<'a> {
        match state.published.get_mut(&allocation.id) {
            Some(notified) if !notified.contains(&subscriber) => notified.push(subscriber),
            _ => return state,
        }
        self.deliver(state, subscriber, Event::Allocated, allocation)
    }

    /// Releases the lock while the callback runs.
    fn deliver<'a>(
        &'a self,
        mut state: Guard<'a>,
        subscriber: u64,
        event: Event,
        allocation: &Allocation,
    ) -> Guard<'a> {
        let Some(callback) = state.callbacks.get(&subscriber).cloned() else { return state };
        let delivery = Delivery { thread: sys::thread_id(), subscriber, allocation: allocation.id };
        state.deliveries.push(delivery);
        drop(state);
        callback(event, allocation);
        let mut state = self.lock();
        let index = state.deliveries.iter().position(|other| *other == delivery);
        state.deliveries.swap_remove(index.expect("only its own thread ends a delivery"));
        self.delivered.notify_all();
        state
    }

    /// Waits until no other thread is making `such` a delivery.
    fn wait_for<'a>(&self, state: Guard<'a>, such: impl Fn(&Delivery) -> bool) -> Guard<'a> {
        let is_busy = |state: &mut State| {
            state.deliveries.iter().any(|it| such(it) && it.thread != sys::thread_id())
        };
        self.delivered.wait_while(state, is_busy).expect("a panic ends the process")
    }

    fn lock(&self) -> Guard<'_> {
        self.state.lock().expect("a panic ends the process")
    }
}
