//! Shorthands for the table's rows. The two vendors' functions often have the same parameters.

use super::Direction::DeviceToDevice;
use super::{
    Arg, Backing, Direction, Geometry, Kind, Memory, Observation, Op, Operand, Place, Query, Rows,
    Staging, Target,
};

/// `"name" + "suffix"` stands for the symbol both without and with the suffix.
macro_rules! symbols {
    ($($name:literal $(+ $suffix:literal)?),+ $(,)?) => {
        &[$($name $(, concat!($name, $suffix))?),+]
    };
}

/// Each row is `symbols => op`, followed by those fields of [`Function`](super::Function) that
/// differ from their defaults.
///
/// `"name" + "suffix"` is as in `symbols!`. `"name" / "suffix"` is the same, except that the symbol
/// with the suffix uses the per-thread default stream.
macro_rules! table {
    ($($($name:literal $(+ $suffix:literal)? $(/ $per_thread:literal)?),+
        => $op:expr $(, $field:ident: $value:expr)*;)+) => {
        &[$(Function {
            $($field: $value,)*
            ..Function::new(
                &[$(
                    ($name, false)
                    $(, (concat!($name, $suffix), false))?
                    $(, (concat!($name, $per_thread), true))?
                ),+],
                $op,
            )
        }),+]
    };
}

macro_rules! guards {
    ($($($name:literal $(+ $suffix:literal)?),+ => $($check:expr),+;)+) => {
        &[$((symbols!($($name $(+ $suffix)?),+), &[$($check),+])),+]
    };
}

/// A row for a call that is not decoded in full; see [`Op::Uses`].
macro_rules! uses {
    ($($operand:expr),+; $when:expr) => {
        Op::Uses { operands: &[$($operand),+], when: $when }
    };
}

pub(super) use {guards, symbols, table, uses};

pub const fn array(array: Arg, count: Arg, stride: u16) -> Operand {
    Operand::Array { array, count, stride }
}

pub const fn values(arg: Arg, count: Arg, size: u16) -> Staging {
    Staging::In { arg, count: Some(count), size }
}

/// `(out, size, ...)`
pub const fn alloc(memory: Memory) -> Op {
    Op::Alloc { memory, out: 0, size: 1, attach_flags: None }
}

/// `(out, size, flags)`
pub const ALLOC_MANAGED: Op =
    Op::Alloc { memory: Memory::Managed, out: 0, size: 1, attach_flags: Some(2) };

/// `(out, size, properties, ...)`
pub const ALLOC_PHYSICAL: Op = Op::AllocOpaque { out: 0, size: Some(1), properties: Some(2) };

/// `(out, ...)`
pub const ALLOC_ARRAY: Op = Op::AllocOpaque { out: 0, size: None, properties: None };

/// `(pointer, size, offset, handle, ...)`
pub const MAP_PHYSICAL: Op = Op::Map {
    memory: Memory::Device,
    pointer: 0,
    size: 1,
    backing: Some(Backing { offset: 2, handle: 3 }),
};

/// `(pointer, size, ...)`
pub const REGISTER_HOST: Op =
    Op::Map { memory: Memory::Pinned, pointer: 0, size: 1, backing: None };

/// `(dst, src, size, ...)`
pub const fn copy(direction: Direction, stream: Option<Arg>) -> Op {
    Op::Copy { direction, dst: Some(0), src: Some(1), size: 2, stream }
}

/// `(array, offset, src, size, ...)`
pub const fn to_array(direction: Direction, stream: Option<Arg>) -> Op {
    Op::Copy { direction, dst: None, src: Some(2), size: 3, stream }
}

/// `(dst, array, offset, size, ...)`
pub const fn from_array(direction: Direction, stream: Option<Arg>) -> Op {
    Op::Copy { direction, dst: Some(0), src: None, size: 3, stream }
}

