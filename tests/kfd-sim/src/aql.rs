//! The compute engine: AQL packets of 64 bytes, and the signals that they wait for and complete.

use std::sync::atomic::Ordering::SeqCst;

use crate::memory::{self, Word};
use crate::process::{not_simulated, now};
use crate::queue::Queue;
use crate::{event, kernel, svm};

const PACKET_LEN: u64 = 64;

const VENDOR: u8 = 0;
const EMPTY: u8 = 1;
const DISPATCH: u8 = 2;
const BARRIER_AND: u8 = 3;

/// The vendor's packets: commands that flush caches, and a wait for a condition on one signal.
const INDIRECT_BUFFER: u8 = 1;
const BARRIER_VALUE: u8 = 2;

/// Offsets in an `amd_signal_t`.
const VALUE: u64 = 8;
const MAILBOX: u64 = 16;
const EVENT_ID: u64 = 24;
const STARTED: u64 = 32;
const ENDED: u64 = 40;

/// Executes the packet with this index. `None` if the queue is destroyed meanwhile.
pub fn step(queue: &Queue, index: u64) -> Option<()> {
    let address = queue.ring.start + index * PACKET_LEN % queue.ring.len;
    // The runtime reserves a slot first, and writes its header last.
    let header = Word::at(address);
    queue.wait_until(|| header.short().load(SeqCst) as u8 != EMPTY)?;
    let (words, started) = (memory::read::<[u64; 8]>(address), now());
    let wait = |signal: u64, holds: &dyn Fn(i64) -> bool| {
        queue.wait_until(|| signal == 0 || holds(memory::load(signal + VALUE).cast_signed()))
    };
    match words[0].to_le_bytes() {
        [DISPATCH, ..] => {
            svm::wait_for_restore();
            kernel::dispatch(queue.device, words[4], words[5], (words[1] >> 32) as u32);
        }
        [BARRIER_AND, ..] => {
            words[1..6].iter().try_for_each(|it| wait(*it, &|value| value == 0))?
        }
        [VENDOR, _, INDIRECT_BUFFER, ..] => {}
        [VENDOR, _, BARRIER_VALUE, ..] => {
            let (operand, mask) = (words[2].cast_signed(), words[3].cast_signed());
            wait(words[1], &|value| match words[4] as u32 {
                0 => value & mask == operand,
                1 => value & mask != operand,
                2 => value & mask < operand,
                _ => value & mask >= operand,
            })?;
        }
        [kind, _, format, ..] => {
            not_simulated(format_args!("a packet of type {kind} and format {format}"))
        }
    }
    header.short().store(EMPTY.into(), SeqCst);
    queue.advance_to(index + 1);
    if words[7] != 0 {
        complete(words[7], started);
    }
    Some(())
}

fn complete(signal: u64, started: u64) {
    // The runtime may free the signal as soon as it has seen the value.
    let (mailbox, id) = (memory::load(signal + MAILBOX), memory::load(signal + EVENT_ID) as u32);
    memory::store(signal + STARTED, started);
    memory::store(signal + ENDED, now());
    Word::at(signal + VALUE).long().fetch_sub(1, SeqCst);
    if mailbox != 0 {
        event::interrupt(id);
    }
}
