//! Puts an agent that came late in front of the functions that it exports, as preloading would
//! have: each object's slot for such a function gets the agent's address.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::sync::{Mutex, OnceLock};

use crate::loader::{self, Object};
use crate::log::log_once;
use crate::next::hidden_definition;

/// Libraries are loaded above this, and the slots of one that is not relocated yet hold less.
const LOWEST_LIBRARY: u64 = 1 << 32;

struct Export {
    own: u64,
    /// The one definition that it passes calls on to. The others ask who is calling.
    next: Option<u64>,
}

static EXPORTS: OnceLock<HashMap<&CStr, Export>> = OnceLock::new();

/// The caller has the loader's lock.
pub fn rebind_new_objects() {
    /// The count of unloads, and how much of the loader's list has been done since the last.
    static DONE: Mutex<(u64, usize)> = Mutex::new((0, 0));
    let exports = EXPORTS.get_or_init(exports);
    // Only a fork can leave this locked.
    let Ok(mut done) = DONE.try_lock() else { return };
    loader::with_objects(|all| {
        let now = (loader::counts().unloads, all.len());
        let (unloads, count) = std::mem::replace(&mut *done, now);
        let new = all.iter().skip(if unloads == now.0 { count } else { 0 });
        new.for_each(|object| rebind(object, exports, true));
    });
}

/// A thread that was binding a function lazily at that moment has undone the change to its slot.
pub fn rebind_lazy_slots() {
    if let Some(exports) = EXPORTS.get() {
        loader::with_objects(|all| all.iter().for_each(|object| rebind(object, exports, false)));
    }
}

fn is_agent(object: &Object<'_>) -> bool {
    object.contains(is_agent as *const () as u64)
}

fn exports() -> HashMap<&'static CStr, Export> {
    let mut found = Vec::<(CString, u64)>::new();
    loader::with_objects(|all| {
        for symbols in all.iter().filter(|object| is_agent(object)).filter_map(Object::symbols) {
            found.extend(symbols.functions().map(|(name, address)| (name.to_owned(), address)));
        }
    });
    let starts = |name: &CStr, any: &[&str]| {
        any.iter().any(|prefix| name.to_bytes().starts_with(prefix.as_bytes()))
    };
    found.retain(|(name, _)| !starts(name, &["utpx_", "__gmon_start__"]));
    let export = |(name, own): (CString, u64)| {
        let name: &CStr = Box::leak(name.into_boxed_c_str());
        let is_libc = !starts(name, &["MPI_", "PMPI_", "ibv_", "io_uring_"]);
        (name, Export { own, next: is_libc.then(|| hidden_definition(name) as u64) })
    };
    found.into_iter().map(export).collect()
}

#[allow(unsafe_code)]
fn rebind(object: &Object<'_>, exports: &HashMap<&CStr, Export>, protected_too: bool) {
    // An object that defines the function is a link of the chain, and its own calls stay its own.
    let is_agent = is_agent(object);
    let slots = object.slots().filter(|slot| protected_too || !slot.is_protected);
    for slot in slots.filter(|slot| is_agent || !slot.is_defined) {
        let Some(Export { own, next }) = exports.get(slot.name) else { continue };
        let bound = slot.get();
        // A slot that is not bound yet points into its own object.
        let leads_on =
            object.contains(bound) || next.map_or(bound >= LOWEST_LIBRARY, |next| bound == next);
        // SAFETY: `own` is the agent's export of that name, and `protected_too` implies the lock.
        if leads_on && bound != *own && !unsafe { slot.set(*own) } {
            log_once!(
                Warn,
                "cannot wrap a library's calls of {:?}, which may fail on managed memory; restart \
                 the program with `utpx-trace run`",
                slot.name
            );
        }
    }
}