/// `(array, offset, array, offset, size)`
pub const BETWEEN_ARRAYS: Op =
    Op::Copy { direction: DeviceToDevice, dst: None, src: None, size: 4, stream: None };

/// `(dst, device, src, device, size, ...)`
pub const fn peer(stream: Option<Arg>) -> Op {
    Op::Copy { direction: DeviceToDevice, dst: Some(0), src: Some(2), size: 4, stream }
}

/// `(pointer, value, count, ...)`
pub const fn memset(element: u8, stream: Option<Arg>) -> Op {
    Op::Memset { pointer: 0, value: 1, element, count: 2, rows: None, stream }
}

/// `(pointer, pitch, value, width, height, ...)`
pub const fn memset_2d(element: u8, stream: Option<Arg>) -> Op {
    Op::Memset {
        pointer: 0,
        value: 2,
        element,
        count: 3,
        rows: Some(Rows { pitch: 1, count: 4 }),
        stream,
    }
}

/// `(stream, function, data, ...)`
pub const fn host_function(with_status: bool) -> Op {
    Op::HostFunction { stream: 0, function: 1, data: 2, with_status }
}

/// `(pointer, size, device, stream)`
pub const PREFETCH: Op =
    Op::Prefetch { pointer: 0, size: 1, to: Target::Device(2), flags: None, stream: 3 };

/// `(pointer, size, location, flags, stream)`
pub const PREFETCH_V2: Op =
    Op::Prefetch { pointer: 0, size: 1, to: Target::Location(2), flags: Some(3), stream: 4 };

/// `(out, attribute, pointer)`
pub const POINTER_ATTRIBUTE: Op =
    Op::Query { pointer: 2, query: Query::Attribute { out: 0, attribute: 1 } };

/// `(count, attributes, outs, pointer)`
pub const POINTER_ATTRIBUTES: Op =
    Op::Query { pointer: 3, query: Query::Attributes { count: 0, attributes: 1, outs: 2 } };

/// `(start, size, pointer)`
pub const ADDRESS_RANGE: Op =
    Op::Query { pointer: 2, query: Query::AddressRange { start_out: 0, size_out: 1 } };

/// `(out, size, attribute, pointer, length)`
pub const RANGE_ATTRIBUTE: Op = Op::Query {
    pointer: 3,
    query: Query::RangeAttribute { out: 0, out_size: 1, attribute: 2, len: 4 },
};

/// `(outs, sizes, attributes, count, pointer, length)`
pub const RANGE_ATTRIBUTES: Op = Op::Query {
    pointer: 4,
    query: Query::RangeAttributes { outs: 0, out_sizes: 1, attributes: 2, count: 3, len: 5 },
};

/// `(handle, ...)`
pub const fn handle(kind: Kind) -> Op {
    Op::Observed(Observation::Handle { kind, handle: 0 })
}

/// `(out, ...)`
pub const fn new_handle(kind: Kind) -> Op {
    Op::Observed(Observation::NewHandle { kind, out: 0 })
}

/// `(out, ...)`, with the device in `device`.
pub const fn new_context(device: Arg, primary: bool) -> Op {
    Op::Observed(Observation::NewContext { out: 0, device, primary })
}

pub const GRID_IN_BLOCKS: bool = false;
pub const GRID_IN_THREADS: bool = true;

/// `(kernel, six dimensions, shared, stream, params, ...)`
pub const fn launch(grid_in_threads: bool, extra: Option<Arg>) -> Op {
    let geometry =
        Geometry::Words { grid: [1, 2, 3], block: [4, 5, 6], shared: 7, grid_in_threads };
    Op::Launch { kernel: 0, stream: Place::Arg(8), params: 9, extra, geometry }
}

/// `(configuration, kernel, params, ...)`
pub const fn configured_launch(extra: Option<Arg>) -> Op {
    let stream = Place::Field { arg: 0, offset: 32 };
    Op::Launch { kernel: 1, stream, params: 2, extra, geometry: Geometry::Config(0) }
}
