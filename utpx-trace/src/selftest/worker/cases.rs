//! The cases. Each is a correct program under every setup that it runs in: none makes the GPU
//! fault, and no kernel waits for anything.

use std::fs::File;
use std::io::Seek;
use std::thread;

use anyhow::{Context, Result};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::array::{Array, compare};
use super::triad;
use crate::selftest::gpu::{Gpu, Kind, Span, WORD};
use crate::selftest::protocol::Bandwidth;

const MIB: usize = (1 << 20) / WORD;
const PAGE: usize = 4096 / WORD;
/// Over 1 MiB, so that it is demoted alone, and not a whole number of pages.
const WORDS: usize = MIB + 3 * PAGE + 5;

pub struct Case {
    pub name: &'static str,
    pub placement: Placement,
    pub run: fn(&Gpu) -> Result<Finding>,
}

/// What the agent must do with a case's memory, or its right values would prove nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    /// It starts as a mirror.
    Mirrored,
    /// It goes to the device and comes back, and is not demoted.
    OnDevice,
    /// The same, but `rewrite` demotes it.
    OnDeviceIfSame,
    Demoted,
}

pub enum Finding {
    Right,
    Measured(Bandwidth),
    Skipped(&'static str),
}

/// The first managed allocation makes the agent run its start-up checks.
pub const START_UP: Case = case("start-up", Placement::Mirrored, |gpu| {
    Array::new(gpu, WORDS, 1)?.verify("before any kernel").map(|()| Finding::Right)
});

pub const TRIAD: Case =
    case("triad", Placement::OnDevice, |gpu| triad::measure(gpu).map(Finding::Measured));

pub const COHERENCE: [Case; 14] = [
    case("write, kernel, read", Placement::OnDevice, round_trips),
    case("small arrays", Placement::OnDevice, small_arrays),
    case("large array", Placement::OnDevice, large_array),
    case("partial copies", Placement::OnDevice, partial_copies),
    case("partial memsets", Placement::OnDevice, partial_memsets),
    case("free and reuse", Placement::OnDevice, free_and_reuse),
    case("streams", Placement::OnDevice, streams),
    case("threads", Placement::OnDevice, threads),
    case("read(2) and write(2)", Placement::OnDevice, file_io),
    case("pointer in managed", Placement::OnDeviceIfSame, pointer_in_managed_memory),
    case("pointer in device", Placement::OnDeviceIfSame, pointer_in_device_memory),
    case("pointer in pinned", Placement::OnDeviceIfSame, pointer_in_pinned_memory),
    case("demotion", Placement::Demoted, demotion),
    // Last, because it may end mirroring for the process.
    case("host function", Placement::Mirrored, host_function),
];

const fn case(name: &'static str, placement: Placement, run: fn(&Gpu) -> Result<Finding>) -> Case {
    Case { name, placement, run }
}

impl Case {
    pub fn named(name: &str) -> Option<&'static Self> {
        [&START_UP, &TRIAD].into_iter().chain(&COHERENCE).find(|case| case.name == name)
    }
}

fn round_trips(gpu: &Gpu) -> Result<Finding> {
    let mut array = Array::new(gpu, WORDS, 1)?;
    array.add_now(gpu, 1)?;
    array.verify("after the first kernel")?;
    // First on pages that the host has read, then on pages that are on the device.
    for round in 0..2 {
        for index in [0, PAGE - 1, PAGE, WORDS / 2 + round, WORDS - 1] {
            array.set(index, 7);
        }
        array.add_now(gpu, 2)?;
    }
    array.verify("after host writes between kernels")?;
    // The agent reads such a word back ahead of the fault.
    let range = WORDS / 3..WORDS / 3 + 1;
    for _ in 0..8 {
        array.add(&gpu.default_stream(), range.clone(), 3)?;
        gpu.synchronize()?;
        let (found, expected) = (array.buffer.read(range.clone()), &array.expected[range.clone()]);
        compare(&found, expected, range.start, "in a word that is read after each kernel")?;
    }
    array.verify("after kernels on an interior pointer").map(|()| Finding::Right)
}

fn small_arrays(gpu: &Gpu) -> Result<Finding> {
    let sizes = [1, PAGE - 1, PAGE, PAGE + 1, 5 * PAGE, 16 * PAGE + 3, 40 * PAGE];
    let arrays = sizes.into_iter().zip(1..).map(|(words, seed)| Array::new(gpu, words, seed));
    let mut arrays = arrays.collect::<Result<Vec<_>>>()?;
    for amount in 1..=2 {
        for array in &mut arrays {
            array.set(0, 9);
            array.add_now(gpu, amount)?;
        }
        arrays.iter().try_for_each(|array| array.verify("in one of several small arrays"))?;
    }
    Ok(Finding::Right)
}

