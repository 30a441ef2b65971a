//! The DMA engines. As on the hardware, each works in order, so a copy that waits for a signal
//! blocks all those behind it, whichever stream they came from.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use gpu_sim::{Base, Extent, Side, Transfer, Work, lock};

use crate::abi::{In, Out, Pointer};
use crate::agent::Agent;
use crate::process::{machine, perform};
use crate::signal::Signal;
use crate::status::Status;
use crate::system::now;
use crate::worker::Worker;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Engine {
    Up(usize),
    Down(usize),
    /// The kernel driver's engine, for prefetches.
    Migration,
}

struct Job {
    after: Vec<&'static Signal>,
    not_before: Instant,
    transfer: Option<Transfer>,
    done: Option<&'static Signal>,
}

/// Queues a wait until each of `after` is 0, then `transfer`, then the completion of `done`.
pub fn submit(
    engine: Engine,
    after: Vec<&'static Signal>,
    transfer: Option<Transfer>,
    done: Option<&'static Signal>,
) {
    static ENGINES: Mutex<BTreeMap<Engine, &Worker<Job>>> = Mutex::new(BTreeMap::new());

    let job =
        Job { after, not_before: Instant::now() + machine().settings.some_lag(), transfer, done };
    let start = || Worker::start(move |job| serve(engine, job));
    lock(&ENGINES).entry(engine).or_insert_with(start).push(job);
}

fn serve(engine: Engine, job: Job) {
    job.after.iter().for_each(|signal| signal.wait_until(|value| value == 0));
    thread::sleep(job.not_before.saturating_duration_since(Instant::now()));
    let started = now();
    if let (Some(transfer), Engine::Up(device) | Engine::Down(device)) = (job.transfer, engine) {
        perform(device, &Work::Copy(transfer));
    }
    job.done.inspect(|done| done.complete(started));
}

/// A copy that is done when the call returns, and may use pageable memory.
pub extern "C" fn blocking(dst: Pointer, src: Pointer, len: u64) -> Status {
    let base = |pointer: Pointer| match machine().space.find(pointer.get()) {
        Some(region) if region.device().is_some() => Base::Gpu(pointer.get()),
        _ => Base::Pageable(pointer.on_cpu()),
    };
    perform(0, &Work::Copy(Transfer::linear(base(dst), base(src), len)));
    Ok(())
}

pub extern "C" fn queued(
    dst: u64,
    dst_agent: Agent,
    src: u64,
    src_agent: Agent,
    len: u64,
    count: u32,
    after: In<&'static Signal>,
    done: Option<&'static Signal>,
) -> Status {
    let engine = src_agent.device().map_or(Engine::Up(dst_agent.owner().device), Engine::Down);
    let transfer = Transfer::linear(Base::Gpu(dst), Base::Gpu(src), len);
    submit(engine, after.elements(count as usize), Some(transfer), done);
    Ok(())
}

/// Both of a device's engines are always reported as free; the direction picks the one used.
pub extern "C" fn free_engines(_dst: Agent, _src: Agent, mask: Out<u32>) -> Status {
    mask.set(0b11)
}

/// `hsa_pitched_ptr_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pitched {
    start: u64,
    pitch: u64,
    slice_pitch: u64,
}

impl Pitched {
    fn at(self, corner: [u32; 3]) -> Side {
        let Self { start, pitch, slice_pitch } = self;
        let [x, y, z] = corner.map(u64::from);
        Side { base: Base::Gpu(start + x + y * pitch + z * slice_pitch), pitch, slice_pitch }
    }
}

pub extern "C" fn queued_box(
    dst: In<Pitched>,
    dst_corner: In<[u32; 3]>,
    src: In<Pitched>,
    src_corner: In<[u32; 3]>,
    size: In<[u32; 3]>,
    agent: Agent,
    direction: u32,
    count: u32,
    after: In<&'static Signal>,
    done: Option<&'static Signal>,
) -> Status {
    const HOST_TO_DEVICE: u32 = 1;

    let [width, height, depth] = size.get().map(u64::from);
    let transfer = Transfer {
        dst: dst.get().at(dst_corner.get()),
        src: src.get().at(src_corner.get()),
        extent: Extent { width, height, depth },
    };
    let engine = if direction == HOST_TO_DEVICE { Engine::Up } else { Engine::Down };
    submit(engine(agent.owner().device), after.elements(count as usize), Some(transfer), done);
    Ok(())
}
