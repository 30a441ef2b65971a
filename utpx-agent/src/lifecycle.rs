//! How the agent starts, hears of GPU libraries, and meets `fork` and `exit`.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use utpx_common::api::Vendor;
use utpx_common::settings::{Choice, Fallback};

use crate::hook::{self, Installed, Library};
use crate::log::{self, LogLevel, log};
use crate::{config, cuda, hip, pages, stats, sys};

/// Each GPU library that is loaded, with its hooks unless they could not be put in.
static LIBRARIES: Mutex<Vec<(Library, Option<Installed>)>> = Mutex::new(Vec::new());
static SAW_LIBRARY: AtomicBool = AtomicBool::new(false);
static HOOKED: AtomicBool = AtomicBool::new(false);
static ENGAGED: AtomicBool = AtomicBool::new(false);
static EXITING: AtomicBool = AtomicBool::new(false);

#[ctor::ctor(unsafe)]
fn start() {
    config::get();
    pages::segv::prepare();
    sys::at_exit(report);
    hook::shielded(hook_new_libraries);
    if !cfg!(test) && !hears_of_loads() && !HOOKED.load(Ordering::Acquire) {
        cannot_hook(format_args!(
            "the agent cannot see a GPU library being loaded: preload it, and build the program \
             without -pg"
        ));
    }
}

/// The C runtime's `_init` calls this profiling hook, if anything defines it, in each library that
/// is loaded: after relocation, and before any of the library's own code.
#[unsafe(no_mangle)]
pub extern "C" fn __gmon_start__() {
    if sys::has_environment() {
        hook::shielded(hook_new_libraries);
    }
}

/// Returns 1 if the GPU library is hooked and the settings rule out its managed allocator, and 0
/// otherwise. Call it once the library is loaded.
#[unsafe(no_mangle)]
pub extern "C" fn utpx_prevents_managed() -> c_int {
    (HOOKED.load(Ordering::Acquire) && config::get().fallback != Fallback::Native).into()
}

/// Whether other libraries' calls of `__gmon_start__` come here.
fn hears_of_loads() -> bool {
    let program = libloading::os::unix::Library::this();
    // SAFETY: the symbol is only compared, never called.
    let first = unsafe { program.get::<extern "C" fn()>(c"__gmon_start__") };
    first.is_ok_and(|first| Library::same_object(*first as usize, report as *const () as usize))
}

fn hook_new_libraries() {
    // The loader runs initialisers one at a time, so only a fork can leave this locked.
    let Ok(mut known) = LIBRARIES.try_lock() else { return };
    let loaded = Library::loaded();
    // A library that was unloaded can come back at the same address, without its patches.
    known.retain(|(library, hooks)| {
        loaded.contains(library) && hooks.as_ref().is_none_or(Installed::is_in_place)
    });
    for library in loaded {
        if known.iter().all(|(other, _)| *other != library) {
            let hooks = match library.vendor {
                Vendor::Cuda => cuda::install(&library),
                Vendor::Hip => hip::install(&library),
                // It has no managed memory.
                Vendor::Xpu => continue,
            };
            SAW_LIBRARY.store(true, Ordering::Relaxed);
            match &hooks {
                Ok(hooks) => log!(Info, "hooked {} functions of {:?}", hooks.len(), library.path),
                Err(error) => cannot_hook(format_args!("cannot hook {:?}: {error}", library.path)),
            }
            known.push((library, hooks.ok()));
        }
    }
    let hooked = !known.is_empty() && known.iter().all(|(_, hooks)| hooks.is_some());
    HOOKED.store(hooked, Ordering::Release);
}

fn cannot_hook(cause: std::fmt::Arguments<'_>) {
    let fallback = config::get().fallback;
    if fallback == Fallback::Native {
        log!(Warn, "{cause}; the program runs without the agent");
    } else {
        let setting = format_args!("{}={}", Fallback::VARIABLE, fallback.name());
        log::write(LogLevel::Error, format_args!("{cause}; {setting} rules out running without"));
        sys::exit_now(1);
    }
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
    }
    if !ENGAGED.swap(true, Ordering::AcqRel) {
        sys::in_forked_child(forked);
        sys::at_exit(exiting);
    }
}

pub fn is_exiting() -> bool {
    EXITING.load(Ordering::Acquire)
}

extern "C" fn report() {
    // A forked child has its parent's counters, and nothing of its own to add.
    if !hook::is_disabled() {
        hook::shielded(|| stats::report(SAW_LIBRARY.load(Ordering::Relaxed)));
    }
}
