//! The runtime on a fake vendor, with no GPU, no patched library and no privileges.

#![allow(unsafe_code)]

mod arguments;
mod fake;
mod fallback;
mod pending;
mod registry;
mod routing;
mod teardown;

use std::cell::Cell;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::{ptr, slice};

use utpx_common::api::{MAX_ARGS, SYMBOLS, Symbol, Vendor};
use utpx_common::settings::{Fallback, Mode};
use utpx_mirror::addr::PAGE;

use self::fake::Args;
use super::allocations::{Event, Placement, Registry};
use super::ffi::{Code, SUCCESS};
use super::{Runtime, Settings};
use crate::hook::{self, Library};
use crate::loader;

const ATTACH_GLOBAL: u64 = 1;

/// A runtime, with a registry of its own.
#[derive(Clone, Copy)]
struct Program {
    runtime: &'static Runtime,
    registry: &'static Registry,
}

impl Program {
    fn new(mode: Mode, fallback: Fallback) -> Program {
        Program::with(Settings { mode, mode_is_named: true, fallback, ..Settings::default() })
    }

    fn with(settings: Settings) -> Program {
        let library = loader::with_objects(|all| Library::new(Vendor::Cuda, &all[0], false));
        let registry = Box::leak(Box::new(Registry::new()));
        Program {
            runtime: Runtime::new(library, settings, fake::driver(), registry, false),
            registry,
        }
    }

    /// One that mirrors, under `rewrite`. It is shared, since a process has room for few arenas.
    fn mirroring() -> MutexGuard<'static, Program> {
        static SHARED: LazyLock<Mutex<Program>> =
            LazyLock::new(|| Mutex::new(Program::new(Mode::Mirror, Fallback::Host)));
        SHARED.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// Calls a function of the table. If the call is forwarded, `library` gets it.
    fn call_with(self, name: &str, args: &[u64], library: impl FnMut(Args) -> Code) -> Code {
        let mut words = [0; MAX_ARGS];
        words[..args.len()].copy_from_slice(args);
        // SAFETY: each test passes valid arguments.
        fake::with_original(library, |original| unsafe {
            hook::call_unpatched(symbol(name), original, self.runtime, &words)
        })
    }

    /// Returns the status, and the arguments of each call that the library got.
    fn call(self, name: &str, args: &[u64]) -> (Code, Vec<Args>) {
        let mut forwarded = Vec::new();
        let code = self.call_with(name, args, |args| {
            forwarded.push(args);
            SUCCESS
        });
        (code, forwarded)
    }

    /// Calls an allocator. The library's own hands out host memory.
    fn allocate_by(self, name: &str, len: u64) -> Result<u64, Code> {
        let out = Cell::new(0u64);
        let code = self.call_with(name, &[out.as_ptr() as u64, len, ATTACH_GLOBAL], |args| {
            store(args[0], fake::map(args[1]));
            SUCCESS
        });
        super::result(code).map(|()| out.get())
    }

    fn managed(self, len: u64) -> u64 {
        self.allocate_by("cuMemAllocManaged", len).unwrap()
    }

    fn placement(self, address: u64) -> Option<Placement> {
        self.runtime.find_managed(address).map(|found| found.placement)
    }

    /// Subscribes, and returns a function that takes the events so far, each with its address.
    fn watch(self) -> impl Fn() -> Vec<(Event, u64)> {
        let events = Arc::new(Mutex::new(Vec::new()));
        let theirs = events.clone();
        self.registry.subscribe(
            move |event, allocation| theirs.lock().unwrap().push((event, allocation.span.start.0)),
            |_| {},
        );
        move || events.lock().unwrap().drain(..).collect()
    }
}

fn symbol(name: &str) -> &'static Symbol {
    SYMBOLS.iter().find(|symbol| symbol.name == name).unwrap()
}

fn address<T>(value: &T) -> u64 {
    ptr::from_ref(value) as u64
}

fn load(address: u64) -> u64 {
    // SAFETY: each test passes the address of a live word.
    unsafe { (address as *const u64).read_volatile() }
}

fn load_all(address: u64, count: u64) -> Vec<u64> {
    // SAFETY: as in `load`.
    unsafe { slice::from_raw_parts(address as *const u64, count as usize) }.to_vec()
}

fn store(address: u64, word: u64) {
    // SAFETY: as in `load`.
    unsafe { (address as *mut u64).write_volatile(word) }
}

const LARGE: u64 = 16 * PAGE;
