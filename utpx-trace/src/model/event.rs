//! What the model is told.

use std::rc::Rc;

use utpx_common::api::{Memory, Symbol};
use utpx_common::event::Lost;

/// A handle's meaning holds for one `generation`; unloading code starts the next.
#[derive(Debug)]
pub enum Event {
    /// A call succeeded, when the process had made `launches` launches.
    Call { launches: u64, effect: Effect },
    /// Some of the copies of one call to `symbol`.
    Batch { symbol: &'static str, copies: Vec<Copied> },
    /// The program asked for the kernel `name` and got `handle`, or registered it as that.
    Lookup { handle: u64, generation: u64, name: Rc<[u8]> },
    /// The program got `handle` for the kernel that it knows as `of`.
    Alias { handle: u64, of: u64 },
    /// A handle's first launch in a generation. `guess` was found through it, and may be garbage.
    Sighting { handle: u64, generation: u64, earlier_launches: u64, guess: Rc<[u8]> },
}

/// `time` is when a call returned and `entered` when it began.
#[derive(Debug)]
pub enum Effect {
    Allocated {
        memory: Memory,
        address: u64,
        bytes: u64,
        outlives_context: bool,
        time: u64,
    },
    /// Ends the allocation at `address`, and any other that starts within `bytes` of it.
    Freed {
        address: u64,
        bytes: u64,
        entered: u64,
    },
    ContextEnded {
        entered: u64,
    },
    Copied(Copied),
    Prefetched,
}

#[derive(Clone, Copy, Debug)]
pub struct Copied {
    pub dst: End,
    pub src: End,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum End {
    Host,
    Device,
    /// Wherever this address is.
    At(u64),
}

/// What the kernel counted for a process.
#[derive(Debug, Default)]
pub struct Counters {
    pub tallies: Vec<Tally>,
    /// Each kernel handle, with its launches.
    pub handles: Vec<(u64, u64)>,
    /// Of kernels and of graphs.
    pub launches: u64,
    pub lost: Lost,
}

#[derive(Debug)]
pub struct Tally {
    pub symbol: &'static Symbol,
    pub outcome: Outcome,
    pub calls: u64,
    /// Zero but for calls that returned success.
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    /// `watched` says whether the function has a return probe.
    Entered {
        watched: bool,
    },
    Returned {
        status: i32,
    },
}
