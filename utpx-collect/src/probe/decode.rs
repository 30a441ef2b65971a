//! Turns the ring buffer's bytes into the model's events.

use utpx_common::api::SYMBOLS;
use utpx_common::event::{self, Batch, Frame, Header, Name};
use utpx_model::recorded::{Call, Endpoint, Event, FaultCause, Function, ReturnFault, Transfer};
use utpx_model::text::Raw;

use super::{action, plain};

#[derive(Debug)]
pub struct Record {
    pub pid: u32,
    pub time: u64,
    /// A call's times are those of `CLOCK_MONOTONIC`, and its stack is not yet known.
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
    /// A full buffer leaves only a shallow one.
    pub fn is_deep(&self) -> bool {
        self.bytes.len() > 4096
    }
}

pub fn record(bytes: &[u8]) -> Option<Record> {
    let (Header { kind, pid, time, generation }, _) = plain::read(bytes)?;
    let mut stack = None;
    let event = match kind {
        Header::CALL => {
            let (raw @ event::Call { frame, stack_start: start, .. }, copy) = plain::read(bytes)?;
            stack = (!copy.is_empty()).then(|| StackCopy { frame, start, bytes: copy.to_vec() });
            Event::Call(call(&raw)?)
        }
        Header::BATCH => batch(&plain::read(bytes)?.0)?,
        Header::RETURN_FAULT => Event::ReturnFault(return_fault(&plain::read(bytes)?.0)?),
        Header::LOOKUP | Header::SIGHTING => {
            let (Name { handle, earlier_launches, len, .. }, text) = plain::read(bytes)?;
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
