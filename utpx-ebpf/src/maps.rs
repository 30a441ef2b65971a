//! The maps, and access to their values while other CPUs change them.

#![allow(unsafe_code)]

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, RingBuf};

use crate::event::{Config, Count, Kernel, Key, Name, Pending, Process, Spec, Strays};
use crate::sys;

#[map]
pub static CONFIG: Array<Config> = Array::with_max_entries(1, 0);
/// The tracer sets its size.
#[map]
pub static SPECS: Array<Spec> = Array::with_max_entries(1, 0);
#[map]
pub static STRAYS: Array<Strays> = Array::with_max_entries(1, 0);
#[map]
pub static PROCESSES: HashMap<u32, Process> = HashMap::with_max_entries(4 << 10, 0);
#[map]
pub static COUNTS: HashMap<Key, Count> = HashMap::with_max_entries(64 << 10, 0);
#[map]
pub static KERNELS: HashMap<Key, Kernel> = HashMap::with_max_entries(64 << 10, 0);
#[map]
pub static PENDING: HashMap<Key, Pending> = HashMap::with_max_entries(16 << 10, 0);
/// The tracer sets its size.
#[map]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(4 << 10, 0);

/// Written by every CPU at once, and never read.
#[map]
static SINK: Array<[u8; Name::MAX_LEN + 1]> = Array::with_max_entries(1, 0);

/// A value in a map. The kernel keeps its memory until the program ends.
pub struct Shared<T>(*mut T);

/// A field of a [`Shared`] value, as a [`Word`].
macro_rules! field {
    ($type:ty, $shared:expr, $($field:ident).+) => {
        $shared.word::<{ core::mem::offset_of!($type, $($field).+) }>()
    };
}
pub(crate) use field;

impl<T> Shared<T> {
    #[inline(always)]
    pub fn only_entry(map: &Array<T>) -> Option<Self> {
        map.get_ptr_mut(0).map(Self)
    }

    #[inline(always)]
    pub fn find<K>(map: &HashMap<K, T>, key: &K) -> Option<Self> {
        map.get_ptr_mut(key).map(Self)
    }

    /// The value under `key`, which is `first` unless there is one. `None` when the map is full.
    #[inline(always)]
    pub fn insert<K>(map: &HashMap<K, T>, key: &K, first: T) -> Option<Self> {
        // Losing a race to insert is as good as winning it; the look-up decides.
        let _ = map.insert(key, first, BPF_NOEXIST.into());
        Self::find(map, key)
    }

    /// The value under `key`, zeroed if it is new.
    #[inline(always)]
    pub fn entry<K>(map: &HashMap<K, T>, key: &K) -> Option<Self>
    where
        T: Default,
    {
        Self::find(map, key).or_else(|| Self::insert(map, key, T::default()))
    }

    #[inline(always)]
    pub fn word<const OFFSET: usize>(&self) -> Word {
        const { assert!(OFFSET.is_multiple_of(8) && OFFSET + 8 <= size_of::<T>()) };
        Word(self.0.wrapping_byte_add(OFFSET).cast())
    }
}

/// An aligned word inside a [`Shared`] value. `AtomicU64` has no arithmetic on this target.
pub struct Word(*mut u64);

impl Word {
    /// Returns the value before the addition.
    #[inline(always)]
    pub fn add(&self, amount: u64) -> u64 {
        // SAFETY: the word is valid and aligned. A weaker ordering would compile to an instruction
        // that does not fetch the old value.
        unsafe { atomic_xadd::<_, _, { AtomicOrdering::SeqCst }>(self.0, amount) }
    }

    #[inline(always)]
    pub fn get(&self) -> u64 {
        // SAFETY: the word is valid and aligned, and such a load is atomic on x86-64.
        unsafe { self.0.read_volatile() }
    }

    #[inline(always)]
    pub fn set(&self, value: u64) {
        // SAFETY: the word is valid and aligned, and such a store is atomic on x86-64.
        unsafe { self.0.write_volatile(value) }
    }
}

/// The length of a C string in the traced process, up to [`Name::MAX_LEN`]. The kernel measures a
/// string only by copying it.
#[inline(always)]
pub fn string_len(address: u64) -> Option<usize> {
    // SAFETY: the value stays valid, and no reference to it is ever made.
    unsafe { sys::copy_string(SINK.get_ptr_mut(0)?, address) }
}

/// A copy of the call that the thread `key` has in progress.
#[inline(always)]
pub fn pending(key: &Key) -> Option<Pending> {
    // SAFETY: only the calling thread changes its own entry.
    unsafe { PENDING.get(key) }.copied()
}
