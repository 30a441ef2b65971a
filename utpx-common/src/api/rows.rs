//! Shorthands for the table's rows. The two vendors' functions often have the same parameters.

use super::Direction::DeviceToDevice;
use super::{Arg, Direction, Geometry, Op, Operand, Place, Rows, Staging};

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
    Operand::Array { array: Place::Arg(array), count: Place::Arg(count), stride }
}

pub const fn values(arg: Arg, count: Arg, size: u16) -> Staging {
    Staging::In { arg, count: Some(count), size }
}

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
    Op::Memset { pointer: 0, element, count: 2, rows: None, stream }
}

/// `(pointer, pitch, value, width, height, ...)`
pub const fn memset_2d(element: u8, stream: Option<Arg>) -> Op {
    Op::Memset { pointer: 0, element, count: 3, rows: Some(Rows { pitch: 1, count: 4 }), stream }
}

/// `(kernel, six dimensions, shared, stream, params, ...)`
pub const fn launch(geometry: Geometry, extra: Option<Arg>) -> Op {
    Op::Launch { kernel: 0, stream: Place::Arg(8), params: 9, extra, geometry }
}
