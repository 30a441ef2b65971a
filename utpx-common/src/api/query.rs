//! The calls that ask about a pointer or a range.

use super::Arg;

/// What an [`Op::Query`](super::Op::Query) asks for, and where it stores the answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Query {
    /// One pointer attribute.
    Attribute {
        out: Arg,
        attribute: Arg,
    },
    /// `count` pointer attributes, from an array of 32-bit numbers into an array of pointers.
    Attributes {
        count: Arg,
        attributes: Arg,
        outs: Arg,
    },
    /// The main attributes, in one structure of `size` bytes.
    Summary {
        out: Arg,
        size: u16,
    },
    SetAttribute,
    /// The start and the size of the allocation.
    AddressRange {
        start_out: Arg,
        size_out: Arg,
    },
    Size {
        out: Arg,
    },
    DevicePointer {
        out: Arg,
    },
    HostFlags {
        out: Arg,
    },
    /// One attribute of the `len` bytes at the pointer.
    RangeAttribute {
        out: Arg,
        out_size: Arg,
        attribute: Arg,
        len: Arg,
    },
    /// `count` of them, from three parallel arrays.
    RangeAttributes {
        outs: Arg,
        out_sizes: Arg,
        attributes: Arg,
        count: Arg,
        len: Arg,
    },
}
