//! Events. They wake nobody: the tracer drains the ring buffer on a timer, which costs a traced
//! call far less.

#![allow(unsafe_code)]

use aya_ebpf::bindings::BPF_RB_NO_WAKEUP;
use aya_ebpf::maps::ring_buf::RingBufEntry;

use crate::event::{Batch, Call, Header, Name, Pending, Spec};
use crate::maps::{self, EVENTS};
use crate::process::Caller;
use crate::sys;

const QUIETLY: u64 = BPF_RB_NO_WAKEUP as u64;

/// The most events for one batched call. The verifier walks each, and that of Linux 6.1 gives up
/// on a much longer loop.
const MAX_BATCHES: usize = 32;

/// Where NVIDIA's driver keeps the address of a kernel's name, from its handle. That is observed,
/// not documented, so the tracer checks what it gets.
const NAME_IN_HANDLE: u64 = 8;

#[repr(C)]
struct Named<const N: usize> {
    name: Name,
    text: [u8; N],
}

/// Room for one event in the ring buffer.
struct Slot<T: 'static>(RingBufEntry<T>);

impl<T> Slot<T> {
    /// Any bytes must be a `T`, as they are for each layout in this module.
    #[inline(always)]
    fn reserve(caller: &Caller) -> Option<Self> {
        let slot = EVENTS.reserve(0).map(Self);
        if slot.is_none() {
            caller.lose_event();
        }
        slot
    }

    #[inline(always)]
    fn event(&mut self) -> &mut T {
        // SAFETY: the ring buffer's memory is initialised, to zeros or earlier events, and any
        // bytes are a `T`.
        unsafe { self.0.assume_init_mut() }
    }
}

#[inline(always)]
pub fn call(caller: &Caller, call: &Pending, bytes: u64, words: [u64; 4]) {
    let Some(mut slot) = Slot::reserve(caller) else { return };
    *slot.event() = Call {
        header: caller.header(Header::CALL),
        symbol: call.symbol,
        entered: call.entered,
        launches: caller.launches().get(),
        bytes,
        words,
    };
    slot.0.submit(QUIETLY);
}

#[inline(always)]
pub fn batch(caller: &Caller, symbol: u32, [dsts, srcs, sizes, count]: [u64; 4]) {
    for index in 0..MAX_BATCHES {
        let done = (index * Batch::CAPACITY) as u64;
        if done >= count {
            return;
        }
        let len = ((count - done) as usize).min(Batch::CAPACITY);
        let Some(mut slot) = Slot::<Batch>::reserve(caller) else { return };
        let event = slot.event();
        event.header = caller.header(Header::BATCH);
        event.symbol = symbol;
        event.len = len as u32;
        let read = sys::read_words(&mut event.dsts[..len], dsts + done * 8)
            .and_then(|()| sys::read_words(&mut event.srcs[..len], srcs + done * 8))
            .and_then(|()| sys::read_words(&mut event.sizes[..len], sizes + done * 8));
        if read.is_none() {
            slot.0.discard(QUIETLY);
            return caller.lose_operands();
        }
        slot.0.submit(QUIETLY);
    }
    if count > (MAX_BATCHES * Batch::CAPACITY) as u64 {
        caller.lose_operands();
    }
}

#[inline(always)]
pub fn lookup(caller: &Caller, handle: u64, text: u64) {
    name(caller, Header::LOOKUP, handle, 0, text);
}

/// Returns whether the event was sent.
#[inline(always)]
pub fn sighting(caller: &Caller, spec: &Spec, handle: u64, earlier_launches: u64) -> bool {
    let place = spec.has(Spec::NAME_IN_HANDLE).then(|| handle.wrapping_add(NAME_IN_HANDLE));
    let text = place.and_then(sys::read_u64).unwrap_or(0);
    name(caller, Header::SIGHTING, handle, earlier_launches, text)
}

/// A slot's size must be a constant. There are several, because a big library registers tens of
/// thousands of names in one burst.
#[inline(always)]
fn name(caller: &Caller, kind: u32, handle: u64, earlier_launches: u64, text: u64) -> bool {
    let name = Name { header: caller.header(kind), handle, earlier_launches, len: 0 };
    match maps::string_len(text).unwrap_or(0) {
        0..256 => name_within::<256>(caller, name, text),
        256..1024 => name_within::<1024>(caller, name, text),
        1024..4096 => name_within::<4096>(caller, name, text),
        _ => name_within::<{ Name::MAX_LEN + 1 }>(caller, name, text),
    }
}

#[inline(always)]
fn name_within<const N: usize>(caller: &Caller, name: Name, text: u64) -> bool {
    let Some(mut slot) = Slot::<Named<N>>::reserve(caller) else { return false };
    let len = sys::read_string(&mut slot.event().text, text).unwrap_or(0);
    slot.event().name = Name { len: len as u64, ..name };
    slot.0.submit(QUIETLY);
    true
}
