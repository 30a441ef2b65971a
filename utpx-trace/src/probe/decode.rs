//! Turns the ring buffer's bytes into the model's events.

use utpx_common::api::{Direction, Memory, Op, SYMBOLS};
use utpx_common::event::{Batch, Call, Header, Name};

use super::plain;
use crate::model::{Copied, Effect, End, Event};

/// Values of `CUmemorytype`. The others are device memory and arrays.
const MEMORY_HOST: u64 = 1;
const MEMORY_UNIFIED: u64 = 4;

#[derive(Debug)]
pub struct Record {
    pub pid: u32,
    pub time: u64,
    pub event: Event,
}

pub fn record(bytes: &[u8]) -> Option<Record> {
    let (Header { kind, pid, time, generation }, _) = plain::read(bytes)?;
    let event = match kind {
        Header::CALL => call(plain::read(bytes)?.0)?,
        Header::BATCH => batch(&plain::read(bytes)?.0)?,
        Header::LOOKUP | Header::SIGHTING => {
            let (Name { handle, earlier_launches, len, .. }, text) = plain::read(bytes)?;
            let name = text.get(..len as usize)?.into();
            match kind {
                Header::LOOKUP => Event::Lookup { handle, generation, name },
                _ => Event::Sighting { handle, generation, earlier_launches, guess: name },
            }
        }
        _ => return None,
    };
    Some(Record { pid, time, event })
}

fn call(Call { header, symbol, entered, launches, bytes, words }: Call) -> Option<Event> {
    let symbol = SYMBOLS.get(symbol as usize)?;
    let address = words[0];
    let allocated = |memory, outlives_context| Effect::Allocated {
        memory,
        address,
        bytes,
        outlives_context,
        time: header.time,
    };
    let effect = match *symbol.op {
        // Memory from a pool, or mapped by hand, belongs to the device and not to a context.
        Op::Alloc { memory, .. } => allocated(memory, symbol.name.contains("Async")),
        Op::Map { memory, .. } => allocated(memory, memory == Memory::Device),
        Op::AllocPitched { .. } | Op::AllocVolume { .. } => allocated(Memory::Device, false),
        Op::Free { .. } | Op::Unmap { .. } => Effect::Freed { address, bytes, entered },
        Op::Teardown(_) => Effect::ContextEnded { entered },
        Op::Prefetch { .. } | Op::HintBatch { .. } => Effect::Prefetched,
        Op::Copy { direction, dst, src, .. } | Op::CopyPitched { direction, dst, src, .. } => {
            let (from, to) = ends(direction, words);
            let end = |pointer: Option<_>, end| pointer.map_or(End::Device, |_| end);
            Effect::Copied(Copied { dst: end(dst, to), src: end(src, from), bytes })
        }
        Op::CopyShaped { .. } => {
            let (dst, src) = (typed_end(words[0], words[1]), typed_end(words[2], words[3]));
            Effect::Copied(Copied { dst, src, bytes })
        }
        Op::KernelByHandle { .. } => return Some(Event::Alias { handle: words[0], of: words[1] }),
        _ => return None,
    };
    Some(Event::Call { launches, effect })
}

/// A copy's source and destination.
fn ends(direction: Direction, words @ [dst, src, kind, _]: [u64; 4]) -> (End, End) {
    match direction {
        Direction::HostToDevice => (End::Host, End::Device),
        Direction::DeviceToHost => (End::Device, End::Host),
        Direction::DeviceToDevice => (End::Device, End::Device),
        Direction::HostToHost => (End::Host, End::Host),
        Direction::Unified => (End::At(src), End::At(dst)),
        // The rest of the word is not the argument's, and may hold anything.
        Direction::Kind(_) => ends(Direction::of_kind(kind as u32), words),
    }
}

fn typed_end(memory_type: u64, address: u64) -> End {
    match memory_type {
        MEMORY_HOST => End::Host,
        MEMORY_UNIFIED => End::At(address),
        _ => End::Device,
    }
}

fn batch(batch: &Batch) -> Option<Event> {
    let copy = |i| Copied {
        dst: End::At(batch.dsts[i]),
        src: End::At(batch.srcs[i]),
        bytes: batch.sizes[i],
    };
    let copies = (0..Batch::CAPACITY).take(batch.len as usize).map(copy).collect();
    Some(Event::Batch { symbol: SYMBOLS.get(batch.symbol as usize)?.name, copies })
}
