//! How the agent starts, hears of GPU libraries, and meets `fork` and `exit`.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};

use utpx_common::settings::Fallback;

use crate::libraries::{self, Patching, listen};
use crate::{boundary, config, got, injected, loader, pages, state, stats, status, sys};

static STARTED: AtomicBool = AtomicBool::new(false);

#[ctor::ctor(unsafe)]
fn start() {
    injected::clean_up();
    crate::unwinder::prepare();
    config::get();
    pages::segv::prepare();
    // Two would patch the same functions. The second's wrappers only pass calls on.
    if !injected::is_late()
        && loader::first_agent().is_some_and(|first| !loader::is_in_agent(first))
    {
        return;
    }
    sys::at_exit(report);
    if injected::is_late() {
        // Here the loader's lock keeps every library as it is.
        state::set_dormant(true);
        boundary::enter(|| {
            stats::share();
            libraries::hook_new(Patching::ByInjector);
            got::rebind_new_objects();
            listen_further();
        });
        STARTED.store(true, Ordering::Release);
        return;
    }
    boundary::enter(|| libraries::hook_new(Patching::Now));
    if injected::is_injected() {
        boundary::enter(stats::share);
    }
    if !cfg!(test) && !boundary::enter(listen_further) && !status::is_hooked() {
        libraries::cannot_hook(format_args!(
            "the agent cannot see a GPU library being loaded: preload it, and build the program \
             without -pg"
        ));
    }
}

/// Listens to the loader itself, where `__gmon_start__` is not heard or no load may be missed.
/// Returns whether loads are heard of one way or the other.
fn listen_further() -> bool {
    let hears = loader::receives_gmon_start();
    if hears && config::get().fallback == Fallback::Native {
        return true;
    }
    // Outside the global scope, the agent stands in front of none of libc's functions.
    loader::first_agent().is_some() && listen::to_every_load().is_ok() || hears
}

/// The C runtime's `_init` calls this profiling hook, if anything defines it, in each library that
/// is loaded: after relocation, and before any of the library's own code.
#[unsafe(no_mangle)]
pub extern "C" fn __gmon_start__() {
    if !injected::is_late() {
        if sys::has_environment() {
            injected::clean_up();
            boundary::enter(|| libraries::hook_new(Patching::Now));
        }
    } else if STARTED.load(Ordering::Acquire) {
        boundary::enter(|| {
            libraries::hook_new(Patching::Now);
            got::rebind_new_objects();
        });
    }
}

/// Returns 1 if the GPU library is hooked and the settings rule out its managed allocator, and 0
/// otherwise. Call it once the library is loaded.
#[unsafe(no_mangle)]
pub extern "C" fn utpx_prevents_managed() -> c_int {
    (status::is_hooked() && config::get().fallback != Fallback::Native).into()
}

extern "C" fn report() {
    // A forked child has its parent's counters, and nothing of its own to add.
    if !state::is_disabled() {
        boundary::enter(|| stats::report(libraries::saw_any()));
    }
}
