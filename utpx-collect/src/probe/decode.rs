//! Decodes the ring buffer's records into the model's events.

use bytemuck::Pod;
use utpx_common::api::SYMBOLS;
use utpx_common::event::{self, Batch, Frame, Header, Name};
use utpx_model::recorded::{Call, Endpoint, Event, FaultCause, Function, ReturnFault, Transfer};
use utpx_model::text::Raw;

use super::action;

#[derive(Debug)]
pub struct Record {
    pub pid: u32,
    pub time: u64,
    /// A call's times are still `CLOCK_MONOTONIC`, and its stack is not yet unwound.
    pub event: Event,
    pub stack: Option<StackCopy>,
}

/// The top of a caller's stack. What could not be read is zeros.
#[derive(Debug)]
pub struct StackCopy {
    pub frame: Frame,
    pub start: u64,
    pub bytes: Vec<u8>,
}

impl StackCopy {
    /// When the ring buffer is filling up, the probes send only a shallow copy.
    pub fn is_deep(&self) -> bool {
        self.bytes.len() > 4096
    }
}

pub fn record(bytes: &[u8]) -> Option<Record> {
    let (Header { kind, pid, time, generation }, _) = read(bytes)?;
    let mut stack = None;
    let event = match kind {
        Header::CALL => {
            let (raw @ event::Call { frame, stack_start: start, .. }, copy) = read(bytes)?;
            stack = (!copy.is_empty()).then(|| StackCopy { frame, start, bytes: copy.to_vec() });
            Event::Call(call(&raw)?)
        }
        Header::BATCH => batch(&read(bytes)?.0)?,
        Header::RETURN_FAULT => Event::ReturnFault(return_fault(&read(bytes)?.0)?),
        Header::LOOKUP | Header::FIRST_LAUNCH => {
            let (Name { handle, earlier_launches, len, .. }, text) = read(bytes)?;
            let name = Raw::new(text.get(..len as usize)?);
            match kind {
                Header::LOOKUP => Event::Lookup { handle, generation, name },
                _ => Event::FirstLaunch { handle, generation, earlier_launches, guess: name },
            }
        }
        _ => return None,
    };
    Some(Record { pid, time, event, stack })
}

/// The value at the start of `bytes`, and what follows it.
fn read<T: Pod>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (value, rest) = bytes.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(value), rest))
}

fn call(raw: &event::Call) -> Option<Call> {
    let function = Function(SYMBOLS.get(raw.symbol as usize)?);
    let status = (raw.status != event::Call::NO_STATUS).then_some(raw.status as i32);
    Some(Call {
        function,
        thread: raw.thread,
        entered: raw.entered,
        nanoseconds: status.map_or(0, |_| raw.header.time.saturating_sub(raw.entered)),
        status,
        launches: raw.launches,
        action: action::of(&function, raw),
        stack: None,
    })
}

fn return_fault(raw: &event::ReturnFault) -> Option<ReturnFault> {
    let cause = match raw.cause {
        event::ReturnFault::SWITCHED => FaultCause::Switched,
        event::ReturnFault::MISDIRECTED => FaultCause::Misdirected,
        event::ReturnFault::ABORTED => FaultCause::Aborted,
        event::ReturnFault::THREAD_ENDED => FaultCause::ThreadEnded,
        _ => return None,
    };
    Some(ReturnFault { cause, function: SYMBOLS.get(raw.symbol as usize).map(Function) })
}

fn batch(batch: &Batch) -> Option<Event> {
    let copy = |i| Transfer {
        dst: Endpoint::At(batch.dsts[i]),
        src: Endpoint::At(batch.srcs[i]),
        bytes: batch.sizes[i],
    };
    let copies = (0..Batch::CAPACITY).take(batch.len as usize).map(copy).collect();
    Some(Event::Batch { function: Function(SYMBOLS.get(batch.symbol as usize)?), copies })
}
