//! Where a call's operands are: in its words, or in the structures that those point to.

/// A machine word of a call: 0 to 5 are the argument registers, 6 and up are on the stack.
pub type Arg = u8;

/// No function in the table takes more words than this.
pub const MAX_ARGS: usize = 16;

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

/// Host memory that the library uses during a call with GPU work, besides what its `Op` names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Staging {
    /// It reads `count` values of `size` bytes, or one.
    In { arg: Arg, count: Option<Arg>, size: u16 },
    /// It may store the index of the operation that failed.
    Index(Arg),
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
