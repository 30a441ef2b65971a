//! The GPU libraries that are loaded, and whether each is hooked.

use std::fmt::Arguments;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use utpx_common::api::Vendor;
use utpx_common::injection::Site;
use utpx_common::settings::{Choice, Fallback};

use crate::hook::{Hooks, Library};
use crate::log::{self, LogLevel, log};
use crate::{config, cuda, hip, injected, status, sys};

/// Each library, with its hooks unless they could not be put in.
static LIBRARIES: Mutex<Vec<(Library, Option<&Hooks>)>> = Mutex::new(Vec::new());
/// The hooks of the libraries that were there before an injection, or why there are none.
static EARLIER: OnceLock<Result<Earlier, String>> = OnceLock::new();
static SAW_ANY: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patching {
    /// The library's code has not run yet.
    Now,
    /// Other threads may be in it, so they have to be stopped first.
    ByInjector,
}

#[derive(Default)]
pub struct Earlier {
    pub hooks: Vec<&'static Hooks>,
    pub sites: Vec<Site>,
}

pub fn saw_any() -> bool {
    SAW_ANY.load(Ordering::Relaxed)
}

/// `None` unless the agent came late.
pub fn earlier() -> Option<&'static Result<Earlier, String>> {
    EARLIER.get()
}

/// The caller has the loader's lock.
pub fn hook_new(patching: Patching) {
    // The loader runs initialisers one at a time, so only a fork can leave this locked.
    let Ok(mut known) = LIBRARIES.try_lock() else { return };
    let loaded = Library::loaded();
    // A library that was unloaded can come back at the same address, without its patches.
    known.retain(|(library, hooks)| {
        loaded.contains(library) && hooks.is_none_or(|it| it.is_in_place() || is_earlier(it))
    });
    let (mut earlier, mut problem) = (Earlier::default(), None);
    for library in loaded {
        if known.iter().any(|(other, _)| *other == library) {
            continue;
        }
        let prepare = match library.vendor {
            Vendor::Cuda => cuda::prepare,
            Vendor::Hip => hip::prepare,
            // It has no managed memory.
            Vendor::Xpu => continue,
        };
        SAW_ANY.store(true, Ordering::Relaxed);
        status::share();
        let hooks = prepare(&library).and_then(|hooks| {
            let hooks: &Hooks = Box::leak(Box::new(hooks));
            match patching {
                Patching::Now => hooks.apply()?,
                Patching::ByInjector => {
                    library.pin();
                    earlier.sites.extend(hooks.sites()?);
                    earlier.hooks.push(hooks);
                }
            }
            Ok(hooks)
        });
        match (&hooks, patching) {
            (Ok(hooks), _) => log!(Info, "hooked {} functions of {:?}", hooks.len(), library.path),
            (Err(error), Patching::Now) => {
                cannot_hook(format_args!("cannot hook {:?}: {error}", library.path));
            }
            (Err(error), Patching::ByInjector) => {
                problem = Some(format!("cannot hook {:?}: {error}", library.path));
            }
        }
        known.push((library, hooks.ok()));
    }
    if patching == Patching::ByInjector {
        EARLIER.get_or_init(|| problem.map_or(Ok(earlier), Err));
    }
    status::note_hooked(!known.is_empty() && known.iter().all(|(_, hooks)| hooks.is_some()));
}

/// Such a library stays loaded, and may not be patched yet.
fn is_earlier(hooks: &Hooks) -> bool {
    let mut all = earlier().into_iter().flatten().flat_map(|earlier| &earlier.hooks);
    all.any(|other| std::ptr::eq(*other, hooks))
}

pub fn cannot_hook(cause: Arguments<'_>) {
    let fallback = config::get().fallback;
    // Whoever started a program that was injected into never asked for the agent.
    if fallback == Fallback::Native || injected::is_injected() {
        log!(Warn, "{cause}; the program runs without the agent");
    } else {
        let setting = format_args!("{}={}", Fallback::VARIABLE, fallback.name());
        status::note_stop();
        log::write(
            LogLevel::Error,
            format_args!(
                "{cause}; {setting} rules out running without the agent (unset it to run with the \
                 library's own managed memory)"
            ),
        );
        sys::exit_now(1);
    }
}
