//! The agent's state for one GPU library. `route` sends each hooked call to its module.

pub mod access;
mod advise;
mod alloc;
pub mod callback;
pub mod copies;
mod copy;
pub mod dialect;
pub mod driver;
mod earlier;
mod environment;
pub mod events;
pub mod failure;
pub mod ffi;
mod fork;
mod free;
mod gpu;
mod graph;
mod guard;
mod hint;
mod kernel;
mod launch;
mod own;
pub mod query;
mod route;
mod rows;
pub mod session;
mod staging;
mod start;
mod teardown;
pub mod unmirrored;
mod uses;
mod wait;

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

use utpx_common::api::Arg;
use utpx_common::settings::{Addressing, Mode};
use utpx_mirror::{AddressFilter, Reason, UnmirroredMemory};

use self::dialect::Dialect;
use self::driver::{Driver, Stream};
use self::earlier::Earlier;
use self::ffi::{Code, SUCCESS};
use self::kernel::Layouts;
use self::route::is_hooked;
use self::session::Session;
use self::unmirrored::Unmirrored;
use crate::hook::{self, Call, Hooks, Library, Originals};
use crate::{config, injected, state, status};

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
    place: copies::Place,
}

/// `symbols` are the functions that the dialect calls.
pub fn prepare(
    library: &Library,
    symbols: &[&'static str],
    dialect: impl FnOnce(&Originals) -> Box<dyn Dialect>,
) -> Result<Hooks, hook::Error> {
    let mirrors = config::get().mode == Mode::Mirror;
    let was_in_use = injected::is_late() && state::is_dormant();
    let guards = if mirrors { library.vendor.guards().collect() } else { Vec::new() };
    // The libc of its namespace has none of the agent's wrappers in front of it.
    let isolation = library.is_isolated.then_some(Reason::OtherNamespace);
    hook::prepare(library, is_hooked, &guards, &[Driver::SYMBOLS, symbols], |originals| {
        let runtime = Runtime {
            library: library.clone(),
            driver: Driver::new(originals, dialect(originals))?,
            session: OnceLock::new(),
            refusal: isolation.map_or_else(OnceLock::new, OnceLock::from),
            unmirrored: Unmirrored::new(),
            layouts: Layouts::default(),
            captures: AtomicBool::new(was_in_use),
            builds_graphs: AtomicBool::new(false),
            earlier: was_in_use.then(Earlier::default),
            place: copies::Place::default(),
        };
        status::set_addressing(runtime.addressing());
        let runtime: &Runtime = Box::leak(Box::new(runtime));
        copies::add(runtime);
        Ok(runtime)
    })
}

impl Runtime {
    /// The one that a mirror tries first.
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
    fn filter(&self, session: &Session) -> AddressFilter {
        AddressFilter(session.mirror.arena(), self.unmirrored.bounds())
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

fn result(code: Code) -> Result<(), Code> {
    if code == SUCCESS { Ok(()) } else { Err(code) }
}

fn forward(call: &Call) -> Result<(), Code> {
    result(call.forward())
}
