//! AQL packets: the 64-byte slots of a queue's ring, and what the GPU does for each.

#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::kernel;
use crate::process::not_simulated;
use crate::signal::{Condition, Signal};

const VENDOR: u8 = 0;
const EMPTY: u8 = 1;
const DISPATCH: u8 = 2;
const BARRIER_AND: u8 = 3;

/// The vendor's packet that waits for a condition on one signal.
const BARRIER_VALUE: u8 = 2;

/// HIP writes a slot's first word last, and the lowest byte of that is the packet's type.
#[repr(C, align(64))]
pub struct Slot([AtomicU64; 8]);

impl Slot {
    pub fn empty() -> Self {
        Self([EMPTY.into(), 0, 0, 0, 0, 0, 0, 0].map(AtomicU64::new))
    }

    pub fn is_filled(&self) -> bool {
        self.0[0].load(Acquire) as u8 != EMPTY
    }

    /// Empties a slot that is filled.
    pub fn take(&self) -> Packet {
        let packet = Packet(self.0.each_ref().map(|word| word.load(Relaxed)));
        self.0[0].store(EMPTY.into(), Release);
        packet
    }
}

pub struct Packet([u64; 8]);

impl Packet {
    /// Returns when the kernel has run, or when the barrier has been passed.
    pub fn execute(&self, device: usize) {
        let words = self.0;
        let [kind, _, format, ..] = words[0].to_le_bytes();
        match (kind, format) {
            (DISPATCH, _) => kernel::dispatch(device, words[4], words[5]),
            (BARRIER_AND, _) => {
                for signal in (1..=5).filter_map(|word| self.signal(word)) {
                    signal.wait_until(|value| value == 0);
                }
            }
            (VENDOR, BARRIER_VALUE) => {
                let (operand, mask) = (words[2] as i64, words[3] as i64);
                let condition = Condition(words[4] as u32);
                if let Some(signal) = self.signal(1) {
                    signal.wait_until(|value| condition.holds(value & mask, operand));
                }
            }
            _ => not_simulated(format_args!("a packet of type {kind} and format {format}")),
        }
    }

    pub fn completion(&self) -> Option<&'static Signal> {
        self.signal(7)
    }

    /// For a word that holds a signal in this type of packet.
    fn signal(&self, word: usize) -> Option<&'static Signal> {
        // SAFETY: HIP put there 0 or a handle that this library made, and signals are never freed.
        unsafe { ptr::with_exposed_provenance::<Signal>(self.0[word] as usize).as_ref() }
    }
}
