//! Inline hooks in a GPU library.
//!
//! A statically linked runtime looks up the driver's functions itself, bypassing `LD_PRELOAD`, so
//! the functions themselves are patched. Either all required patches are applied, or none is.

mod call;
mod code;
mod library;
mod memory;
pub mod nested;
mod relay;
mod route;
mod target;

use std::collections::HashMap;
use std::io;

use utpx_common::api::{Guard, Symbol};
use utpx_common::injection::Site;

pub use self::call::Call;
use self::code::CodePages;
pub use self::library::Library;
pub use self::memory::{BounceBuffer, Image, Input, Output, is_readable, read_if_mapped};
pub use self::route::Handler;
use self::route::Route;
#[cfg(test)]
pub use self::route::call_unpatched;
use self::target::Target;
use crate::arch::detour::{Branch, Detour, DetourError, Function, Patch};
use crate::log::log;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read its file: {0}")]
    Read(#[source] io::Error),
    #[error("cannot parse its file: {0}")]
    Parse(#[from] goblin::error::Error),
    #[error("it lacks basic functions (it is too old, or is a stub)")]
    Incomplete,
    #[error("{0} {1} (this version of utpx does not know this library)")]
    Detour(&'static str, DetourError),
    #[error(
        "{0} differs from the file's (remove the breakpoint or the hook that another tool has put \
         in it)"
    )]
    Changed(&'static str),
    #[error("cannot make room for its hooks: {0}")]
    Place(#[source] io::Error),
    #[error("cannot patch {0}: {1}")]
    Write(&'static str, #[source] io::Error),
}

/// The address at which to call each function so that neither a hook nor a uprobe sees the call.
pub type Originals = HashMap<&'static str, u64>;

/// A library's patches. Their stubs and trampolines are already executable.
pub struct Hooks(Vec<Patch>);

/// Prepares hooks for the table's symbols that `wanted` selects, and for `guards`. `handler` is
/// given the originals of those functions and of `also_called`, where the library has them.
#[allow(unsafe_code)]
pub fn prepare(
    library: &Library,
    wanted: impl Fn(&Symbol) -> bool,
    guards: &[Guard],
    also_called: &[&[&'static str]],
    handler: impl FnOnce(&Originals) -> Result<&'static dyn Handler, Error>,
) -> Result<Hooks, Error> {
    let contents = library.contents()?;
    let functions = contents.functions()?;
    let targets = target::choose(library.vendor, &functions, wanted, guards);

    let mut pages = CodePages::near(library.base, 2 * targets.len() + also_called.concat().len())
        .map_err(Error::Place)?;
    let mut originals = Originals::new();
    let mut detours = Vec::new();
    for target in targets {
        match plan(target.name, target.function, &mut pages) {
            Ok((detour, original)) => {
                originals.insert(target.name, original);
                detours.push((target, detour));
            }
            Err(error) if target.is_required() => return Err(error),
            Err(error) => log!(Info, "a function goes unguarded: {error}"),
        }
    }
    for name in also_called.iter().copied().flatten() {
        if let Some(function) = functions.get(name).filter(|_| !originals.contains_key(name)) {
            // If the probe site cannot be bypassed, a tracer counts the agent's call.
            let bypass = plan(name, *function, &mut pages).map(|(_, original)| original);
            originals.insert(name, bypass.unwrap_or(function.address));
        }
    }

    let handler = handler(&originals)?;
    let mut stubs = Vec::new();
    for (Target { name, symbol, guard, .. }, detour) in detours {
        // SAFETY: it is the trampoline of the function that the symbol and the guard name.
        let route = unsafe { Route::new(symbol, guard, originals[name], handler) }.leak();
        let stub = pages.add(|_| Ok(detour.stub(route, route::entry_address())));
        stubs.push((name, detour, stub.map_err(|error| Error::Detour(name, error))?));
    }
    let patches = patches(&stubs, &originals)?;
    pages.seal().map_err(Error::Place)?;
    Ok(Hooks(patches))
}

/// The function's detour, and the address of its original.
fn plan<'file>(
    name: &'static str,
    function: Function<'file>,
    pages: &mut CodePages,
) -> Result<(Detour<'file>, u64), Error> {
    let failed = |error| Error::Detour(name, error);
    let detour = Detour::plan(name, function).map_err(failed)?;
    if !code::is_loaded(function, detour.displaced()) {
        return Err(Error::Changed(name));
    }
    let original = pages.add(|at| detour.original(at)).map_err(failed)?;
    Ok((detour, original))
}

/// The patches that lead from each function to its stub.
#[allow(unsafe_code)]
fn patches(
    stubs: &[(&'static str, Detour<'_>, u64)],
    originals: &Originals,
) -> Result<Vec<Patch>, Error> {
    let mut relay = None;
    if stubs.iter().any(|(_, detour, stub)| detour.distance(*stub).is_none()) {
        log!(Info, "no addresses are free near the library; its hooks go through a relay");
        let stubs: Vec<_> = stubs.iter().map(|(_, detour, stub)| (detour.at(), *stub)).collect();
        // SAFETY: a library is prepared once each time that it is loaded, so it has no relay yet.
        relay = Some(unsafe { relay::install(&stubs) }.map_err(Error::Place)?);
    }
    let patch = |&(name, ref detour, stub): &(_, Detour<'_>, _)| {
        let branch = relay.map_or(Branch::Jump { stub }, |relay| Branch::Call { relay });
        detour.patch(name, branch, originals[name]).map_err(|error| Error::Detour(name, error))
    };
    stubs.iter().map(patch).collect()
}

impl Hooks {
    /// # Safety
    /// The library must be loaded, and no thread may be running its code.
    #[allow(unsafe_code)]
    pub unsafe fn apply(&self) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { code::apply(&self.0) }.map_err(|(name, error)| Error::Write(name, error))
    }

    /// The patches, for the injector to apply while it has every thread stopped.
    pub fn sites(&self) -> Result<Vec<Site>, Error> {
        let site = |it: &Patch| it.site().ok_or(Error::Detour(it.name, DetourError::Immovable));
        self.0.iter().map(site).collect()
    }

    pub fn are_all_applied(&self) -> bool {
        self.0.iter().all(code::is_applied)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether any patch is applied. The library must be loaded, from the same file and at the same
    /// address.
    pub fn is_in_place(&self) -> bool {
        self.0.iter().any(code::is_applied)
    }
}
