//! What the model is told.
//!
//! Recordings store these types; see `recording` for how they may change.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use utpx_common::api::{Memory, SYMBOLS, Symbol};

use super::Frame;
use crate::text::Raw;

/// A handle's meaning holds for one `generation`; unloading code starts the next.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    Call(Call),
    /// Some of the copies of one call.
    Batch {
        function: Function,
        copies: Vec<Transfer>,
    },
    /// The program asked for the kernel `name` and got `handle`, or registered it as that.
    Lookup {
        handle: u64,
        generation: u64,
        name: Raw,
    },
    /// A handle's first launch in a generation. `guess` was found through it, and may be garbage.
    #[serde(rename = "Sighting")]
    FirstLaunch {
        handle: u64,
        generation: u64,
        earlier_launches: u64,
        guess: Raw,
    },
    /// Defines the next stack, innermost frame first. They are numbered from zero.
    Stack(Vec<Frame>),
    /// The process became another program, after at most this many launches: the count is read
    /// later, and may include the new program's.
    Exec {
        launches: u64,
    },
    ThreadEnded(u32),
    ReturnFault(ReturnFault),
}

/// A thread did what a return probe does not allow for, inside `function` if that is known.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ReturnFault {
    pub cause: FaultCause,
    pub function: Option<Function>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FaultCause {
    /// It switched stacks, and the process gets no more return probes. No harm was done.
    Switched,
    /// The kernel gave it another call's return address, or had none and sent SIGILL.
    Misdirected,
    Aborted,
    ThreadEnded,
}

/// A row of the API table. It is stored by name, so no row may ever leave the table.
#[derive(Clone, Copy, Debug)]
pub struct Function(pub &'static Symbol);

#[derive(Debug, Serialize, Deserialize)]
pub struct Call {
    pub function: Function,
    pub thread: u32,
    /// When it began, in nanoseconds on the trace's clock.
    pub entered: u64,
    pub nanoseconds: u64,
    /// `None` without a return probe.
    pub status: Option<i32>,
    /// How many launches the process had made by its end.
    pub launches: u64,
    pub action: Action,
    pub stack: Option<u32>,
}

/// What a call was asked to do. What it gives back is zero unless it succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    Allocate {
        #[serde(with = "MemoryName")]
        memory: Memory,
        address: u64,
        bytes: u64,
        /// It is a pool's: it belongs to the device, and not to a context.
        pooled: bool,
    },
    /// Device memory without an address, such as an array.
    AllocateOpaque {
        handle: u64,
        bytes: u64,
    },
    /// Ends the allocation at `address`, and any other that starts within `bytes` of it.
    Free {
        address: u64,
        bytes: u64,
    },
    /// A `stream` of `None` is a call that may block.
    Copy {
        copied: Transfer,
        stream: Option<u64>,
    },
    Set {
        address: u64,
        bytes: u64,
        stream: Option<u64>,
    },
    Launch {
        kernel: u64,
        shape: Option<Shape>,
    },
    LaunchGraph {
        graph: u64,
        stream: u64,
    },
    Prefetch {
        address: u64,
        bytes: u64,
    },
    Advise {
        address: u64,
        bytes: u64,
    },
    /// The thread's device is now this one.
    UseDevice(u32),
    NewContext {
        context: u64,
        device: u32,
        primary: bool,
    },
    SetContext(u64),
    PushContext(u64),
    PopContext,
    EndContext(u64),
    /// Ends the primary context of a device; of the thread's, if none is given.
    ResetDevice(Option<u32>),
    /// Gives the handle of a kernel: the one known as `of`, or else one that was named.
    FindKernel {
        handle: u64,
        of: Option<u64>,
    },
    Use(u64),
    Create(u64),
    /// Memory that lives until its handle is released and its last mapping is gone.
    CreateMemory {
        #[serde(with = "MemoryName")]
        memory: Memory,
        device: Option<u32>,
        handle: u64,
        bytes: u64,
    },
    /// Gives a handle to memory that is counted where it was created.
    ImportMemory(u64),
    /// Gives another reference to the memory that is mapped at `address`.
    RetainMemory {
        address: u64,
        handle: u64,
    },
    ReleaseMemory(u64),
    /// A [`Action::Free`] undoes it.
    MapMemory {
        address: u64,
        bytes: u64,
        offset: u64,
        handle: u64,
    },
    /// An allocation of managed memory, whose result is not known.
    RequestManaged {
        bytes: u64,
    },
    /// It has no arguments, or they are not decoded or could not be read.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    /// In blocks.
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfer {
    pub dst: Endpoint,
    pub src: Endpoint,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Endpoint {
    Host(u64),
    Device(u64),
    /// An array or a variable, on the device.
    Opaque,
    /// Wherever this address is.
    At(u64),
}

/// What the kernel has counted for a process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub tallies: Vec<Tally>,
    /// Each kernel handle, with its launches.
    pub handles: Vec<(u64, u64)>,
    /// Of kernels and of graphs.
    pub launches: u64,
    pub lost: Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub function: Function,
    pub outcome: Outcome,
    pub calls: u64,
    /// Zero but for calls that returned success.
    pub bytes: u64,
    pub nanoseconds: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Outcome {
    /// `watched` says whether the function has a return probe.
    Entered {
        watched: bool,
    },
    Returned {
        status: i32,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Memory", rename_all = "lowercase")]
pub enum MemoryName {
    Device,
    Managed,
    Pinned,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lost {
    pub events: u64,
    pub updates: u64,
    pub operands: u64,
    pub calls: u64,
    pub stacks: u64,
    #[serde(default)]
    pub returns: u64,
}

impl From<utpx_common::event::Lost> for Lost {
    fn from(lost: utpx_common::event::Lost) -> Self {
        let utpx_common::event::Lost { events, updates, operands, calls, stacks, returns } = lost;
        Self { events, updates, operands, calls, stacks, returns }
    }
}

impl Function {
    pub fn named(name: &str) -> Option<Self> {
        static ROWS: LazyLock<HashMap<&str, &Symbol>> =
            LazyLock::new(|| SYMBOLS.iter().map(|symbol| (symbol.name, symbol)).collect());
        ROWS.get(name).copied().map(Self)
    }
}

impl std::ops::Deref for Function {
    type Target = Symbol;

    fn deref(&self) -> &Symbol {
        self.0
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Serialize for Function {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(self.name)
    }
}

impl<'de> Deserialize<'de> for Function {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Self::named(<&str>::deserialize(input)?)
            .ok_or_else(|| de::Error::custom("unknown function"))
    }
}

impl Call {
    pub fn succeeded(&self) -> bool {
        self.status == Some(0)
    }

    pub fn ended(&self) -> u64 {
        self.entered.saturating_add(self.nanoseconds)
    }
}

impl Action {
    /// What it allocates, maps, unmaps, copies, sets or hints at.
    pub fn bytes(&self) -> u64 {
        match *self {
            Self::Allocate { bytes, .. }
            | Self::CreateMemory { bytes, .. }
            | Self::MapMemory { bytes, .. }
            | Self::RequestManaged { bytes }
            | Self::Free { bytes, .. }
            | Self::Copy { copied: Transfer { bytes, .. }, .. }
            | Self::Set { bytes, .. }
            | Self::Prefetch { bytes, .. }
            | Self::Advise { bytes, .. } => bytes,
            _ => 0,
        }
    }
}
