//! Copies and memsets that name mirrored memory.
//!
//! The library tells host from device by the address, whatever the function's name says. So the
//! bytes involved are put on the device, and the program's own call is made with the device's
//! addresses. Only those bytes move: the rest of the allocation keeps its state.

use utpx_common::api::{Arg, Direction, Rows, Shape, ShapeEnd};
use utpx_mirror::addr::{HostAddr, Span};
use utpx_mirror::{Access, Operand, Work};

use super::ffi::{Code, SUCCESS};
use super::session::Session;
use super::{forward, result};
use crate::hook::{Call, Pointer};
use crate::sanitizers;

/// Values of `CUmemorytype`.
const HOST: u32 = 1;
const ARRAY: u32 = 3;
const UNIFIED: u32 = 4;

/// How much of a copy's source is searched for pointers. A table of them is small, and searching is
/// slower than copying.
const MAX_SEARCHED: u64 = 4 << 20;

/// A copy whose ends are arguments.
pub struct Copy {
    pub direction: Direction,
    pub dst: Option<Arg>,
    pub src: Option<Arg>,
    pub extent: Extent,
    pub stream: Option<Arg>,
}

#[derive(Clone, Copy)]
pub enum Extent {
    Bytes(u64),
    /// Rows that hold this many bytes in all.
    Pitched(u64),
}

impl Copy {
    pub fn run(&self, session: &Session, call: &mut Call) -> Result<(), Code> {
        let direction = match self.direction {
            Direction::Kind(arg) => Direction::of_kind(call.word(arg) as u32),
            direction => direction,
        };
        let to_mirror = self.dst.is_some_and(|dst| session.in_arena(call.word(dst)).is_some());
        let to_host =
            !to_mirror && matches!(direction, Direction::DeviceToHost | Direction::HostToHost);
        let (Extent::Bytes(bytes) | Extent::Pitched(bytes)) = self.extent;
        if !to_host && let Some(source) = self.src.and_then(|src| call.pointer(src)) {
            search_source(session, source, bytes)?;
        }

        let len = matches!(self.extent, Extent::Bytes(_)).then_some(bytes);
        // Under `rewrite`, what may end on the device must be searched, and so go through a mirror.
        let unknown = !to_mirror && direction == Direction::Unified && !session.rewrites();
        if (to_host || unknown)
            && let Some(code) = len.and_then(|len| self.run_on_host(session, call, len))
        {
            return result(code);
        }
        let ends = [(self.src, Access::Read), (self.dst, Access::Write)];
        submit_words(session, call, &ends, len, self.stream)
    }

    /// A blocking copy out of memory that the host has need not go by way of the device.
    fn run_on_host(&self, session: &Session, call: &Call, len: u64) -> Option<Code> {
        let (to, from) = (call.word(self.dst?), session.in_arena(call.word(self.src?))?);
        if self.stream.is_some() {
            return None;
        }
        let (dialect, per_thread) = (&session.runtime.driver.dialect, call.symbol().per_thread());
        let mut code = SUCCESS;
        let on_host = session.mirror.read_on_host(Span::at(from, len), |offset, alias, len| {
            code = dialect.copy(to.wrapping_add(offset), alias.0, len, per_thread);
            code == SUCCESS
        });
        on_host.then_some(code)
    }
}

/// Under `rewrite`, looks for pointers to mirrors in host memory that is being copied to the GPU.
fn search_source(session: &Session, source: Pointer, len: u64) -> Result<(), Code> {
    const PIECE: usize = 8192;
    // The mirror searches its own pages.
    if !session.rewrites() || session.in_arena(source.address().0).is_some() {
        return Ok(());
    }
    let count = (len.min(MAX_SEARCHED) / 8) as usize;
    let mut words = vec![0; count.min(PIECE)];
    for first in (0..count).step_by(PIECE) {
        let wanted = PIECE.min(count - first);
        let read = source.element(first).try_read_into(&mut words[..wanted]);
        session.note_stored_pointers(&words[..read])?;
        if read < wanted {
            break;
        }
    }
    Ok(())
}

pub fn memset(
    session: &Session,
    call: &mut Call,
    pointer: Arg,
    element: u8,
    count: Arg,
    rows: Option<Rows>,
    stream: Option<Arg>,
) -> Result<(), Code> {
    let width = call.word(count).saturating_mul(element.into());
    let len = match rows.map(|rows| (call.word(rows.pitch), call.word(rows.count))) {
        None => width,
        Some((_, 0)) => 0,
        Some((pitch, rows)) => pitch.saturating_mul(rows - 1).saturating_add(width),
    };
    let start = session.in_arena(call.word(pointer));
    let is_short = |start: &HostAddr| len > 0 && len < start.0.wrapping_neg() % 8;
    if let Some(start) = start.filter(|start| rows.is_none() && is_short(start))
        && !session.runtime.driver.dialect.fills_short_ranges()
    {
        // The value follows the pointer.
        let pattern = &call.word(pointer + 1).to_ne_bytes()[..element.into()];
        return fill_by_copy(session, call, Span::at(start, len), pattern, stream);
    }
    submit_words(session, call, &[(Some(pointer), Access::Write)], Some(len), stream)
}

