//! The agent's state for one GPU library: which calls it hooks, and where each goes.

mod advise;
mod alloc;
pub mod callback;
mod copy;
pub mod dialect;
pub mod driver;
mod earlier;
pub mod ffi;
mod free;
mod gpu;
mod graph;
mod guard;
mod kernel;
mod launch;
mod own;
mod pending;
pub mod query;
mod rows;
pub mod session;
mod start;
mod teardown;
pub mod unmirrored;
mod uses;
mod wait;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use utpx_common::api::{Arg, Guard, Memory, Op, Symbol, When};
use utpx_common::settings::{Addressing, Mode};

use self::copy::{Copy, Extent};
use self::dialect::Dialect;
use self::driver::{Driver, Stream};
use self::earlier::Earlier;
use self::ffi::{Code, SUCCESS};
use self::kernel::Layouts;
use self::launch::Launch;
use self::rows::Rows;
use self::session::{Session, untracked};
use self::unmirrored::Unmirrored;
use crate::addr::HostAddr;
use crate::hook::{self, Call, Handler, Hooks, Library, Originals, Words};
use crate::mirror::{Interest, Reason, SmallAllocations};
use crate::{config, events, injected, status};

pub struct Runtime {
    library: Library,
    driver: Driver,
    /// Set at the first allocation that could be mirrored: `None` if a start-up check failed.
    session: OnceLock<Option<&'static Session>>,
    /// Why nothing more is mirrored, once the program has done something a mirror cannot serve.
    refusal: OnceLock<Reason>,
    unmirrored: Unmirrored,
    layouts: Layouts,
    /// Whether the process has ever begun a graph capture, or may have before the agent came.
    captures: AtomicBool,
    /// Whether the agent has seen it begin a capture or describe a graph's node.
    builds_graphs: AtomicBool,
    /// `None` unless the library was in use before the agent came.
    earlier: Option<Earlier>,
}

