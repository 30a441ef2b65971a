//! The live allocations, the subscribers, and who has been told of what.
//!
//! Listeners run with no lock held, so they may allocate, free and subscribe. Each allocation lists
//! those who were told of it: they are not told again, and only they hear of its end. That is all
//! that keeps a replay exact while other threads go on.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use utpx_mirror::addr::{HostAddr, Span};

use super::Allocation;
use crate::runtime::driver::Context;
use crate::sys;

#[derive(Clone, Copy)]
pub enum Event {
    Allocated,
    Freeing,
}

type Listener = Arc<dyn Fn(Event, &Allocation) + Send + Sync>;

/// Two copies of a library can give their contexts the same names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Owner {
    pub driver: usize,
    pub context: Context,
}

pub struct Entry {
    pub allocation: Allocation,
    /// The context whose end frees it.
    pub context: Option<Owner>,
}

/// A listener's call that is under way.
#[derive(Clone, Copy, PartialEq)]
struct Delivery {
    thread: u32,
    subscriber: u64,
    allocation: u64,
}

struct Registry {
    /// By start, each with the subscribers that were told of it.
    live: BTreeMap<HostAddr, (Entry, Vec<u64>)>,
    subscribers: BTreeMap<u64, Listener>,
    deliveries: Vec<Delivery>,
}

type Guard = MutexGuard<'static, Registry>;

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    live: BTreeMap::new(),
    subscribers: BTreeMap::new(),
    deliveries: Vec::new(),
});
static DELIVERED: Condvar = Condvar::new();

/// For an allocation or a subscriber.
pub fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub fn find(address: HostAddr) -> Option<Allocation> {
    let nearest = lock().live.range(..=address).next_back()?.1.0.allocation;
    nearest.span.contains(address).then_some(nearest)
}

pub fn starting_in(span: Span) -> Vec<Allocation> {
    lock().live.range(span.start..span.end).map(|(_, (entry, _))| entry.allocation).collect()
}

pub fn of_context(context: Owner) -> Vec<Allocation> {
    let registry = lock();
    let entries = registry.live.values().map(|(entry, _)| entry);
    let owned = entries.filter(|it| it.context == Some(context));
    owned.map(|entry| entry.allocation).collect()
}

pub fn add(entry: Entry) {
    let allocation = entry.allocation;
    // Whatever is still listed there went with no call of its own, as a graph's allocation can.
    remove(&starting_in(allocation.span));
    let mut registry = lock();
    registry.live.insert(allocation.span.start, (entry, Vec::new()));
    for subscriber in registry.subscribers.keys().copied().collect::<Vec<_>>() {
        registry = introduce(registry, subscriber, &allocation);
    }
}

/// Announces the end of each, and returns those that no other thread had removed first.
pub fn remove(allocations: &[Allocation]) -> Vec<Entry> {
    let remove_one = |allocation: &Allocation| {
        let mut registry = lock();
        registry.told_of(allocation)?;
        let (entry, told) = registry.live.remove(&allocation.span.start)?;
        registry = wait_for(registry, |delivery| delivery.allocation == allocation.id);
        for subscriber in told {
            registry = deliver(registry, subscriber, Event::Freeing, allocation);
        }
        Some(entry)
    };
    allocations.iter().filter_map(remove_one).collect()
}

/// `named` gets the subscriber's id before the listener is first called.
pub fn subscribe(
    listener: impl Fn(Event, &Allocation) + Send + Sync + 'static,
    named: impl FnOnce(u64),
) {
    let subscriber = new_id();
    named(subscriber);
    let mut registry = lock();
    registry.subscribers.insert(subscriber, Arc::new(listener));
    let existing: Vec<_> = registry.live.values().map(|(entry, _)| entry.allocation).collect();
    for allocation in &existing {
        registry = introduce(registry, subscriber, allocation);
    }
}

/// Whether there was such a subscriber.
pub fn unsubscribe(subscriber: u64) -> bool {
    let mut registry = lock();
    let existed = registry.subscribers.remove(&subscriber).is_some();
    registry.live.values_mut().for_each(|(_, told)| told.retain(|other| *other != subscriber));
    // Two listeners that each waited for the other would never return.
    let thread = sys::thread_id();
    if registry.deliveries.iter().all(|delivery| delivery.thread != thread) {
        drop(wait_for(registry, |delivery| delivery.subscriber == subscriber));
    }
    existed
}

impl Registry {
    /// `None` once the allocation has gone.
    fn told_of(&mut self, allocation: &Allocation) -> Option<&mut Vec<u64>> {
        let (entry, told) = self.live.get_mut(&allocation.span.start)?;
        (entry.allocation.id == allocation.id).then_some(told)
    }
}

fn lock() -> Guard {
    REGISTRY.lock().expect("a panic ends the process")
}

/// Tells a subscriber of an allocation, unless it knows already or the allocation has gone.
fn introduce(mut registry: Guard, subscriber: u64, allocation: &Allocation) -> Guard {
    match registry.told_of(allocation) {
        Some(told) if !told.contains(&subscriber) => told.push(subscriber),
        _ => return registry,
    }
    deliver(registry, subscriber, Event::Allocated, allocation)
}

/// Lets go of the lock while the listener runs.
fn deliver(mut registry: Guard, subscriber: u64, event: Event, allocation: &Allocation) -> Guard {
    let Some(listener) = registry.subscribers.get(&subscriber).cloned() else { return registry };
    let delivery = Delivery { thread: sys::thread_id(), subscriber, allocation: allocation.id };
    registry.deliveries.push(delivery);
    drop(registry);
    listener(event, allocation);
    let mut registry = lock();
    let index = registry.deliveries.iter().position(|other| *other == delivery);
    registry.deliveries.swap_remove(index.expect("only its own thread ends a delivery"));
    DELIVERED.notify_all();
    registry
}

/// Waits until no other thread has such a delivery under way.
fn wait_for(registry: Guard, such: impl Fn(&Delivery) -> bool) -> Guard {
    let is_busy = |registry: &mut Registry| {
        registry.deliveries.iter().any(|it| such(it) && it.thread != sys::thread_id())
    };
    DELIVERED.wait_while(registry, is_busy).expect("a panic ends the process")
}
