//! Prefetches, advice and attachments for the agent's allocations. A valid one is accepted and
//! ignored, since the mirror moves data when it is needed. Any other gets the library's code.
//!
//! The library cannot simply be given the call: it does not know the memory for managed.

use std::path::Path;

use utpx_common::api::{Arg, Target};
use utpx_mirror::addr::{HostAddr, PAGE, Span};

use super::driver::{Context, Stream};
use super::ffi::{Code, INVALID_CONTEXT, INVALID_DEVICE, INVALID_VALUE};
use super::{Runtime, forward, query};
use crate::hook::{Call, Staged};

/// Advice that names no location: to set and unset read-mostly, and to unset the preferred one.
const WITHOUT_LOCATION: [u32; 3] = [1, 2, 4];
/// To set and unset who accesses the range.
const ACCESSED_BY: [u32; 2] = [5, 6];

const ATTACH_FLAGS: [u32; 3] = [1, 2, ATTACH_SINGLE];
const ATTACH_SINGLE: u32 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Location {
    Device(i32),
    Host,
    Node(i32),
    NearestNode,
    Invalid,
}

/// How a call's range lies in the allocation that it starts in.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fit {
    Empty,
    Part,
    Whole,
    Overrun,
}

/// `(pointer, size, device, stream)` or `(pointer, size, location, flags, stream)`.
pub fn prefetch(runtime: &Runtime, call: &mut Call, pointer: Arg, to: Target) -> Result<(), Code> {
    let location = Location::of(to, call.word(2));
    let (flags, stream) = if to == Target::Device { (0, 3) } else { (call.word(3) as u32, 4) };
    let stream = runtime.stream_of(call, Some(stream));
    judge(runtime, call, pointer, |fit| {
        require(flags == 0)?;
        location.check(runtime)?;
        check_stream(runtime, stream)?;
        fit.check()
    })
}

/// `(pointer, size, advice, device or location)`.
pub fn advise(runtime: &Runtime, call: &mut Call, pointer: Arg, to: Target) -> Result<(), Code> {
    let (advice, location) = (call.word(2) as u32, Location::of(to, call.word(3)));
    let constants = runtime.driver.constants();
    judge(runtime, call, pointer, |fit| {
        if constants.judges_hints || !WITHOUT_LOCATION.contains(&advice) {
            location.check(runtime)?;
        }
        check_stream(runtime, constants.default_stream)?;
        let is_processor = matches!(location, Location::Device(_) | Location::Host);
        require(constants.advice.contains(&advice))?;
        require(is_processor || !ACCESSED_BY.contains(&advice))?;
        let is_unchecked = fit == Fit::Overrun && !runtime.driver.dialect.checks_advised_ranges();
        if is_unchecked { Ok(()) } else { fit.check() }
    })
}

/// `(stream, pointer, size, flags)`.
pub fn attach(runtime: &Runtime, call: &mut Call, pointer: Arg) -> Result<(), Code> {
    let (stream, flags) = (runtime.stream_of(call, Some(0)), call.word(3) as u32);
    let constants = runtime.driver.constants();
    judge(runtime, call, pointer, |fit| {
        // No two of HIP's versions agree on what is valid.
        require(!constants.judges_hints)?;
        check_stream(runtime, stream)?;
        require(ATTACH_FLAGS.contains(&flags) && matches!(fit, Fit::Empty | Fit::Whole))?;
        require(flags != ATTACH_SINGLE || stream != constants.default_stream)
    })
}

/// `(pointers, sizes, count, flags, stream)`. A prefetch has locations, the index of the first range
/// for each, and their number before the flags. The library gets the ranges that are its own.
pub fn batch(runtime: &Runtime, call: &mut Call, is_prefetch: bool) -> Result<(), Code> {
    let count = call.word(2);
    let Some((pointers, sizes)) = call.array(0, count).zip(call.array(1, count)) else {
        return forward(call);
    };
    let ranges = pointers.words().iter().zip(sizes.words());
    let fits: Vec<_> = ranges.map(|(start, len)| Fit::of(runtime, *start, *len)).collect();
    if fits.iter().all(Option::is_none) {
        return forward(call);
    }

    let flags = if is_prefetch { 6 } else { 3 };
    let stream = runtime.stream_of(call, Some(flags + 1));
    check_stream(runtime, stream)?;
    require(call.word(flags) == 0 && stream != runtime.driver.constants().default_stream)?;
    let locations = if is_prefetch { locations(runtime, call, count)? } else { Vec::new() };
    fits.iter().flatten().try_for_each(|fit| fit.check())?;

    let others = |words: &[u64]| {
        let others = words.iter().zip(&fits).filter(|(_, fit)| fit.is_none());
        Staged::from_words(others.map(|(word, _)| *word).collect())
    };
    let mut arrays = vec![(0, others(pointers.words())), (1, others(sizes.words()))];
    let count = arrays[0].1.words().len() as u64;
    if count == 0 {
        return Ok(());
    }
    call.set_word(2, count);
    if is_prefetch {
        arrays.extend([(3, others(&locations)), (4, Staged::from_words((0..count).collect()))]);
        call.set_word(5, count);
    }
    arrays.iter_mut().for_each(|(arg, array)| call.set_word(*arg, array.address()));
    forward(call)
}