/// Stands in for a memset of less than a word.
fn fill_by_copy(
    session: &Session,
    call: &Call,
    span: Span,
    pattern: &[u8],
    stream: Option<Arg>,
) -> Result<(), Code> {
    let (driver, queue) = (&session.runtime.driver, session.runtime.stream_of(call, stream));
    let mut bytes = pattern.repeat(8);
    let from = bytes.as_mut_ptr() as u64;
    let operands = [Operand { start: span.start, len: Some(span.len()), access: Access::Write }];
    session.submit(Work::Transfer(&operands), queue, |admitted| {
        let queued =
            driver.dialect.queue_copy(admitted.translate(span.start.0), from, span.len(), queue);
        queued.err().map_or(SUCCESS, |error| error.code)
    })?;
    // A graph reads the bytes at each launch.
    if driver.is_capturing(queue) {
        sanitizers::leak(Box::new(bytes));
        return Ok(());
    }
    driver.wait_for_stream(queue).map_err(|error| error.code)
}

/// A call whose pointers are arguments, each to `len` bytes or to any part of its allocation.
fn submit_words(
    session: &Session,
    call: &mut Call,
    pointers: &[(Option<Arg>, Access)],
    len: Option<u64>,
    stream: Option<Arg>,
) -> Result<(), Code> {
    let pointers = || pointers.iter().filter_map(|(arg, access)| Some(((*arg)?, *access)));
    let operands: Vec<_> = pointers()
        .filter_map(|(arg, access)| operand(session, call.word(arg), len, access))
        .collect();
    if operands.is_empty() {
        return forward(call);
    }
    session.transfer(Work::Transfer(&operands), call, stream, |call, admitted| {
        pointers().for_each(|(arg, _)| call.set_word(arg, admitted.translate(call.word(arg))));
    })
}

pub fn batch(
    session: &Session,
    call: &mut Call,
    arrays: [Arg; 3],
    count: Arg,
    stream: Arg,
) -> Result<(), Code> {
    let stage = |arg| call.array(arg, call.word(count));
    let [Some(mut dsts), Some(mut srcs), Some(mut sizes)] = arrays.map(stage) else {
        return forward(call);
    };
    for (index, len) in sizes.words().iter().enumerate() {
        if let Some(source) = call.pointer(arrays[1]).and_then(|srcs| srcs.element(index).follow())
        {
            search_source(session, source, *len)?;
        }
    }
    let mut operands = Vec::new();
    for (pointers, access) in [(&srcs, Access::Read), (&dsts, Access::Write)] {
        let ranges = pointers.words().iter().zip(sizes.words());
        operands
            .extend(ranges.filter_map(|(word, len)| operand(session, *word, Some(*len), access)));
    }
    for (arg, array) in arrays.into_iter().zip([&mut dsts, &mut srcs, &mut sizes]) {
        call.set_word(arg, array.address());
    }
    if operands.is_empty() {
        return forward(call);
    }
    session.transfer(Work::Transfer(&operands), call, Some(stream), |_, admitted| {
        for word in dsts.words_mut().iter_mut().chain(srcs.words_mut()) {
            *word = admitted.translate(*word);
        }
    })
}

pub fn shaped(
    session: &Session,
    call: &mut Call,
    shape: &Shape,
    params: Arg,
    stream: Option<Arg>,
) -> Result<(), Code> {
    let Some(pointer) = call.pointer(params) else { return forward(call) };
    let mut staged = pointer.stage(shape.size.into());
    let index = |offset: u16| usize::from(offset) / 8;
    let mirrored = |(end, access): (&ShapeEnd, Access)| {
        let index = match staged.words()[index(end.memory_type)] as u32 {
            HOST => index(end.host),
            ARRAY => return None,
            _ => index(end.device),
        };
        Some((operand(session, staged.words()[index], None, access)?, index))
    };
    let source = match staged.words()[index(shape.src.memory_type)] as u32 {
        HOST => Some(shape.src.host),
        UNIFIED => Some(shape.src.device),
        _ => None,
    };
    if let Some(source) = source.and_then(|field| pointer.offset(field.into()).follow()) {
        let extents = [Some(shape.width), Some(shape.height), shape.depth].into_iter().flatten();
        let len = extents.map(|field| staged.words()[index(field)]).fold(1, u64::saturating_mul);
        search_source(session, source, len)?;
    }
    let ends = [(&shape.src, Access::Read), (&shape.dst, Access::Write)];
    let (operands, indices): (Vec<_>, Vec<_>) = ends.into_iter().filter_map(mirrored).unzip();
    call.set_word(params, staged.address());
    if operands.is_empty() {
        return forward(call);
    }
    session.transfer(Work::Transfer(&operands), call, stream, |_, admitted| {
        for index in indices {
            staged.words_mut()[index] = admitted.translate(staged.words()[index]);
        }
    })
}

fn operand(session: &Session, word: u64, len: Option<u64>, access: Access) -> Option<Operand> {
    session.in_arena(word).map(|start| Operand { start, len, access })
}
