//! The vocabulary of the API table: what a call does.

use super::{Arg, Geometry, Kind, Module, Node, Operand, Place, Rows, Shape};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Memory {
    Device,
    Managed,
    /// Page-locked host memory, allocated or registered.
    Pinned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    HostToDevice,
    DeviceToHost,
    DeviceToDevice,
    HostToHost,
    /// The pointers decide.
    Unified,
    /// The argument is a `hipMemcpyKind` or an `XPUMemcpyKind`.
    Kind(Arg),
}

impl Direction {
    /// `kind` is an `XPUMemcpyKind`.
    pub fn of_xpu_kind(kind: u32) -> Direction {
        match kind {
            0 => Direction::DeviceToHost,
            1 => Direction::HostToDevice,
            2 => Direction::DeviceToDevice,
            _ => Direction::Unified,
        }
    }

    /// `kind` is a `hipMemcpyKind`.
    pub fn of_kind(kind: u32) -> Direction {
        match kind {
            0 => Direction::HostToHost,
            1 => Direction::HostToDevice,
            2 => Direction::DeviceToHost,
            3 => Direction::DeviceToDevice,
            _ => Direction::Unified,
        }
    }
}

/// What frees an allocation, besides the call that the program makes for that purpose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    /// The end of the context that was current when it was made.
    Context,
    /// It is stream-ordered: it comes from a device's memory pool, and outlives the context.
    Pool,
    /// It is a mapping of physical memory, which belongs to the device and outlives the context.
    Mapping,
}

/// When the GPU uses what a call gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    DefaultStream,
    InStream(Arg),
    /// In a launch to come: the call only describes a texture, a graph's node or the like.
    Later,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Teardown {
    /// Destroys the context in word 0.
    Context,
    /// Destroys the primary context of the device in word 0.
    Reset,
    /// Drops a reference to the primary context of the device in word 0; the last destroys it.
    Release,
    /// Resets the calling thread's current device.
    Current,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Query {
    Attribute,
    Attributes,
    /// The main attributes, in one structure.
    Summary,
    SetAttribute,
    AddressRange,
    Size,
    DevicePointer,
    HostFlags,
    RangeAttribute,
    RangeAttributes,
}

/// How a hint says where memory will be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// By a device's number, or -1 for the host.
    Device,
    /// By a `CUmemLocation` or a `hipMemLocation`.
    Location,
    Stream,
}

/// The work that an [`Op::Wait`] waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    /// All in the context that the argument names. With none, or a null one, that is the thread's.
    Context(Option<Arg>),
    /// All in the stream that the argument names.
    Stream(Arg),
    /// What came before an event, which can lie before the end of its stream.
    Event,
}

/// What a call does that only the tracer cares about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Observation {
    /// Makes the device in word 0 the thread's.
    SetDevice,
    /// Stores the thread's device through word 0.
    GetDevice,
    /// Stores through word 0 a context of `device`. A primary one is shared, and is not pushed.
    NewContext {
        device: Arg,
        primary: bool,
    },
    /// Puts the context in word 0 in place of the thread's.
    SetContext,
    /// Puts it on top of the thread's.
    PushContext,
    PopContext,
    /// Launches the kernel in word 0.
    Launch,
    /// Acts on the handle in word 0.
    Handle(Kind),
    /// Stores a handle through word 0.
    NewHandle(Kind),
    /// Stores through word 0 a handle that can be mapped, and adds no memory: that of another
    /// process's, or of a multicast group.
    ImportMemory,
    /// Stores through word 0 another reference to the memory that is mapped at word 1.
    RetainMemory,
    /// Drops a reference to the memory whose handle is in word 0.
    ReleaseMemory,
}

