//! The vocabulary of the API table: what a call does, and where its operands are.

use super::Kind;

/// A machine word of a call: 0 to 5 are the argument registers, 6 and up are on the stack.
pub type Arg = u8;

/// No function in the table takes more words than this.
pub const MAX_ARGS: usize = 16;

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

/// Where a word is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Arg(Arg),
    /// At `offset` in the structure that the argument points to.
    Field {
        arg: Arg,
        offset: u16,
    },
}

/// Byte offsets in a structure that describes a 2D or 3D copy.
#[derive(Debug, PartialEq, Eq)]
pub struct Shape {
    pub size: u16,
    pub src: ShapeEnd,
    pub dst: ShapeEnd,
    /// Width in bytes and height; with `depth`, their product is the bytes copied.
    pub width: u16,
    pub height: u16,
    pub depth: Option<u16>,
}

/// One end of a [`Shape`]: a 32-bit `CUmemorytype`, and the two pointers it chooses between.
#[derive(Debug, PartialEq, Eq)]
pub struct ShapeEnd {
    pub memory_type: u16,
    pub host: u16,
    pub device: u16,
}

/// The rows of a pitched memset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    pub pitch: Arg,
    pub count: Arg,
}

/// Where a call that is not decoded in full can name the program's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    Pointer(Arg),
    /// Any word of the `size`-byte structure that the argument points to.
    Struct {
        arg: Arg,
        size: u16,
    },
    /// The same, for a structure that has grown to as much as `max` bytes in later versions.
    Grown {
        arg: Arg,
        size: u16,
        max: u16,
    },
    /// Any word of an array of structures; the low 32 bits of `count` are its length.
    Array {
        array: Place,
        count: Place,
        stride: u16,
    },
}

impl Operand {
    /// The operations of the `CUDA_BATCH_MEM_OP_NODE_PARAMS` that `arg` points to, `at` bytes in.
    pub const fn node_operations(arg: Arg, at: u16) -> Operand {
        Operand::Array {
            array: Place::Field { arg, offset: at + 16 },
            count: Place::Field { arg, offset: at + 8 },
            stride: 48,
        }
    }
}

/// When the GPU uses what a call gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    DefaultStream,
    InStream(Arg),
    /// In a launch to come: the call only describes a texture, a graph's node or the like.
    Later,
}

/// Byte offsets in the structure that describes a graph's kernel node.
#[derive(Debug, PartialEq, Eq)]
pub struct KernelNode {
    pub size: u16,
    /// The first of these that is not null is the kernel.
    pub kernel: &'static [u16],
    pub params: u16,
    pub extra: u16,
}

/// What a graph node's parameter structure describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Node {
    Kernel(&'static KernelNode),
    /// Any kind of node: the structure starts with its type. `operations` is the type of a batch
    /// of memory operations.
    Tagged {
        kernel: &'static KernelNode,
        operations: Option<u32>,
    },
}

/// Where a module's code comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Module {
    /// The argument is a path.
    File(Arg),
    /// The argument points to the code, and its length is not given.
    Image(Arg),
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

/// Where a launch gives its grid, its block and its bytes of shared memory, in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Geometry {
    /// One word each, from word 1 on.
    Words,
    /// The same, with the grid in threads and not in blocks.
    Threads,
    /// From word 1 on, with a `dim3` by value for the grid and one for the block. The kernel's
    /// arguments come before the shared memory.
    Dim3,
    /// As seven 32-bit fields, at the start of the structure that word 0 points to.
    Config,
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
    /// Takes device memory that has no address, such as an array, and stores a handle through word 0.
    AllocOpaque {
        size: Option<Arg>,
    },
    /// Frees an allocation. `host` marks the function that frees pinned memory only.
    Free {
        pointer: Arg,
        host: bool,
    },
    /// Makes an address range of the caller's choice into memory of this kind.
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
    /// Blocks until GPU work ends.
    Wait,
    /// Succeeds if GPU work has ended.
    Poll,
    /// Moves managed memory ahead of its use.
    Prefetch {
        pointer: Arg,
        size: Arg,
    },
    /// Says how managed memory will be used.
    Advise {
        pointer: Arg,
        size: Arg,
    },
    /// Prefetches or discards the `count` managed ranges that start at the array `pointers`.
    HintBatch {
        pointers: Arg,
        count: Arg,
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
