//! Keeps a buffer on the host while MPI uses it: another rank may read or write it with
//! `process_vm_readv`, at any time until the operation completes.
//!
//! Each function is exported as `MPI_X` and as `PMPI_X`, and calls the next definition of the same
//! name. So profiling tools stay in the chain, and the Fortran bindings, which call `PMPI_X`, are
//! covered. A call may therefore pass through here twice, and then holds its buffers twice.

mod buffer;
mod entry;
mod pending;
mod table;

use self::buffer::{Buffer, Holds, Range};
use self::entry::{Arg, Call};
use self::pending::{Owner, Timestamp};
use crate::state;

const SUCCESS: i32 = 0;

/// What a function does with the program's memory.
#[derive(Clone, Copy)]
enum Effect {
    Uses(&'static [Buffer], Until),
    /// Starts persistent requests.
    Starts(Requests),
    Completes(Requests, Report),
    /// Frees the request in argument 0.
    Abandons,
    /// Ends the uses that were waiting for this.
    Ends(Event),
}

/// How long a function's buffers stay in use.
#[derive(Clone, Copy)]
enum Until {
    Return,
    /// The request that is stored through the argument completes.
    Complete(Arg),
    /// The same, after each start of a persistent request.
    EachComplete(Arg),
    /// A later call ends the event.
    Ended(Event),
}

#[derive(Clone, Copy)]
enum Event {
    /// The life of the window whose handle the argument points to.
    Window(Arg),
    /// The attachment of memory at `base` to a dynamic window.
    Attachment { window: Arg, base: Arg },
    /// One-sided operations on a window, with one rank or with all.
    Epoch { window: Arg, rank: Option<Arg> },
    /// A split collective operation on the file in argument 0.
    Split,
    /// The attachment of the buffer for buffered sends.
    SendBuffer,
}

#[derive(Clone, Copy)]
enum Requests {
    /// Argument 0 points to it.
    One,
    /// Argument 0 counts them, and argument 1 is the array.
    Array,
}

/// How a call says which of its requests are complete.
#[derive(Clone, Copy)]
enum Report {
    All,
    AllIfFlag(Arg),
    Index(Arg),
    Indices { count: Arg, array: Arg },
}

fn serve(call: &Call, effect: Effect) -> i32 {
    match effect {
        _ if state::is_disabled() => call.forward(),
        Effect::Uses(buffers, until) => uses(call, buffers, until),
        _ if pending::is_empty() => call.forward(),
        Effect::Starts(requests) => starts(call, requests),
        Effect::Completes(requests, report) => completes(call, requests, report),
        Effect::Abandons => {
            let (began, request) = (Timestamp::now(), call.handle_at(0, 0));
            call.forward_then(|| request.map(|it| pending::abandon(Owner::Request(it), began)))
        }
        Effect::Ends(event) => {
            // The call can overwrite a handle.
            let (began, owners) = (Timestamp::now(), event.ended_by(call));
            call.forward_then(|| owners.into_iter().for_each(|them| pending::end(them, began)))
        }
    }
}

fn uses(call: &Call, buffers: &[Buffer], until: Until) -> i32 {
    let ranges: Vec<Range> = buffers.iter().filter_map(|buffer| buffer.mirrored(call)).collect();
    if ranges.is_empty() {
        return call.forward();
    }
    let request = |arg| call.handle_at(arg, 0).map(Owner::Request);
    if let Until::EachComplete(arg) = until {
        return call.forward_then(|| request(arg).map(|it| pending::add_persistent(it, ranges)));
    }
    let holds = Holds::take(&ranges);
    let code = call.forward();
    let owner = match until {
        Until::Complete(arg) if code == SUCCESS => request(arg),
        Until::Ended(event) if code == SUCCESS => event.owner(call),
        _ => None,
    };
    if let Some(owner) = owner {
        pending::add(owner, holds);
    }
    code
}

fn starts(call: &Call, requests: Requests) -> i32 {
    let known = requests.with_holds(call);
    known.iter().for_each(|(_, handle)| pending::start(Owner::Request(*handle)));
    let began = Timestamp::now();
    call.forward_then(|| {
        // Open MPI can replace a request as it starts it.
        for (index, old) in known {
            if let Some(new) = requests.get(call, index).filter(|new| *new != old) {
                pending::rename(Owner::Request(old), Owner::Request(new), began);
            }
        }
    })
}

fn completes(call: &Call, requests: Requests, report: Report) -> i32 {
    let (began, known) = (Timestamp::now(), requests.with_holds(call));
    let code = call.forward();
    for (index, handle) in known {
        // A request that is done becomes the null request, after an error too, unless it persists.
        let owner = Owner::Request(handle);
        if requests.get(call, index) != Some(handle) {
            pending::end(owner..=owner, began);
        } else if code == SUCCESS && report.includes(call, index) {
            pending::deactivate(owner);
        }
    }
    code
}

impl Event {
    fn owner(self, call: &Call) -> Option<Owner> {
        Some(match self {
            Event::Window(arg) => Owner::Window(call.handle_at(arg, 0)?, 0),
            Event::Attachment { window, base } => {
                Owner::Window(call.handle(window)?, call.word(base))
            }
            Event::Epoch { window, rank } => {
                Owner::Epoch(call.handle(window)?, rank.map_or(i32::MIN, |rank| call.int(rank)))
            }
            Event::Split => Owner::File(call.word(0)),
            Event::SendBuffer => Owner::SendBuffer,
        })
    }

    fn ended_by(self, call: &Call) -> Option<std::ops::RangeInclusive<Owner>> {
        let first = self.owner(call)?;
        let last = match (self, first) {
            (Event::Window(_), Owner::Window(window, _)) => Owner::Window(window, u64::MAX),
            (Event::Epoch { rank: None, .. }, Owner::Epoch(window, _)) => {
                Owner::Epoch(window, i32::MAX)
            }
            _ => first,
        };
        Some(first..=last)
    }
}

impl Requests {
    fn get(self, call: &Call, index: usize) -> Option<u64> {
        match self {
            Requests::One => call.handle_at(0, index),
            Requests::Array => call.handle_at(1, index),
        }
    }

    /// The index and the handle of each that has mirrored buffers.
    fn with_holds(self, call: &Call) -> Vec<(usize, u64)> {
        let count = match self {
            Requests::One => 1,
            Requests::Array => usize::try_from(call.int(0)).unwrap_or(0),
        };
        let all = (0..count).map_while(|index| Some((index, self.get(call, index)?)));
        all.filter(|(_, handle)| pending::has(Owner::Request(*handle))).collect()
    }
}

impl Report {
    /// The call must have succeeded. `MPI_UNDEFINED` is negative in every implementation.
    fn includes(self, call: &Call, index: usize) -> bool {
        let number = |arg, nth| usize::try_from(call.int_at(arg, nth)?).ok();
        match self {
            Report::All => true,
            Report::AllIfFlag(flag) => call.int_at(flag, 0).is_some_and(|flag| flag != 0),
            Report::Index(arg) => number(arg, 0) == Some(index),
            Report::Indices { count, array } => {
                (0..number(count, 0).unwrap_or(0)).any(|nth| number(array, nth) == Some(index))
            }
        }
    }
}