/// What a call does. A `stream` of `None` is the default stream, in a call that may block.
#[derive(Debug, PartialEq, Eq)]
pub enum Op {
    /// Stores the address of `size` new bytes through `out`.
    Alloc {
        memory: Memory,
        out: Arg,
        size: Arg,
    },
    /// Device memory: stores an address through `out` and a pitch through `pitch_out`.
    AllocPitched {
        out: Arg,
        pitch_out: Arg,
        height: Arg,
    },
    /// Device memory: stores an address, then a pitch, in the structure that `out` points to.
    AllocVolume {
        out: Arg,
        height: Arg,
        depth: Arg,
    },
    /// Takes memory that has no address, and stores a handle through word 0. With a `size` it can be
    /// mapped, and word 2 points to its properties. Without one it is an array.
    AllocOpaque {
        size: Option<Arg>,
    },
    /// Frees an allocation. `host` marks the function that frees pinned memory only.
    Free {
        pointer: Arg,
        host: bool,
    },
    /// Makes an address range of the caller's choice into memory of this kind. Device memory is
    /// that of the handle in word 3, from the offset in word 2.
    Map {
        memory: Memory,
        pointer: Arg,
        size: Arg,
    },
    /// Undoes the `Map` at `pointer`, or all of those within `size` bytes of it.
    Unmap {
        pointer: Arg,
        size: Option<Arg>,
    },
    /// A linear copy. An end without a pointer is an opaque array or a symbol, on the device.
    Copy {
        direction: Direction,
        dst: Option<Arg>,
        src: Option<Arg>,
        size: Arg,
        stream: Option<Arg>,
    },
    /// A 2D copy of `height` rows of `width` bytes.
    CopyPitched {
        direction: Direction,
        dst: Option<Arg>,
        src: Option<Arg>,
        width: Arg,
        height: Arg,
        stream: Option<Arg>,
    },
    /// A 2D or 3D copy, described by the structure that `params` points to.
    CopyShaped {
        shape: &'static Shape,
        params: Arg,
        stream: Option<Arg>,
    },
    /// `count` unified copies, from three parallel arrays of words.
    CopyBatch {
        dsts: Arg,
        srcs: Arg,
        sizes: Arg,
        count: Arg,
        stream: Arg,
    },
    /// Sets `count` elements of `element` bytes, in each of `rows` if there are any.
    Memset {
        pointer: Arg,
        element: u8,
        count: Arg,
        rows: Option<Rows>,
        stream: Option<Arg>,
    },
    /// Launches a kernel. `params` is an array of pointers to its arguments; `extra`, their
    /// packed form.
    Launch {
        kernel: Arg,
        stream: Place,
        params: Arg,
        extra: Option<Arg>,
        geometry: Geometry,
    },
    /// Launches kernels in a form that is not decoded.
    LaunchIndirect,
    GraphLaunch {
        stream: Arg,
    },
    /// Adds a node to a graph, or changes one.
    GraphNode {
        node: Node,
        params: Arg,
    },
    /// Queues, in the stream in word 0, the function in word 1 with the data in word 2. With
    /// `with_status`, the function takes the stream and a status before that data.
    HostFunction {
        with_status: bool,
    },
    /// Adds a graph's host node, or changes one. `params` points to its function and data.
    HostNode {
        params: Arg,
    },
    /// Stores a graph node's parameters through `params`. A host node's lie `at` bytes in.
    ReadNode {
        params: Arg,
        at: u16,
    },
    /// Blocks until GPU work ends. Its row says which, as an [`Awaited`].
    Wait,
    /// Succeeds if GPU work has ended.
    Poll,
    /// Moves managed memory ahead of its use.
    Prefetch {
        pointer: Arg,
        size: Arg,
        to: Target,
    },
    /// Says how managed memory will be used.
    Advise {
        pointer: Arg,
        size: Arg,
        to: Target,
    },
    /// Prefetches or discards managed ranges. Words 0 to 2 are their starts, sizes and number.
    HintBatch {
        prefetch: bool,
    },
    /// Loads a module, and stores its handle through `out`.
    Load {
        out: Arg,
        module: Module,
    },
    /// Stores through `out` the handle of the module's kernel whose name `name` points to.
    KernelByName {
        out: Arg,
        module: Arg,
        name: Arg,
    },
    /// Makes `kernel` a handle of the kernel whose name `name` points to. Returns no status.
    KernelRegister {
        kernel: Arg,
        name: Arg,
    },
    /// Stores through `out` another handle of the kernel `kernel`.
    KernelByHandle {
        out: Arg,
        kernel: Arg,
    },
    /// Unloads the module in word 0, whose kernels' handles may then be reused.
    Unload,
    /// The same for the registered kernels of one translation unit. Returns no status.
    Unregister,
    /// Ends a context, with its allocations.
    Teardown(Teardown),
    /// Destroys the stream in word 0; its queued work goes on.
    StreamDestroy,
    /// The stream in word 0 starts recording its work into a graph.
    BeginCapture,
    /// Asks what a pointer is.
    Query(Query),
    /// Lets the GPU use the device addresses in `operands`.
    Uses {
        operands: &'static [Operand],
        when: When,
    },
    /// The agent does not route it.
    Observed(Observation),
}

impl Op {
    /// Whether it is a copy or a memset that takes no stream.
    pub(super) const fn transfers_in_default_stream(&self) -> bool {
        matches!(
            self,
            Op::Copy { stream: None, .. }
                | Op::CopyPitched { stream: None, .. }
                | Op::CopyShaped { stream: None, .. }
                | Op::Memset { stream: None, .. }
                | Op::Uses { when: When::DefaultStream, .. }
        )
    }
}
