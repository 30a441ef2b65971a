//! Copies and memsets that name mirrored memory.
//!
//! The driver tells host from device by the address, whatever the function's name says. So the
//! bytes involved are put on the device, and the program's own call is made with the device's
//! addresses. Only those bytes move: the rest of the allocation keeps its state.

use utpx_common::api::{Arg, Direction, Rows, Shape, ShapeEnd};

use super::driver::{Code, Driver, SUCCESS};
use super::session::{Admitted, Session, stream_of};
use super::{forward, result};
use crate::addr::Span;
use crate::hook::{Call, Pointer, Staged};
use crate::mirror::{Access, Operand, Work};

/// Values of `CUmemorytype`.
const HOST: u32 = 1;
const ARRAY: u32 = 3;

/// More copies than this in a batch are the driver's to refuse.
const MAX_BATCH: u64 = 1 << 24;

pub struct Linear {
    pub direction: Direction,
    pub dst: Option<Arg>,
    pub src: Option<Arg>,
    pub size: Arg,
    pub stream: Option<Arg>,
}

impl Linear {
    pub fn run(&self, driver: &Driver, session: &Session, call: &mut Call) -> Result<(), Code> {
        let len = call.word(self.size);
        if let Some(code) = self.run_on_host(driver, session, call, len) {
            return result(code);
        }
        let ends = [(self.src, Access::Read), (self.dst, Access::Write)];
        submit_words(session, call, &ends, len, self.stream)
    }

    /// A blocking copy out of memory that the host has need not go by way of the device.
    fn run_on_host(
        &self,
        driver: &Driver,
        session: &Session,
        call: &Call,
        len: u64,
    ) -> Option<Code> {
        let (to, from) = (call.word(self.dst?), session.in_arena(call.word(self.src?))?);
        let may_end_on_host =
            matches!(self.direction, Direction::DeviceToHost | Direction::Unified);
        if self.stream.is_some() || !may_end_on_host || session.in_arena(to).is_some() {
            return None;
        }
        let mut code = SUCCESS;
        let on_host = session.mirror.read_on_host(Span::at(from, len), |offset, alias, len| {
            code = driver.copy(to.wrapping_add(offset), alias.0, len, call.symbol().per_thread());
            code == SUCCESS
        });
        on_host.then_some(code)
    }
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
    submit_words(session, call, &[(Some(pointer), Access::Write)], len, stream)
}

/// A call whose pointers are arguments, each to `len` bytes.
fn submit_words(
    session: &Session,
    call: &mut Call,
    pointers: &[(Option<Arg>, Access)],
    len: u64,
    stream: Option<Arg>,
) -> Result<(), Code> {
    let pointers = || pointers.iter().filter_map(|(arg, access)| Some(((*arg)?, *access)));
    let operands: Vec<_> = pointers()
        .filter_map(|(arg, access)| operand(session, call.word(arg), Some(len), access))
        .collect();
    if operands.is_empty() {
        return forward(call);
    }
    session.submit(Work::Transfer(&operands), stream_of(call, stream), |admitted| {
        pointers().for_each(|(arg, _)| call.set_word(arg, admitted.translate(call.word(arg))));
        call.forward()
    })
}

pub fn batch(
    session: &Session,
    call: &mut Call,
    arrays: [Arg; 3],
    count: Arg,
    stream: Arg,
) -> Result<(), Code> {
    let count = call.word(count);
    let stage = |arg| {
        call.pointer(arg).filter(|_| count <= MAX_BATCH).map(|it| it.stage(count as usize * 8))
    };
    let [Some(mut dsts), Some(mut srcs), Some(mut sizes)] = arrays.map(stage) else {
        return forward(call);
    };
    let mut operands = Vec::new();
    for (pointers, access) in [(&srcs, Access::Read), (&dsts, Access::Write)] {
        let ranges = pointers.words().iter().zip(sizes.words());
        operands
            .extend(ranges.filter_map(|(word, len)| operand(session, *word, Some(*len), access)));
    }
    if operands.is_empty() {
        return forward(call);
    }
    session.submit(Work::Transfer(&operands), stream_of(call, Some(stream)), |admitted| {
        for word in dsts.words_mut().iter_mut().chain(srcs.words_mut()) {
            *word = admitted.translate(*word);
        }
        for (arg, array) in arrays.into_iter().zip([&mut dsts, &mut srcs, &mut sizes]) {
            call.set_word(arg, array.address());
        }
        call.forward()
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
    let mut copy = Shaped::stage(session, pointer, shape.size.into(), shape, 0);
    let operands = copy.operands.clone();
    if operands.is_empty() {
        return forward(call);
    }
    session.submit(Work::Transfer(&operands), stream_of(call, stream), |admitted| {
        call.set_word(params, copy.finish(admitted));
        call.forward()
    })
}

/// A private copy of a structure that describes a 2D or 3D copy.
pub struct Shaped {
    staged: Staged,
    /// The mirrored ends. Each stands for its whole allocation.
    pub operands: Vec<Operand>,
    /// The index of each one's word.
    indices: Vec<usize>,
}

impl Shaped {
    /// The description lies `at` bytes into a structure of `len` bytes.
    pub fn stage(session: &Session, params: Pointer, len: usize, shape: &Shape, at: u16) -> Shaped {
        let staged = params.stage(len);
        let index = |offset: u16| usize::from(at + offset) / 8;
        let mirrored = |(end, access): (&ShapeEnd, Access)| {
            let index = match staged.words()[index(end.memory_type)] as u32 {
                HOST => index(end.host),
                ARRAY => return None,
                _ => index(end.device),
            };
            Some((operand(session, staged.words()[index], None, access)?, index))
        };
        let ends = [(&shape.src, Access::Read), (&shape.dst, Access::Write)];
        let (operands, indices) = ends.into_iter().filter_map(mirrored).unzip();
        Shaped { staged, operands, indices }
    }

    /// Translates the ends, and returns the address to pass in place of the program's structure.
    pub fn finish(&mut self, admitted: &Admitted<'_>) -> u64 {
        for index in &self.indices {
            let word = &mut self.staged.words_mut()[*index];
            *word = admitted.translate(*word);
        }
        self.staged.address()
    }
}

fn operand(session: &Session, word: u64, len: Option<u64>, access: Access) -> Option<Operand> {
    session.in_arena(word).map(|start| Operand { start, len, access })
}