/// The location of each of a batch's `count` ranges.
fn locations(runtime: &Runtime, call: &Call, count: u64) -> Result<Vec<u64>, Code> {
    let groups = call.word(5);
    require(groups <= count)?;
    let (locations, firsts) =
        call.array(3, groups).zip(call.array(4, groups)).ok_or(INVALID_VALUE)?;
    let bounds = [firsts.words(), &[count]].concat();
    require(bounds[0] == 0 && bounds.is_sorted_by(|a, b| a < b))?;
    let mut each = Vec::new();
    for (location, end) in locations.words().iter().zip(&bounds[1..]) {
        Location::of(Target::Location, *location).check(runtime)?;
        each.resize(*end as usize, *location);
    }
    Ok(each)
}

/// A hint about one range, whose size follows its pointer. `rules` are CUDA's documented ones. Where
/// the library can judge for itself, they only pick the calls that it need not see.
fn judge(
    runtime: &Runtime,
    call: &mut Call,
    pointer: Arg,
    rules: impl FnOnce(Fit) -> Result<(), Code>,
) -> Result<(), Code> {
    let Some(fit) = Fit::of(runtime, call.word(pointer), call.word(pointer + 1)) else {
        return forward(call);
    };
    let Err(code) = rules(fit) else { return Ok(()) };
    let page = runtime.driver.dialect.stand_in(&runtime.driver).ok_or(code)??;
    call.set_word(pointer, page.0);
    call.set_word(pointer + 1, fit.in_page());
    forward(call)
}

impl Location {
    fn of(target: Target, word: u64) -> Location {
        let (low, high) = (word as i32, (word >> 32) as i32);
        match (target, low) {
            (Target::Device, -1) => Location::Host,
            (Target::Device, device) => Location::Device(device),
            // A `CUmemLocationType`, and then the id.
            (_, 1) => Location::Device(high),
            (_, 2) => Location::Host,
            (_, 3) => Location::Node(high),
            (_, 4) => Location::NearestNode,
            _ => Location::Invalid,
        }
    }

    fn check(self, runtime: &Runtime) -> Result<(), Code> {
        let exists = |node| Path::new(&format!("/sys/devices/system/node/node{node}")).exists();
        match self {
            Location::Device(device) => {
                let count = runtime.driver.dialect.device_count().map_err(|error| error.code)?;
                (0..count).contains(&device).then_some(()).ok_or(INVALID_DEVICE)
            }
            // A container may hide the nodes.
            Location::Node(node) => require(node >= 0 && (exists(node) || !exists(0))),
            Location::Host | Location::NearestNode => Ok(()),
            Location::Invalid => Err(INVALID_VALUE),
        }
    }
}

impl Fit {
    /// `None` unless the range starts in one of the agent's allocations.
    fn of(runtime: &Runtime, start: u64, len: u64) -> Option<Fit> {
        let allocation = query::find(runtime, start)?.span;
        Some(match len {
            0 => Fit::Empty,
            _ if !allocation.covers(Span::at(HostAddr(start), len)) => Fit::Overrun,
            _ if len == allocation.len() => Fit::Whole,
            _ => Fit::Part,
        })
    }

    fn check(self) -> Result<(), Code> {
        require(matches!(self, Fit::Part | Fit::Whole))
    }

    /// A size that lies so in a page.
    fn in_page(self) -> u64 {
        match self {
            Fit::Empty => 0,
            Fit::Part => PAGE / 2,
            Fit::Whole => PAGE,
            Fit::Overrun => 2 * PAGE,
        }
    }
}

fn check_stream(runtime: &Runtime, stream: Stream) -> Result<(), Code> {
    let driver = &runtime.driver;
    if stream.0 > Stream::PER_THREAD.0 {
        return driver.dialect.check_stream(stream).map_err(|error| error.code);
    }
    (driver.current_context() != Context::default()).then_some(()).ok_or(INVALID_CONTEXT)
}

fn require(is_valid: bool) -> Result<(), Code> {
    is_valid.then_some(()).ok_or(INVALID_VALUE)
}
