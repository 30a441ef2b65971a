//! AQL queues: rings of packets that HIP fills, each processed in order by its own thread.
//!
//! A queue that was idle starts late, so that a missing wait shows as a wrong value. A handle is a
//! reference to a queue, and queues are never freed, so no handle can dangle.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;

use crate::abi::Out;
use crate::agent::Agent;
use crate::packet::Slot;
use crate::process::machine;
use crate::signal::{self, Signal};
use crate::status::{Error, Status};
use crate::system::now;
use crate::worker;

const DISPATCHES_KERNELS: u32 = 1;

/// HIP reads the fields up to `id`, which are those of an `hsa_queue_t`.
#[repr(C)]
pub struct Queue {
    kind: u32,
    features: u32,
    first_slot: &'static Slot,
    doorbell: &'static Signal,
    size: u32,
    reserved: u32,
    id: u64,

    slots: &'static [Slot],
    written: AtomicU64,
    read: AtomicU64,
    destroyed: AtomicBool,
}

impl Queue {
    fn serve(&self, device: usize) {
        for slot in self.slots.iter().cycle() {
            if !slot.is_filled() {
                self.doorbell.wait_until(|_| slot.is_filled() || self.destroyed.load(SeqCst));
                thread::sleep(machine().settings.some_lag());
            }
            if self.destroyed.load(SeqCst) {
                return;
            }
            let (packet, started) = (slot.take(), now());
            packet.execute(device);
            self.read.fetch_add(1, SeqCst);
            packet.completion().inspect(|done| done.complete(started));
        }
    }
}

pub extern "C" fn create(
    agent: Agent,
    size: u32,
    kind: u32,
    _error_callback: usize,
    _error_data: usize,
    _private_bytes: u32,
    _group_bytes: u32,
    out: Out<&Queue>,
) -> Status {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);

    let device =
        agent.device().filter(|_| size.is_power_of_two()).ok_or(Error::INVALID_ARGUMENT)?;
    let slots: &[Slot] = Vec::leak((0..size).map(|_| Slot::empty()).collect());
    let queue: &Queue = Box::leak(Box::new(Queue {
        kind,
        features: DISPATCHES_KERNELS,
        first_slot: &slots[0],
        doorbell: Signal::new(-1),
        size,
        reserved: 0,
        id: NEXT_ID.fetch_add(1, SeqCst),
        slots,
        written: AtomicU64::new(0),
        read: AtomicU64::new(0),
        destroyed: AtomicBool::new(false),
    }));
    worker::spawn(move || queue.serve(device));
    out.set(queue)
}

/// Packets that have not started are dropped.
pub extern "C" fn destroy(queue: &Queue) -> Status {
    queue.destroyed.store(true, SeqCst);
    signal::store(queue.doorbell, -1);
    Ok(())
}

pub extern "C" fn reserve_slots(queue: &Queue, count: u64) -> u64 {
    queue.written.fetch_add(count, SeqCst)
}

pub extern "C" fn write_index(queue: &Queue) -> u64 {
    queue.written.load(SeqCst)
}

pub extern "C" fn read_index(queue: &Queue) -> u64 {
    queue.read.load(SeqCst)
}