/// Large enough for huge pages, and for reading ahead.
fn large_array(gpu: &Gpu) -> Result<Finding> {
    let mut array = Array::new(gpu, 10 * MIB + 5, 1)?;
    array.add_now(gpu, 1)?;
    array.verify("after the first kernel")?;
    array.whole().step_by(MIB - 1).for_each(|index| array.set(index, 7));
    array.add(&gpu.default_stream(), 3 * MIB..5 * MIB, 2)?;
    gpu.synchronize()?;
    array.verify("after scattered host writes").map(|()| Finding::Right)
}

fn partial_copies(gpu: &Gpu) -> Result<Finding> {
    let (mut from, mut to) = (Array::new(gpu, WORDS, 1)?, Array::new(gpu, WORDS, 2)?);
    let device = gpu.allocate(Kind::Device, WORDS)?;
    // Neither end is aligned, and the source's newest bytes are on both sides.
    let (source, len) = (4099, 200_001);
    let source = source..source + len;
    for (route, at) in [8195, 300_003, 600_003].into_iter().enumerate() {
        from.add_now(gpu, 1)?;
        to.add_now(gpu, 2)?;
        from.set(20 * PAGE, 7);
        let (input, output) = (from.buffer.bytes(source.clone()), to.buffer.bytes(at..at + len));
        let mut pageable = vec![0; len];
        match [None, Some(Span::pageable(&mut pageable)), Some(device.bytes(3..3 + len))][route] {
            None => gpu.copy(output, input)?,
            Some(stop) => gpu.copy(stop, input).and_then(|()| gpu.copy(output, stop))?,
        }
        to.expected_bytes()[at..at + len].copy_from_slice(&from.expected_bytes()[source.clone()]);
        let route = ["directly", "through pageable memory", "through device memory"][route];
        to.verify(&format!("after a copy {route}"))?;
    }
    to.add_now(gpu, 3)?;
    to.verify("after a copy and a kernel")?;
    from.verify("in the source of the copies").map(|()| Finding::Right)
}

fn partial_memsets(gpu: &Gpu) -> Result<Finding> {
    let mut array = Array::new(gpu, WORDS, 1)?;
    let end = WORDS * WORD;
    // The first finds the array on the host, and the others on the device.
    for (range, byte) in [(4001..70_003, 0x11), (131_069..400_001, 0x12), (end - 99..end, 0x13)] {
        gpu.memset(array.buffer.bytes(range.clone()), byte)?;
        array.expected_bytes()[range].fill(byte);
        array.verify("after a memset")?;
        array.add_now(gpu, 1)?;
    }
    array.verify("after a memset and a kernel").map(|()| Finding::Right)
}

/// On AMD, a freed range that is handled wrongly stops the GPU's queues.
fn free_and_reuse(gpu: &Gpu) -> Result<Finding> {
    for round in 0..12 {
        let mut array = Array::new(gpu, [WORDS, 8 * PAGE, 2 * WORDS][round % 3], round as u8)?;
        array.add_now(gpu, 1)?;
        // Some are freed while their pages are on the device.
        if round % 4 != 0 {
            array.verify("at an address that may have been freed before")?;
        }
        array.buffer.free()?;
    }
    Ok(Finding::Right)
}

fn streams(gpu: &Gpu) -> Result<Finding> {
    let streams = [gpu.create_stream()?, gpu.create_stream()?, gpu.create_stream()?];
    let mut shared = Array::new(gpu, WORDS, 1)?;
    let own = (2..5).map(|seed| Array::new(gpu, WORDS, seed));
    let mut own = own.collect::<Result<Vec<_>>>()?;
    for (index, (stream, array)) in streams.iter().zip(&mut own).enumerate() {
        array.add(stream, array.whole(), 1)?;
        shared.add(stream, index * WORDS / 3..(index + 1) * WORDS / 3, 2 + index as u64)?;
    }
    streams[1..].iter().try_for_each(|other| streams[0].follow(other))?;
    shared.add(&streams[0], shared.whole(), 5)?;
    for (stream, array) in streams.iter().zip(&own).rev() {
        stream.wait()?;
        array.verify("in one stream's own array")?;
    }
    shared.verify("in an array that the streams share").map(|()| Finding::Right)
}

