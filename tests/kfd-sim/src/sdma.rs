//! The copy engines: SDMA packets of 32-bit words, whose first names the operation.

use std::array;
use std::sync::atomic::Ordering::SeqCst;

use gpu_sim::{Base, Extent, Fill, Side, Transfer, Work};

use crate::memory::{self, Word};
use crate::process::{not_simulated, now, perform};
use crate::queue::Queue;
use crate::{blit, event};

const NOP: u8 = 0;
const COPY: u8 = 1;
const FENCE: u8 = 5;
const TRAP: u8 = 6;
const POLL: u8 = 8;
const ATOMIC_ADD: u8 = 10;
const FILL: u8 = 11;
const TIMESTAMP: u8 = 13;
const FLUSH_CACHES: u8 = 17;

/// Kinds of `COPY`.
const LINEAR: u8 = 0;
const BOX: u8 = 4;
const MAX_WORDS: usize = 13;

/// Executes the packet that starts at this byte. `None` if the queue is destroyed meanwhile.
pub fn step(queue: &Queue, position: u64) -> Option<()> {
    // A packet never wraps around the end of the ring.
    let offset = position % queue.ring.len;
    let mut bytes = memory::bytes(queue.ring.start + offset, (queue.ring.len - offset).min(64));
    bytes.resize(64, 0);
    let words: [u32; MAX_WORDS] = bytemuck::pod_read_unaligned(&bytes[..4 * MAX_WORDS]);
    let long = |index: usize| u64::from(words[index]) | u64::from(words[index + 1]) << 32;
    let field =
        |index: usize, shift: u32, bits: u32| u64::from(words[index] >> shift) % (1 << bits);

    let len = match words[0].to_le_bytes() {
        [NOP, ..] => 1 + field(0, 16, 14),
        [COPY, LINEAR, ..] => {
            blit::copy(long(5), long(3), field(1, 0, 30) + 1)
                .inspect(|it| perform(queue.device, it));
            7
        }
        [COPY, BOX, ..] => {
            let unit = 1 << field(0, 29, 3);
            let [src, dst] = array::from_fn(|side| {
                let first = 1 + 5 * side;
                let pitch = (field(first + 3, 13, 19) + 1) * unit;
                let slice_pitch = (field(first + 4, 0, 28) + 1) * unit;
                let offset = field(first + 2, 0, 14) * unit
                    + field(first + 2, 16, 14) * pitch
                    + field(first + 3, 0, 11) * slice_pitch;
                Side { base: Base::Gpu(long(first) + offset), pitch, slice_pitch }
            });
            let extent = Extent {
                width: (field(11, 0, 14) + 1) * unit,
                height: field(11, 16, 14) + 1,
                depth: field(12, 0, 11) + 1,
            };
            perform(queue.device, &Work::Copy(Transfer { dst, src, extent }));
            13
        }
        [FILL, ..] => {
            let (dst, pattern) = (Side::linear(Base::Gpu(long(1))), words[3].to_le_bytes().into());
            let extent = Extent::linear(field(4, 0, 30) + 4);
            perform(queue.device, &Work::Fill(Fill { dst, pattern, extent }));
            5
        }
        [FENCE, ..] => {
            Word::at(long(1)).short().store(words[3], SeqCst);
            4
        }
        [TRAP, ..] => {
            event::interrupt(words[1]);
            2
        }
        // Polling a register, and not memory, is how the runtime flushes the host's writes.
        [POLL, ..] if field(0, 31, 1) == 0 => 6,
        [POLL, ..] => {
            queue.wait_until(|| Word::at(long(1)).short().load(SeqCst) & words[4] == words[3])?;
            6
        }
        [ATOMIC_ADD, ..] => {
            Word::at(long(1)).long().fetch_add(long(3), SeqCst);
            8
        }
        [TIMESTAMP, ..] => {
            memory::store(long(1), now());
            3
        }
        [FLUSH_CACHES, ..] => 5,
        _ => not_simulated(format_args!("the SDMA packet {:#x}", words[0])),
    };
    queue.advance_to(position + 4 * len);
    Some(())
}
