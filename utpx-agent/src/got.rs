//! Interposes an injected agent's exports as preloading would have, by writing their addresses into
//! each loaded object's GOT.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::sync::{Mutex, OnceLock};

use crate::loader::{self, Object};
use crate::log::log_once;
use crate::next::next_definition;

/// Libraries are loaded above this address. The GOT of one that is not relocated yet holds less.
const LOWEST_LIBRARY: u64 = 1 << 32;

struct Export {
    own: u64,
    /// The definition that it forwards to. `None` if that depends on the caller.
    next: Option<u64>,
}

static EXPORTS: OnceLock<HashMap<&CStr, Export>> = OnceLock::new();

/// The caller must hold the loader's lock.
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

/// Repeats the rebinding, which a concurrent lazy binding of the same function may have undone.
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
    // The heap's wrappers have nothing to do in a program that the agent joins late.
    let heap = ["__libc_", "free", "realloc", "malloc_"];
    found.retain(|(name, _)| !starts(name, &["utpx_", "__gmon_start__"]) && !starts(name, &heap));
    let export = |(name, own): (CString, u64)| {
        let name: &CStr = Box::leak(name.into_boxed_c_str());
        let is_libc = !starts(name, &["MPI_", "PMPI_", "ibv_", "io_uring_"]);
        (name, Export { own, next: is_libc.then(|| next_definition(name) as u64) })
    };
    found.into_iter().map(export).collect()
}

#[allow(unsafe_code)]
fn rebind(object: &Object<'_>, exports: &HashMap<&CStr, Export>, protected_too: bool) {
    // An object that defines the function is part of the interposition chain, so its calls are
    // left.
    let is_agent = is_agent(object);
    let entries = object.got_entries().filter(|entry| protected_too || !entry.is_protected);
    for entry in entries.filter(|entry| is_agent || !entry.is_defined) {
        let Some(Export { own, next }) = exports.get(entry.name) else { continue };
        let bound = entry.get();
        // An entry that is not bound yet points into its own object's PLT.
        let is_replaceable =
            object.contains(bound) || next.map_or(bound >= LOWEST_LIBRARY, |next| bound == next);
        // SAFETY: `own` is the agent's export of that name, and `protected_too` implies the lock.
        if is_replaceable && bound != *own && !unsafe { entry.set(*own) } {
            log_once!(
                Warn,
                "cannot wrap a library's calls of {:?}, which may fail on managed memory; restart \
                 the program with `utpx-trace run`",
                entry.name
            );
        }
    }
}
