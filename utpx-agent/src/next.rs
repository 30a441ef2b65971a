//! Finds the next definition of an interposed function, even in a library that was opened with
//! `RTLD_LOCAL`, as Python opens its modules.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, PoisonError, RwLock};

use crate::loader::{self, Dependencies, Object};
use crate::{arch, boundary, injected, log};

/// How many objects the program started with.
static LOADED_AT_START: LazyLock<usize> = LazyLock::new(|| loader::with_objects(|all| all.len()));

#[ctor::ctor(unsafe)]
fn count_objects() {
    LazyLock::force(&LOADED_AT_START);
}

/// The address of the next definition of an interposed libc function, or 0.
pub fn next_definition(name: &'static CStr) -> usize {
    let found = if injected::is_late() {
        Next::new(name, None).in_global_scope().unwrap_or(0) as usize
    } else {
        // SAFETY: the name is a C string.
        unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) as usize }
    };
    // Before glibc 2.36, `dlsym` can give the oldest version, which for these takes other types.
    let current = match name.to_bytes() {
        b"pthread_cond_wait" | b"pthread_cond_timedwait" => Some(c"GLIBC_2.3.2"),
        b"lio_listio" | b"lio_listio64" => Some(c"GLIBC_2.4"),
        _ => None,
    };
    // SAFETY: these are C strings, and `dlerror` is as in `look_up`.
    unsafe {
        let of = |version: &CStr| {
            libc::dlvsym(libc::RTLD_DEFAULT, name.as_ptr(), version.as_ptr()) as usize
        };
        let found = current.filter(|_| found == of(arch::OLDEST_GLIBC_VERSION)).map_or(found, of);
        libc::dlerror();
        found
    }
}

pub struct Next {
    name: &'static CStr,
    version: Option<&'static CStr>,
    /// The definition that the program started with, which every caller gets, or 0.
    global: AtomicU64,
    /// Otherwise, by caller: two modules can each bring a library of their own.
    local: RwLock<BTreeMap<u64, u64>>,
}

impl Next {
    pub const fn new(name: &'static CStr, version: Option<&'static CStr>) -> Next {
        Next { name, version, global: AtomicU64::new(0), local: RwLock::new(BTreeMap::new()) }
    }

    /// What the code at `caller` would have called. A tail call hides the true caller, so the last
    /// resort is any library's definition.
    pub fn called_from(&self, caller: u64) -> u64 {
        self.cached(caller).unwrap_or_else(|| {
            boundary::enter(|| {
                let anywhere = || self.first_among(|all| (0..all.len()).collect());
                self.search(caller, anywhere).unwrap_or_else(|| {
                    log::stop(format_args!(
                        "the program calls {:?}, which no library of its own defines; load that \
                         library first, or run without the agent",
                        self.name
                    ))
                })
            })
        })
    }

    /// The definition that is visible from the library that contains `function`.
    pub fn visible_from(&self, function: u64) -> Option<u64> {
        self.cached(function).or_else(|| self.search(function, || None))
    }

    fn cached(&self, caller: u64) -> Option<u64> {
        match self.global.load(Ordering::Relaxed) {
            0 => self.local.read().unwrap_or_else(PoisonError::into_inner).get(&caller).copied(),
            global => Some(global),
        }
    }

    /// No lock is held across the loader's functions: its own lock may be held by a caller.
    fn search(&self, caller: u64, otherwise: impl FnOnce() -> Option<u64>) -> Option<u64> {
        let global = self.in_global_scope();
        let global_index = global.and_then(index_in_load_order);
        if let Some(global) = global.filter(|_| global_index < Some(*LOADED_AT_START)) {
            self.global.store(keep_loaded(global), Ordering::Relaxed);
            return Some(global);
        }
        // A definition that became global after the caller was bound does not count. Open MPI makes
        // itself global in that way.
        let loaded_before = global.filter(|_| global_index < index_in_load_order(caller));
        let own = || self.in_scope_of(caller);
        let found = keep_loaded(loaded_before.or_else(own).or(global).or_else(otherwise)?);
        self.local.write().unwrap_or_else(PoisonError::into_inner).insert(caller, found);
        Some(found)
    }

    /// A late-injected agent is last in that scope, so the definitions that it wraps come before
    /// it.
    fn in_global_scope(&self) -> Option<u64> {
        let before = injected::is_late().then(|| self.look_up(libc::RTLD_DEFAULT));
        before.flatten().or_else(|| self.look_up(libc::RTLD_NEXT))
    }

    /// Looks in the object at `caller` and in what it depends on.
    fn in_scope_of(&self, caller: u64) -> Option<u64> {
        self.first_among(|all| {
            let index = all.iter().position(|object| object.contains(caller));
            index.map_or_else(Vec::new, |index| Dependencies::new(all).scope(index))
        })
    }

    /// Looks in the objects whose indices in the loader's list `choose` returns.
    fn first_among(&self, choose: impl FnOnce(&[Object<'_>]) -> Vec<usize>) -> Option<u64> {
        let found: Vec<u64> = loader::with_objects(|all| {
            let symbols = choose(all).into_iter().filter_map(|index| all[index].symbols());
            symbols.filter_map(|it| it.function(self.name.to_bytes(), self.version)).collect()
        });
        found.into_iter().find(|found| !leads_back(*found as usize))
    }

    fn look_up(&self, scope: *mut c_void) -> Option<u64> {
        // SAFETY: the scope is a handle or a pseudo-handle, and the names are C strings. `dlerror`
        // only clears the thread's error, which the program could mistake for its own.
        let found = unsafe {
            // Before glibc 2.36, `dlsym` can give the oldest version.
            let exact = self.version.map(|v| libc::dlvsym(scope, self.name.as_ptr(), v.as_ptr()));
            let exact = exact.filter(|found| !found.is_null());
            let found = exact.unwrap_or_else(|| libc::dlsym(scope, self.name.as_ptr()));
            libc::dlerror();
            found as usize
        };
        (found != 0 && !leads_back(found)).then_some(found as u64)
    }
}

fn leads_back(function: usize) -> bool {
    // The first agent passes its calls on to a second, so they must not go back.
    let is_first = || loader::first_agent().is_some_and(|it| loader::same_object(function, it));
    loader::is_in_agent(function) || is_first() || is_plt_stub(function)
}

/// A non-PIE program that takes a function's address exports its PLT stub under that function's
/// name. The stub jumps back to the agent.
fn is_plt_stub(address: usize) -> bool {
    const RTLD_DL_SYMENT: c_int = 1;
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    let mut symbol: *const libc::Elf64_Sym = std::ptr::null();
    // SAFETY: the call only compares the address, and stores null or the address of a symbol.
    unsafe {
        libc::dladdr1(address as _, info.as_mut_ptr(), (&raw mut symbol).cast(), RTLD_DL_SYMENT);
        symbol.as_ref().is_some_and(|symbol| symbol.st_shndx == 0)
    }
}

/// A cached function must never be unloaded.
fn keep_loaded(function: u64) -> u64 {
    loader::keep_loaded(function);
    function
}

fn index_in_load_order(address: u64) -> Option<usize> {
    loader::with_objects(|all| all.iter().position(|object| object.contains(address)))
}