/// `symbols` are the functions that the dialect calls.
pub fn prepare(
    library: &Library,
    symbols: &[&'static str],
    dialect: impl FnOnce(&Originals) -> Box<dyn Dialect>,
) -> Result<Hooks, hook::Error> {
    let mirrors = config::get().mode == Mode::Mirror;
    let was_in_use = injected::is_late() && hook::is_dormant();
    let guards = if mirrors { library.vendor.guards().collect() } else { Vec::new() };
    hook::prepare(library, is_hooked, &guards, &[Driver::SYMBOLS, symbols], |originals| {
        let runtime = Runtime {
            library: library.clone(),
            driver: Driver::new(originals, dialect(originals))?,
            session: OnceLock::new(),
            refusal: OnceLock::new(),
            unmirrored: Unmirrored::new(),
            layouts: Layouts::default(),
            captures: AtomicBool::new(was_in_use),
            builds_graphs: AtomicBool::new(false),
            earlier: was_in_use.then(Earlier::default),
        };
        status::note_addressing(runtime.addressing());
        Ok(Box::leak(Box::new(runtime)))
    })
}

fn is_hooked(symbol: &Symbol) -> bool {
    let mode = config::get().mode;
    match symbol.op {
        Op::Alloc { .. }
        | Op::AllocPitched { .. }
        | Op::AllocVolume { .. }
        | Op::Map { .. }
        | Op::Unmap { .. }
        | Op::Free { .. }
        | Op::Memset { rows: Some(_), .. }
        | Op::Uses { when: When::DefaultStream | When::InStream(_), .. }
        | Op::Prefetch { .. }
        | Op::Advise { .. }
        | Op::HintBatch { .. }
        | Op::Query(_)
        | Op::Teardown(_) => true,
        Op::KernelRegister { .. } | Op::Observed(_) => false,
        Op::Launch { .. }
        | Op::Load { .. }
        | Op::KernelByName { .. }
        | Op::KernelByHandle { .. }
        | Op::Unload
        | Op::Unregister => matches!(mode, Mode::Mirror | Mode::Advise),
        _ => mode == Mode::Mirror,
    }
}

impl Handler for Runtime {
    fn handle(&'static self, call: &mut Call) -> Code {
        let result = match *call.symbol().op {
            // The hot call, which makes and frees nothing, takes the shortest way.
            Op::Launch { kernel, stream, params, extra, .. } => {
                Launch { kernel, stream, params, extra }.run(self, call)
            }
            _ => self.announce_and_route(call),
        };
        if result.is_ok() {
            callback::recall_after_call(self);
        }
        result.inspect_err(|code| self.driver.dialect.note_failure(*code)).err().unwrap_or(SUCCESS)
    }

    fn guard(&'static self, guard: &Guard, words: &Words, proceed: &dyn Fn() -> Code) -> Code {
        guard::run(self, guard, words, proceed)
    }
}

impl Runtime {
    #[inline(never)]
    fn announce_and_route(&'static self, call: &mut Call) -> Result<(), Code> {
        events::around(&self.driver, call, |call| self.route(call))
    }

    fn route(&'static self, call: &mut Call) -> Result<(), Code> {
        match *call.symbol().op {
            Op::Alloc { memory: Memory::Managed, out, size } => {
                alloc::managed(self, call, out, size)
            }
            Op::Free { pointer, host } => {
                let free = || free::run(self, call, pointer, host);
                match &self.earlier {
                    Some(earlier) => earlier.while_freeing(HostAddr(call.word(pointer)), free),
                    None => free(),
                }
            }
            Op::Map { memory: Memory::Pinned, pointer, .. } => {
                query::refuse_if_managed(self, call, pointer)
            }
            Op::Prefetch { pointer, size } | Op::Advise { pointer, size } => {
                query::hint(self, call, pointer, size)
            }
            Op::HintBatch { pointers, count, .. } => query::hint_batch(self, call, pointers, count),
            Op::Query(query) => query::answer(self, call, query),
            Op::Teardown(teardown) => teardown::run(self, call, teardown),
            Op::Load { .. } | Op::KernelByName { .. } | Op::KernelByHandle { .. } => {
                result(self.driver.dialect.watch_modules(call))
            }
            Op::Unload | Op::Unregister => {
                // Beforehand: once the call is made, another thread can be given the same handles.
                self.layouts.clear();
                result(self.driver.dialect.watch_modules(call))
            }
            Op::HostFunction { with_status } => callback::queue(self, call, with_status),
            Op::HostNode { params } => match call.pointer(params) {
                Some(pointer) => callback::node(self, call, (params, pointer), 0, 16),
                None => forward(call),
            },
            Op::ReadNode { params, at } => callback::unwrap_node(call, params, at.into()),
            Op::LaunchIndirect => self.forward_unmirrored(call),
            Op::GraphNode { node, params } => {
                self.builds_graphs.store(true, Ordering::Relaxed);
                graph::node(self, call, node, params)
            }
            // Its host functions are not wrapped, and what its kernels are given is unknown.
            Op::GraphLaunch { .. }
                if self.earlier.is_some() && !self.builds_graphs.load(Ordering::Relaxed) =>
            {
                self.stand_down(|| Reason::EarlierGraph).and_then(|()| forward(call))
            }
            Op::StreamDestroy => {
                if let Some(session) = self.session() {
                    session.gpu.before_destroy(Stream(call.word(0))).or_else(untracked)?;
                }
                forward(call)
            }
            Op::BeginCapture => {
                self.builds_graphs.store(true, Ordering::Relaxed);
                self.captures.store(true, Ordering::SeqCst);
                if let Some(session) = self.session() {
                    session.gpu.before_capture().or_else(untracked)?;
                }
                forward(call)
            }
            _ => {
                let work = |call: &mut Call| match self.active() {
                    Some(session) => route_work(session, call),
                    None => forward(call),
                };
                match Rows::of(call) {
                    Some(rows) => rows.set(self, call, work),
                    None => work(call),
                }
            }
        }
    }

    /// What a mirror starts out with.
    fn addressing(&self) -> Addressing {
        if self.driver.constants().reserves_addresses {
            config::get().addressing.unwrap_or_default()
        } else {
            Addressing::Rewrite
        }
    }

    pub fn session(&self) -> Option<&'static Session> {
        self.session.get().copied().flatten()
    }

    fn active(&self) -> Option<&'static Session> {
        self.session().filter(|session| session.is_active())
    }

    /// Where managed memory may lie.
    fn interest(&self, session: &Session) -> Interest {
        Interest(session.mirror.arena(), self.unmirrored.bounds())
    }

    /// The stream that a call's argument names. Without one, the call uses its default stream.
    fn stream_of(&self, call: &Call, arg: Option<Arg>) -> Stream {
        self.resolve_stream(call, arg.map_or(0, |arg| call.word(arg)))
    }

    fn resolve_stream(&self, call: &Call, handle: u64) -> Stream {
        match handle {
            0 if call.symbol().per_thread() => Stream::PER_THREAD,
            0 => self.driver.constants().default_stream,
            handle => Stream(handle),
        }
    }

    /// Demotes every mirror, and makes no more.
    fn stand_down(&self, reason: impl FnOnce() -> Reason) -> Result<(), Code> {
        let reason = *self.refusal.get_or_init(reason);
        self.session().map_or(Ok(()), |session| session.retire(reason))
    }

    /// For a call after which mirrors cannot be kept coherent.
    fn forward_unmirrored(&self, call: &Call) -> Result<(), Code> {
        self.stand_down(|| Reason::Unsupported(call.symbol().name))?;
        forward(call)
    }
}

/// The calls that matter only while there are mirrors.
fn route_work(session: &Session, call: &mut Call) -> Result<(), Code> {
    let area = |width, height| call.word(width).saturating_mul(call.word(height));
    match *call.symbol().op {
        Op::GraphLaunch { stream } => launch::graph(session, call, stream),
        Op::Copy { direction, dst, src, size, stream } => {
            Copy { direction, dst, src, extent: Extent::Bytes(call.word(size)), stream }
                .run(session, call)
        }
        Op::CopyPitched { direction, dst, src, width, height, stream } => {
            let extent = Extent::Pitched(area(width, height));
            Copy { direction, dst, src, extent, stream }.run(session, call)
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
        Op::Wait => wait::run(session, call),
        Op::Uses { operands, when } => uses::run(session, call, operands, when),
        Op::Alloc { memory, out, size } => {
            let wanted = (memory == Memory::Device).then(|| call.word(size));
            own::allocate(session, call, &[out], wanted)
        }
        Op::AllocPitched { out, pitch_out, height } => {
            // The width comes right before the height.
            let wanted = area(height - 1, height);
            own::allocate(session, call, &[out, pitch_out], Some(wanted))
        }
        Op::AllocVolume { height, depth, .. } => {
            let wanted = area(height - 1, height).saturating_mul(call.word(depth));
            own::allocate(session, call, &[], Some(wanted))
        }
        Op::AllocOpaque { size } => {
            let wanted = size.map_or(0, |size| call.word(size));
            own::allocate(session, call, &[0], Some(wanted))
        }
        _ => forward(call),
    }
}

fn result(code: Code) -> Result<(), Code> {
    if code == SUCCESS { Ok(()) } else { Err(code) }
}

fn forward(call: &Call) -> Result<(), Code> {
    result(call.forward())
}
