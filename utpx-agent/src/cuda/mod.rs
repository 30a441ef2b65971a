//! The agent on the CUDA driver API: which calls it hooks, and where each goes.

mod alloc;
mod copy;
mod driver;
mod gpu;
mod graph;
mod kernel;
mod launch;
mod pending;
mod pinned;
mod query;
mod session;
mod start;
mod teardown;
mod uses;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use utpx_common::api::{Memory, Op, Symbol};
use utpx_common::settings::Mode;

use self::driver::{Code, Driver, SUCCESS, Stream};
use self::kernel::Layouts;
use self::pinned::PinnedSet;
use self::session::{Session, untracked};
use crate::config;
use crate::hook::{self, Call, Handler, Installed, Library};
use crate::mirror::Reason;

/// The agent's state for one loaded driver.
struct Cuda {
    library: Library,
    driver: Driver,
    /// Set at the first allocation that could be mirrored: `None` if a start-up check failed.
    session: OnceLock<Option<&'static Session>>,
    /// Why nothing more is mirrored, once the program has done something a mirror cannot serve.
    refusal: OnceLock<Reason>,
    pinned: PinnedSet,
    layouts: Layouts,
    /// Whether the process has ever begun a graph capture.
    captures: AtomicBool,
}

pub fn install(library: &Library) -> Result<Installed, hook::Error> {
    hook::install(library, is_hooked, Driver::FUNCTIONS, |originals| {
        Ok(Box::leak(Box::new(Cuda {
            library: library.clone(),
            driver: Driver::new(originals)?,
            session: OnceLock::new(),
            refusal: OnceLock::new(),
            pinned: PinnedSet::default(),
            layouts: Layouts::default(),
            captures: AtomicBool::new(false),
        })))
    })
}

fn is_hooked(symbol: &Symbol) -> bool {
    match symbol.op {
        Op::Alloc { memory: Memory::Managed, .. }
        | Op::Free { .. }
        | Op::Prefetch { .. }
        | Op::Advise { .. }
        | Op::HintBatch { .. }
        | Op::Query(_)
        | Op::Teardown(_) => true,
        Op::Map { memory: Memory::Device, .. }
        | Op::Unmap { .. }
        | Op::Wait
        | Op::KernelByName { .. }
        | Op::KernelByHandle { .. } => false,
        // Pinned host memory needs no help with GPU work.
        _ => config::get().mode == Mode::Mirror,
    }
}

impl Handler for Cuda {
    fn handle(&'static self, call: &mut Call) -> Code {
        self.route(call).err().unwrap_or(SUCCESS)
    }
}

impl Cuda {
    fn route(&'static self, call: &mut Call) -> Result<(), Code> {
        match *call.symbol().op {
            Op::Alloc { memory: Memory::Managed, out, size } => {
                alloc::managed(self, call, out, size)
            }
            Op::Free { pointer, host } => alloc::free(self, call, pointer, host),
            Op::Map { pointer, .. } => query::refuse_if_managed(self, call, pointer),
            Op::Prefetch { pointer, size } | Op::Advise { pointer, size } => {
                query::hint(self, call, pointer, size)
            }
            Op::HintBatch { pointers, count, .. } => query::hint_batch(self, call, pointers, count),
            Op::Query(query) => query::answer(self, call, query),
            Op::Teardown(teardown) => teardown::run(self, call, teardown),
            Op::Unload => {
                // Beforehand: once the call is made, another thread can be given the same handles.
                self.layouts.clear();
                forward(call)
            }
            Op::HostFunction { .. } | Op::LaunchIndirect => self.forward_unmirrored(call),
            Op::GraphNode { node, params } => graph::node(self, call, node, params),
            Op::StreamDestroy => {
                if let Some(session) = self.session() {
                    session.gpu.before_destroy(Stream(call.word(0))).or_else(untracked)?;
                }
                forward(call)
            }
            Op::BeginCapture => {
                self.captures.store(true, Ordering::SeqCst);
                if let Some(session) = self.session() {
                    session.gpu.before_capture().or_else(untracked)?;
                }
                forward(call)
            }
            _ => match self.active() {
                Some(session) => self.route_work(session, call),
                None => forward(call),
            },
        }
    }

    /// The calls that matter only while there are mirrors.
    fn route_work(&self, session: &Session, call: &mut Call) -> Result<(), Code> {
        match *call.symbol().op {
            Op::Launch { kernel, stream, params, extra } => {
                launch::kernel(self, session, call, kernel, stream, params, extra)
            }
            Op::GraphLaunch { stream } => launch::graph(session, call, stream),
            Op::Copy { direction, dst, src, size, stream } => {
                let copy = copy::Linear { direction, dst, src, size, stream };
                copy.run(&self.driver, session, call)
            }
            Op::CopyShaped { shape, params, stream } => {
                copy::shaped(session, call, shape, params, stream)
            }
            Op::CopyBatch { dsts, srcs, sizes, count, stream } => {
                copy::batch(session, call, [dsts, srcs, sizes], count, stream)
            }
            Op::Memset { pointer, element, count, rows, stream } => {
                copy::memset(session, call, pointer, element, count, rows, stream)
            }
            Op::Uses { operands, stream } => uses::run(session, call, operands, stream),
            Op::Alloc { memory, out, size } => {
                let wanted = (memory == Memory::Device).then(|| call.word(size));
                alloc::own(&self.driver, session, call, &[out], wanted)
            }
            Op::AllocPitched { out, pitch_out, height } => {
                // The width comes right before the height.
                let wanted = call.word(height - 1).saturating_mul(call.word(height));
                alloc::own(&self.driver, session, call, &[out, pitch_out], Some(wanted))
            }
            _ => forward(call),
        }
    }

    fn session(&self) -> Option<&'static Session> {
        self.session.get().copied().flatten()
    }

    fn active(&self) -> Option<&'static Session> {
        self.session().filter(|session| session.is_active())
    }

    /// Demotes every mirror, and makes no more.
    fn stand_down(&self, reason: Reason) -> Result<(), Code> {
        let reason = *self.refusal.get_or_init(|| reason);
        self.session().map_or(Ok(()), |session| session.retire(reason))
    }

    /// For a call after which mirrors cannot be kept coherent. A host function, for one, runs
    /// inside the very work that its faults would have to wait for.
    fn forward_unmirrored(&self, call: &Call) -> Result<(), Code> {
        self.stand_down(Reason::Unsupported(call.symbol().name))?;
        forward(call)
    }
}

fn result(code: Code) -> Result<(), Code> {
    if code == SUCCESS { Ok(()) } else { Err(code) }
}

fn forward(call: &Call) -> Result<(), Code> {
    result(call.forward())
}
