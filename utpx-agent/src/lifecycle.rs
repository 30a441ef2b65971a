//! How the agent starts, hears of GPU libraries, and meets `fork` and `exit`.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, Ordering};

use utpx_common::settings::Fallback;

use crate::libraries::{self, Patching, listen};
use crate::{config, hook, injected, interpose, loader, pages, stats, status, sys};

static STARTED: AtomicBool = AtomicBool::new(false);
static ENGAGED: AtomicBool = AtomicBool::new(false);
static EXITING: AtomicBool = AtomicBool::new(false);
/// Held shared around the driver calls that no thread of the program's is waiting for.
static UNASKED: RwLock<()> = RwLock::new(());

#[ctor::ctor(unsafe)]
fn start() {
    injected::clean_up();
    crate::unwinder::prepare();
    config::get();
    pages::segv::prepare();
    // Two would patch the same functions. The second's wrappers only pass calls on.
    if !injected::is_late() && first_agent().is_some_and(|first| !is_own(first)) {
        return;
    }
    sys::at_exit(report);
    if injected::is_late() {
        // Here the loader's lock keeps every library as it is.
        hook::set_dormant(true);
        hook::shielded(|| {
            status::share();
            libraries::hook_new(Patching::ByInjector);
            interpose::rebind::new_objects();
            listen_further();
        });
        STARTED.store(true, Ordering::Release);
        return;
    }
    hook::shielded(|| libraries::hook_new(Patching::Now));
    if injected::is_injected() {
        hook::shielded(status::share);
    }
    if !cfg!(test) && !hook::shielded(listen_further) && !status::is_hooked() {
        libraries::cannot_hook(format_args!(
            "the agent cannot see a GPU library being loaded: preload it, and build the program \
             without -pg"
        ));
    }
}

/// Listens to the loader itself, where `__gmon_start__` is not heard or no load may be missed.
/// Returns whether loads are heard of one way or the other.
fn listen_further() -> bool {
    let hears = hears_of_loads();
    if hears && config::get().fallback == Fallback::Native {
        return true;
    }
    // Outside the global scope, the agent stands in front of none of libc's functions.
    first_agent().is_some() && listen::to_every_load().is_ok() || hears
}

/// The C runtime's `_init` calls this profiling hook, if anything defines it, in each library that
/// is loaded: after relocation, and before any of the library's own code.
#[unsafe(no_mangle)]
pub extern "C" fn __gmon_start__() {
    if !injected::is_late() {
        if sys::has_environment() {
            injected::clean_up();
            hook::shielded(|| libraries::hook_new(Patching::Now));
        }
    } else if STARTED.load(Ordering::Acquire) {
        hook::shielded(|| {
            libraries::hook_new(Patching::Now);
            interpose::rebind::new_objects();
        });
    }
}

/// Returns 1 if the GPU library is hooked and the settings rule out its managed allocator, and 0
/// otherwise. Call it once the library is loaded.
#[unsafe(no_mangle)]
pub extern "C" fn utpx_prevents_managed() -> c_int {
    (status::is_hooked() && config::get().fallback != Fallback::Native).into()
}

/// Whether other libraries' calls of `__gmon_start__` come here.
pub fn hears_of_loads() -> bool {
    first_definition(c"__gmon_start__").is_some_and(is_own)
}

/// An address in the agent that was preloaded first, which may be another copy.
pub fn first_agent() -> Option<usize> {
    // No program refers to this one, so none has a stand-in for it.
    first_definition(c"utpx_attach")
}

fn first_definition(name: &CStr) -> Option<usize> {
    let program = libloading::os::unix::Library::this();
    // SAFETY: the symbol is only compared, never called.
    let first = unsafe { program.get::<extern "C" fn()>(name) };
    first.ok().map(|first| *first as usize)
}

pub fn is_own(address: usize) -> bool {
    loader::same_object(address, report as *const () as usize)
}

/// Called when the agent takes its first allocation, by which time the driver has started.
pub fn engage() {
    // Neither the driver nor the mirror's threads and mappings survive in a child.
    extern "C" fn forked() {
        hook::disable();
    }
    // Registered after the driver's and its runtime's own handlers, so it runs before them.
    extern "C" fn exiting() {
        EXITING.store(true, Ordering::Release);
        // A forked child may have the lock without the thread that holds it.
        if !hook::is_disabled() {
            drop(UNASKED.write());
        }
    }
    // A child that was forked before any allocation has no shared block yet.
    status::share();
    if !ENGAGED.swap(true, Ordering::AcqRel) {
        sys::in_forked_child(forked);
        sys::at_exit(exiting);
    }
}

pub fn is_exiting() -> bool {
    EXITING.load(Ordering::Acquire)
}

/// Runs `body` so that the driver does not shut down under it, or not at all.
pub fn unless_exiting<T>(body: impl FnOnce() -> T) -> Option<T> {
    let _unasked = UNASKED.read();
    (!is_exiting()).then(body)
}

extern "C" fn report() {
    // A forked child has its parent's counters, and nothing of its own to add.
    if !hook::is_disabled() {
        hook::shielded(|| stats::report(libraries::saw_any()));
    }
}
