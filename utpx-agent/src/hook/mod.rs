//! Inline hooks in a GPU library.
//!
//! A statically linked runtime looks the driver's functions up by itself, past `LD_PRELOAD`, so
//! the functions themselves are patched. Either every patch goes in or none does.

mod call;
mod code;
mod detour;
mod library;
mod mapped_file;
mod user;

use std::collections::HashMap;
use std::io;

use utpx_common::api::{SYMBOLS, Symbol};

use self::call::Hook;
pub use self::call::{Call, Handler, disable, is_disabled, shielded, unshielded};
use self::code::{CodePages, Patch};
use self::detour::{Detour, DetourError};
pub use self::library::Library;
pub use self::mapped_file::MappedFile;
pub use self::user::{Pointer, Staged, is_readable};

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
    #[error("{0} differs from the file's (a debugger or another tool has changed it)")]
    Changed(&'static str),
    #[error("cannot place code near it: {0}")]
    Place(#[source] io::Error),
    #[error("cannot patch {0}: {1}")]
    Write(&'static str, #[source] io::Error),
}

/// The address at which to call each function so that neither a hook nor a uprobe sees the call.
pub type Originals = HashMap<&'static str, u64>;

pub struct Installed(Vec<Patch>);

/// Hooks the table's symbols that `wanted` picks. The handler is made first, and is given the
/// originals of those and of `also_called`, as far as the library has them.
pub fn install(
    library: &Library,
    wanted: impl Fn(&Symbol) -> bool,
    also_called: &[&[&'static str]],
    handler: impl FnOnce(&Originals) -> Result<&'static dyn Handler, Error>,
) -> Result<Installed, Error> {
    let file = MappedFile::open(&library.path).map_err(Error::Read)?;
    let functions = library.functions(&file)?;
    let hooked: Vec<_> = SYMBOLS
        .iter()
        .filter(|symbol| symbol.vendor == library.vendor && wanted(symbol))
        .filter(|symbol| functions.contains_key(symbol.name))
        .collect();

    let mut pages = CodePages::near(library.base, 2 * hooked.len() + also_called.concat().len())
        .map_err(Error::Place)?;
    let mut originals = Originals::new();
    let mut detours = Vec::new();
    for symbol in hooked {
        let failed = |error| Error::Detour(symbol.name, error);
        let detour = Detour::plan(functions[symbol.name]).map_err(failed)?;
        if !code::is_loaded(functions[symbol.name], detour.displaced(), detour.probe()) {
            return Err(Error::Changed(symbol.name));
        }
        originals.insert(symbol.name, pages.add(|at| detour.original(at)).map_err(failed)?);
        detours.push((symbol, detour));
    }
    for name in also_called.iter().copied().flatten() {
        if let Some(function) = functions.get(name).filter(|_| !originals.contains_key(name)) {
            // Where there is no way round a probe's site, a tracer counts the agent's call.
            let bypass = Detour::plan(*function).and_then(|plan| pages.add(|at| plan.original(at)));
            originals.insert(name, bypass.unwrap_or(function.address));
        }
    }

    let handler = handler(&originals)?;
    let mut patches = Vec::new();
    for (symbol, detour) in detours {
        let failed = |error| Error::Detour(symbol.name, error);
        let hook = Hook::leak(symbol, originals[symbol.name], handler);
        let stub = pages.add(|_| Ok(detour.stub(hook, call::entry_address()))).map_err(failed)?;
        patches.push(detour.patch(symbol.name, stub).map_err(failed)?);
    }
    pages.seal().map_err(Error::Place)?;
    code::apply(&patches).map_err(|(name, error)| Error::Write(name, error))?;
    Ok(Installed(patches))
}

impl Installed {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The library must be loaded, from the same file and at the same address.
    pub fn is_in_place(&self) -> bool {
        self.0.iter().any(Patch::is_applied)
    }
}
