//! Memory as the GPU's command processors access it: by GPU address, with no counter changed.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::Pod;
use gpu_sim::{Fault, Region};

use crate::process::{machine, memory_fault};

pub fn bytes(address: u64, len: u64) -> Vec<u8> {
    machine().space.read(address, len).unwrap_or_else(|fault| memory_fault(fault))
}

pub fn read<T: Pod>(address: u64) -> T {
    bytemuck::pod_read_unaligned(&bytes(address, size_of::<T>() as u64))
}

/// An aligned word that the CPU may access at the same time.
pub struct Word {
    region: Arc<Region>,
    address: u64,
}

impl Word {
    pub fn at(address: u64) -> Self {
        let region = machine().space.find(address);
        Self { region: region.unwrap_or_else(|| memory_fault(Fault { address })), address }
    }

    pub fn long(&self) -> &AtomicU64 {
        assert!(self.address.is_multiple_of(8));
        // SAFETY: the word is aligned, and the runtime keeps it mapped while the GPU may use it.
        unsafe { AtomicU64::from_ptr(self.region.bytes_at(self.address).get() as *mut u64) }
    }

    pub fn short(&self) -> &AtomicU32 {
        assert!(self.address.is_multiple_of(4));
        // SAFETY: as in `long`.
        unsafe { AtomicU32::from_ptr(self.region.bytes_at(self.address).get() as *mut u32) }
    }
}

pub fn load(address: u64) -> u64 {
    Word::at(address).long().load(SeqCst)
}

pub fn store(address: u64, value: u64) {
    Word::at(address).long().store(value, SeqCst);
}
