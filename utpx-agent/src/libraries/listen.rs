//! Detects the loads that `__gmon_start__` misses: those of a library with no `_init`, those in a
//! program built with `-pg`, and those in another namespace, which has no agent to bind it to.

#![allow(unsafe_code)]

use std::io;
use std::sync::{Once, OnceLock};

use super::{Patching, cannot_hook, hook_new};
use crate::loader::breakpoint;
use crate::{arch, boundary, loader, next, sys};

/// This patches the loader's code, so it is used only in the processes that need it.
pub fn to_every_load() -> Result<(), &'static io::Error> {
    static INSTALLED: OnceLock<io::Result<()>> = OnceLock::new();
    extern "C" fn changed() {
        boundary::enter(|| hook_new(Patching::Now));
    }
    INSTALLED.get_or_init(|| breakpoint::install(changed)).as_ref().copied()
}

// It ends in a tail call, since the loader uses the search paths of the object that it returns to.
arch::tail_call_export!(fn dlmopen => before_dlmopen);

/// Returns the address of libc's `dlmopen`.
extern "C" fn before_dlmopen(namespace: libc::Lmid_t) -> usize {
    boundary::enter(|| {
        if namespace != libc::LM_ID_BASE && loader::first_agent().is_some_and(loader::is_in_agent) {
            before_namespace();
        }
        next::next_definition(c"dlmopen")
    })
}

fn before_namespace() {
    static DONE: Once = Once::new();
    DONE.call_once(|| {
        if let Err(error) = to_every_load() {
            cannot_hook(format_args!("the agent cannot see what dlmopen loads: {error}"));
        }
        // That namespace's threads may enter the hooks, and this namespace's libc takes no locks
        // until it has started a thread itself.
        let _ = sys::spawn(c"utpx-idle", || {});
    });
}