/// The threads take pages in turn, so they fault on the same blocks at the same time.
fn threads(gpu: &Gpu) -> Result<Finding> {
    const THREADS: usize = 4;
    let mut array = Array::new(gpu, 2 * WORDS, 1)?;
    array.add_now(gpu, 1)?;
    let (buffer, len) = (&array.buffer, array.expected.len());
    let visit = |thread: usize| {
        (thread * PAGE..len).step_by(THREADS * PAGE).try_for_each(|at| {
            let range = at..len.min(at + PAGE);
            let found = buffer.read(range.clone());
            buffer.write(at, &[7]);
            compare(&found, &array.expected[range], at, "on one of several threads")
        })
    };
    thread::scope(|scope| {
        let threads: [_; THREADS] = std::array::from_fn(|index| scope.spawn(move || visit(index)));
        threads.into_iter().try_for_each(|thread| thread.join().expect("no thread panics"))
    })?;
    array.expected.iter_mut().step_by(PAGE).for_each(|word| *word = 7);
    array.add_now(gpu, 2)?;
    array.verify("after several threads' writes").map(|()| Finding::Right)
}

fn file_io(gpu: &Gpu) -> Result<Finding> {
    let mut file = File::from(memfd_create(c"utpx-selftest", MFdFlags::MFD_CLOEXEC)?);
    let mut array = Array::new(gpu, WORDS, 1)?;
    let (from, to, len) = (5, WORDS / 2 + 3, WORDS / 3);
    array.add_now(gpu, 1)?;
    array.buffer.write_to(from..from + len, &file)?;
    let written = array.expected[from..from + len].to_vec();
    array.add_now(gpu, 2)?;
    file.rewind()?;
    array.buffer.read_from(to..to + len, &file)?;
    array.expected[to..to + len].copy_from_slice(&written);
    array.add_now(gpu, 3)?;
    array.verify("after write(2), read(2) and a kernel").map(|()| Finding::Right)
}

/// In a structure that is too small to be mirrored, and in one that is.
fn pointer_in_managed_memory(gpu: &Gpu) -> Result<Finding> {
    stored_pointer(gpu, Kind::Managed, 4)?;
    stored_pointer(gpu, Kind::Managed, 2 * PAGE)
}

fn pointer_in_device_memory(gpu: &Gpu) -> Result<Finding> {
    stored_pointer(gpu, Kind::Device, 4)
}

fn pointer_in_pinned_memory(gpu: &Gpu) -> Result<Finding> {
    stored_pointer(gpu, Kind::Pinned, 4)
}

/// A kernel finds an array's address in word 1 of a structure.
fn stored_pointer(gpu: &Gpu, kind: Kind, words: usize) -> Result<Finding> {
    let mut array = Array::new(gpu, WORDS, 1)?;
    array.add_now(gpu, 1)?;
    // After that kernel, the count shows which addressing this very process has.
    if kind == Kind::Pinned && gpu.agent.as_ref().is_some_and(|it| it.counters().rewritten > 0) {
        return Ok(Finding::Skipped("`rewrite` does not support this; the GPU would fault"));
    }
    let (structure, range) = (gpu.allocate(kind, words)?, 3..WORDS);
    let mut contents = vec![0; words];
    contents[1] = array.buffer.words(range.clone()).address();
    if kind == Kind::Device {
        gpu.copy(structure.all(), Span::pageable(bytemuck::cast_slice_mut(&mut contents)))?;
    } else {
        structure.write(0, &contents);
    }
    for amount in 2..=3 {
        array.set(WORDS / 2, 7);
        array.expect_added(range.clone(), amount);
        let target = array.buffer.words(range.clone());
        gpu.default_stream().add_through(structure.words(1..2), target, amount)?;
        gpu.synchronize()?;
        array.verify("after a kernel followed a stored pointer")?;
    }
    Ok(Finding::Right)
}

/// A launch demotes an allocation that is held. Later rounds may get the addresses of earlier ones.
fn demotion(gpu: &Gpu) -> Result<Finding> {
    let Some(agent) = &gpu.agent else { return Ok(Finding::Skipped("it needs the agent")) };
    for seed in 1..=3 {
        let mut array = Array::new(gpu, WORDS, seed)?;
        array.add_now(gpu, 1)?;
        agent.holding(&array.buffer, || {
            gpu.default_stream().add(array.buffer.all(), 2)?;
            gpu.synchronize()
        })?;
        array.expect_added(array.whole(), 2);
        array.verify("after the kernel that demoted it")?;
        array.set(WORDS / 2, 7);
        array.add_now(gpu, 3)?;
        array.verify("in a demoted array")?;
        array.buffer.free()?;
    }
    Ok(Finding::Right)
}

fn host_function(gpu: &Gpu) -> Result<Finding> {
    let (stream, mut array) = (gpu.create_stream()?, Array::new(gpu, WORDS, 1)?);
    array.add(&stream, array.whole(), 1)?;
    let done = stream.add_on_host(&array.buffer, 2)?;
    array.expect_added(array.whole(), 2);
    if !gpu.orders_host_functions {
        stream.wait()?;
        done.recv().context("the host function did not run")?;
    }
    array.add(&stream, array.whole(), 4)?;
    stream.wait()?;
    array.verify("after a host function between two kernels").map(|()| Finding::Right)
}
