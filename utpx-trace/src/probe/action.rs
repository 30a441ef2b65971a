//! What a call was asked to do, from its row of the API table and the words that the probes sent.
//!
//! An argument of 32 bits shares its word with garbage.

use utpx_common::api::{
    Arg, Direction, Geometry, Memory, Observation, Op, Place, Symbol, Teardown, Vendor,
};
use utpx_common::event::Call;

use crate::model::{Action, Copied, End, Shape};

/// Values of `CUmemorytype`.
const MEMORY_HOST: u64 = 1;
const MEMORY_DEVICE: u64 = 2;
const MEMORY_UNIFIED: u64 = 4;

pub fn of(symbol: &Symbol, call: &Call) -> Action {
    let Call { bytes, words, .. } = *call;
    let arg = |arg: Arg| call.args.get(usize::from(arg)).copied().unwrap_or(0);
    let (succeeded, is_readable) = (call.status == 0, call.has_operands != 0);
    if succeeded && !is_readable {
        return Action::Other;
    }
    let output = if succeeded { words[0] } else { 0 };
    // The pitch of one that failed is unknown, so its width stands in.
    let pitched = |sides: &[Arg]| Action::Allocate {
        memory: Memory::Device,
        address: output,
        bytes: if succeeded {
            bytes
        } else {
            sides.iter().map(|side| arg(*side)).fold(1, u64::saturating_mul)
        },
        pooled: false,
    };
    match *symbol.op {
        Op::Alloc { memory, size, .. } => {
            let pooled = symbol.name.contains("Async");
            Action::Allocate { memory, address: output, bytes: arg(size), pooled }
        }
        Op::Map { memory, pointer, .. } => Action::Allocate {
            memory,
            address: arg(pointer),
            bytes,
            pooled: memory == Memory::Device,
        },
        Op::AllocPitched { height, .. } => pitched(&[height - 1, height]),
        Op::AllocVolume { height, depth, .. } => pitched(&[height - 1, height, depth]),
        Op::AllocOpaque { size } => {
            Action::AllocateOpaque { handle: output, bytes: size.map_or(0, arg) }
        }
        Op::Free { pointer, .. } | Op::Unmap { pointer, .. } => {
            Action::Free { address: arg(pointer), bytes }
        }
        Op::Copy { direction, dst, src, stream, .. }
        | Op::CopyPitched { direction, dst, src, stream, .. } => {
            let direction = match (direction, symbol.vendor) {
                (Direction::Kind(kind), Vendor::Xpu) => Direction::of_xpu_kind(arg(kind) as u32),
                (Direction::Kind(kind), _) => Direction::of_kind(arg(kind) as u32),
                (direction, _) => direction,
            };
            let [from, to] = ends(direction);
            let end = |pointer: Option<Arg>, end: fn(u64) -> End| {
                pointer.map(arg).map_or(End::Opaque, end)
            };
            let copied = Copied { dst: end(dst, to), src: end(src, from), bytes };
            Action::Copy { copied, stream: stream.map(arg) }
        }
        Op::CopyShaped { stream, .. } if is_readable => {
            let [dst, src] = [0, 3].map(|at| match words[at] {
                MEMORY_HOST => End::Host(words[at + 1]),
                MEMORY_DEVICE => End::Device(words[at + 2]),
                MEMORY_UNIFIED => End::At(words[at + 2]),
                _ => End::Opaque,
            });
            Action::Copy { copied: Copied { dst, src, bytes }, stream: stream.map(arg) }
        }
        Op::Memset { pointer, stream, .. } => {
            Action::Set { address: arg(pointer), bytes, stream: stream.map(arg) }
        }
        Op::Launch { kernel, stream, geometry, .. } => {
            let stream = if let Place::Arg(stream) = stream { arg(stream) } else { words[5] };
            Action::Launch {
                kernel: arg(kernel),
                shape: is_readable.then(|| shape(geometry, call, stream)),
            }
        }
        Op::GraphLaunch { stream } => Action::LaunchGraph { graph: arg(0), stream: arg(stream) },
        Op::Prefetch { pointer, .. } => Action::Prefetch { address: arg(pointer), bytes },
        Op::HintBatch { prefetch: true, .. } => Action::Prefetch { address: 0, bytes: 0 },
        Op::Advise { pointer, .. } => Action::Advise { address: arg(pointer), bytes },
        Op::KernelByName { .. } => Action::FindKernel { handle: output, of: None },
        Op::KernelByHandle { kernel, .. } => {
            Action::FindKernel { handle: output, of: Some(arg(kernel)) }
        }
        Op::Teardown(Teardown::Context) => Action::EndContext(arg(0)),
        Op::Teardown(Teardown::Reset) => Action::ResetDevice(Some(arg(0) as u32)),
        Op::Teardown(Teardown::Current) => Action::ResetDevice(None),
        Op::Load { .. } => Action::Create(output),
        Op::Wait if ["cuCtxSynchronize", "hipDeviceSynchronize"].contains(&symbol.name) => {
            Action::Other
        }
        Op::Wait
        | Op::Poll
        | Op::Unload
        | Op::StreamDestroy
        | Op::BeginCapture
        | Op::HostFunction { .. } => Action::Use(arg(0)),
        Op::Observed(observation) => match observation {
            Observation::SetDevice => Action::UseDevice(arg(0) as u32),
            Observation::GetDevice => Action::UseDevice(output as u32),
            Observation::NewContext { device, primary } => {
                Action::NewContext { context: output, device: arg(device) as u32, primary }
            }
            Observation::SetContext => Action::SetContext(arg(0)),
            Observation::PushContext => Action::PushContext(arg(0)),
            Observation::PopContext => Action::PopContext,
            Observation::Launch => Action::Launch { kernel: arg(0), shape: None },
            Observation::Handle(_) => Action::Use(arg(0)),
            Observation::NewHandle(_) => Action::Create(output),
        },
        _ => Action::Other,
    }
}

/// What a copy's source and destination are.
fn ends(direction: Direction) -> [fn(u64) -> End; 2] {
    match direction {
        Direction::HostToDevice => [End::Host, End::Device],
        Direction::DeviceToHost => [End::Device, End::Host],
        Direction::DeviceToDevice => [End::Device, End::Device],
        Direction::HostToHost => [End::Host, End::Host],
        Direction::Unified | Direction::Kind(_) => [End::At, End::At],
    }
}

fn shape(geometry: Geometry, Call { args, words, .. }: &Call, stream: u64) -> Shape {
    let (low, high) = (|word: u64| word as u32, |word: u64| (word >> 32) as u32);
    let (grid, block, shared) = match geometry {
        Geometry::Words | Geometry::Threads => {
            ([1, 2, 3].map(|at| low(args[at])), [4, 5, 6].map(|at| low(args[at])), args[7])
        }
        Geometry::Dim3 => {
            let dim3 = |at: usize| [low(args[at]), high(args[at]), low(args[at + 1])];
            (dim3(1), dim3(3), args[6])
        }
        Geometry::Config => {
            let [_, a, b, c, shared, _] = *words;
            ([low(a), high(a), low(b)], [high(b), low(c), high(c)], shared)
        }
    };
    let grid = match geometry {
        Geometry::Threads => [0, 1, 2].map(|axis| grid[axis].div_ceil(block[axis].max(1))),
        _ => grid,
    };
    Shape { grid, block, shared_bytes: low(shared), stream }
}
