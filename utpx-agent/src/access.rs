//! Managed memory as seen by code that is not a GPU call: libc, MPI and users of `utpx.h`.
//!
//! Call these inside `hook::shielded`, but for `is_mirrored` and `fails_system_calls`, which take
//! no lock.

use std::sync::OnceLock;

use crate::addr::{HostAddr, Span};
pub use crate::mirror::Access;
use crate::mirror::{HoldId, Reason};
use crate::runtime::failure::code_for;
use crate::runtime::ffi::Code;
use crate::runtime::session::Session;
use crate::runtime::unmirrored::Managed;
use crate::runtime::{Runtime, callback, query};
use crate::{hook, sys};

/// The GPU libraries that have been asked for managed memory.
static RUNTIMES: [OnceLock<&Runtime>; 4] = [const { OnceLock::new() }; 4];

pub fn register(runtime: &'static Runtime) {
    RUNTIMES.iter().any(|slot| std::ptr::eq(*slot.get_or_init(|| runtime), runtime));
}

fn runtimes() -> impl Iterator<Item = &'static Runtime> {
    // A forked child has the records, but not the memory.
    RUNTIMES.iter().map_while(|slot| slot.get().copied()).filter(|_| !hook::is_disabled())
}

fn session_of(address: u64) -> Option<&'static Session> {
    runtimes().filter_map(Runtime::session).find(|session| session.in_arena(address).is_some())
}

/// Whether the address lies where mirrored memory does.
pub fn is_mirrored(address: u64) -> bool {
    session_of(address).is_some()
}

/// Whether a system call on a closed page fails with `EFAULT`.
pub fn fails_system_calls() -> bool {
    runtimes().filter_map(Runtime::session).any(|session| !session.serves_system_calls)
}

/// There, `hold` opens the range but cannot keep it so: other threads' GPU calls close it again.
pub fn in_host_function() -> bool {
    callback::is_running_on(sys::thread_id())
}

/// Keeps a range open on the host until it is dropped.
pub struct Hold(Option<(&'static Session, HoldId)>);

/// Brings `len` bytes, or with `None` the whole allocation, to the host. GPU work that needs them
/// while they are held demotes the allocation. Memory that is not mirrored needs no hold, and gets an
/// empty one.
pub fn hold(address: u64, len: Option<u64>, access: Access) -> Result<Hold, Code> {
    let Some(session) = session_of(address) else { return Ok(Hold(None)) };
    if in_host_function() {
        callback::borrow(session, HostAddr(address), len);
        return Ok(Hold(None));
    }
    let id = session.mirror.hold(HostAddr(address), len, access).map_err(code_for)?;
    Ok(Hold(id.map(|id| (session, id))))
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Some((session, id)) = self.0.filter(|_| !hook::is_disabled()) {
            session.mirror.release(id);
        }
    }
}

/// A network card reaches registered pages whenever it likes, so they stay on the host for good.
pub fn demote_for_rdma(address: u64, len: u64) -> Result<(), Code> {
    let span = Span::at(HostAddr(address), len);
    session_of(address)
        .map_or(Ok(()), |session| session.mirror.demote(span, Reason::Rdma).map_err(code_for))
}

/// The managed allocation that `address` points into.
pub fn find(address: u64) -> Option<Managed> {
    runtimes().find_map(|runtime| query::locate(runtime, address))
}
