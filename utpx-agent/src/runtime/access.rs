//! Managed memory as seen by code that is not a GPU call: libc, MPI and users of `utpx.h`.
//!
//! Call these inside `boundary::enter`, but for those up to `permitted_len`, which take no lock, and
//! `demote_or_warn`.

use std::sync::atomic::{AtomicU64, Ordering};

use utpx_mirror::addr::{HostAddr, Span};
pub use utpx_mirror::{Access, Reason};
use utpx_mirror::{Finished, HoldId};

use crate::log::log_once;
use crate::runtime::failure::code_for;
use crate::runtime::ffi::{Code, NOT_SUPPORTED};
use crate::runtime::session::Session;
use crate::runtime::unmirrored::Managed;
use crate::runtime::{Runtime, callback, copies, query};
use crate::{boundary, pages, state, sys};

/// No address outside these two bounds is `may_be_closed`. Assembly code reads them.
pub static CLOSED_BOUNDS: [AtomicU64; 2] = [AtomicU64::new(u64::MAX), AtomicU64::new(0)];

/// Comes before the session's first allocation.
pub fn note_session(session: &Session) {
    if !session.serves_system_calls {
        let Span { start, end } = session.mirror.arena();
        CLOSED_BOUNDS[0].fetch_min(start.0, Ordering::SeqCst);
        CLOSED_BOUNDS[1].fetch_max(end.0, Ordering::SeqCst);
    }
}

fn runtimes() -> impl Iterator<Item = &'static Runtime> {
    // A forked child has the records, but not the memory.
    copies::all().filter(|_| !state::is_disabled())
}

pub fn sessions() -> impl Iterator<Item = &'static Session> {
    runtimes().filter_map(Runtime::session)
}

pub fn session_of(address: u64) -> Option<&'static Session> {
    sessions().find(|session| session.in_arena(address).is_some())
}

pub fn has_mirrors() -> bool {
    sessions().next().is_some()
}

/// Whether the address lies where mirrored memory does.
pub fn is_mirrored(address: u64) -> bool {
    session_of(address).is_some()
}

/// Whether a system call on a closed page fails with `EFAULT`.
pub fn fails_system_calls() -> bool {
    sessions().any(|session| !session.serves_system_calls)
}

/// Whether a system call could fail so at this address.
pub fn may_be_closed(address: u64) -> bool {
    session_of(address).is_some_and(|session| !session.serves_system_calls)
}

/// The bytes of address space that the arenas take whatever the program allocates.
pub fn unused_addresses() -> u64 {
    sessions().map(|session| session.unused_addresses).sum()
}

/// How much of a buffer the program's `mprotect` lets a system call use. This takes no lock in a
/// program that has never restricted a mirror.
pub fn permitted_len(address: u64, len: u64, access: Access) -> u64 {
    let is_restricted = |session: &&Session| session.is_restricted.load(Ordering::Relaxed);
    match session_of(address).filter(is_restricted).filter(|_| boundary::is_program()) {
        Some(session) => boundary::enter(|| {
            session.mirror.permitted_len(Span::at(HostAddr(address), len), access)
        }),
        None => len,
    }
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
    sessions().for_each(Session::demote_caller_stack);
    let id = session.mirror.hold(HostAddr(address), len, access).map_err(code_for)?;
    Ok(Hold(id.map(|id| (session, id))))
}

impl Hold {
    /// Whether it holds anything.
    pub fn is_needed(&self) -> bool {
        self.0.is_some()
    }

    /// The program itself has asked for it, with `utpx_hold`.
    pub fn make_explicit(&self) {
        self.0.inspect(|(session, id)| session.mirror.make_explicit(*id));
    }

    /// Leaves it to the mirror to end the hold.
    pub fn release_when(mut self, is_finished: Finished) {
        if let Some((session, id)) = self.0.take() {
            session.mirror.release_when(id, is_finished);
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Some((session, id)) = self.0.filter(|_| !state::is_disabled()) {
            session.mirror.release(id);
        }
    }
}

/// For memory that the kernel or a device reaches whenever it likes.
pub fn demote(address: u64, len: u64, reason: Reason) -> Result<(), Code> {
    let Some(session) = session_of(address) else { return Ok(()) };
    sessions().for_each(Session::demote_caller_stack);
    let span = Span::at(HostAddr(address), len);
    match session.mirror.find(span.start) {
        Some(found) if found.demoted && found.span.covers(span) => Ok(()),
        // It would wait for itself.
        _ if in_host_function() => Err(NOT_SUPPORTED),
        _ => session.mirror.demote(span, reason).map_err(code_for),
    }
}

/// The same for a call that goes ahead in any case.
pub fn demote_or_warn(address: u64, len: u64, reason: Reason) {
    if is_mirrored(address) && boundary::is_program() {
        boundary::enter(|| warn_unless_demoted(address, len, reason));
    }
}

fn warn_unless_demoted(address: u64, len: u64, reason: Reason) {
    if let Err(code) = demote(address, len, reason) {
        log_once!(
            Warn,
            "managed memory at {address:#x} cannot be demoted (GPU error {code}, or a host function \
             is calling) and may go wrong, since {reason}; use UTPX_MODE=HOST"
        );
    }
}

/// A request for I/O names this address. One that holds it with `utpx_hold` guards it by itself.
pub fn demote_for_io(address: u64) {
    if session_of(address)
        .is_some_and(|session| !session.mirror.is_held_explicitly(HostAddr(address)))
    {
        warn_unless_demoted(address, 1, Reason::Io);
    }
}

/// The process may have got a queue for I/O whose requests the agent does not see.
pub fn demote_for_hidden_queue() {
    for arena in sessions().map(|session| session.mirror.arena()) {
        if pages::io_queues::any_is_untracked() {
            warn_unless_demoted(arena.start.0, arena.len(), Reason::UnseenIo);
        }
    }
}

/// The managed allocation that `address` points into.
pub fn find(address: u64) -> Option<Managed> {
    runtimes().find_map(|runtime| query::locate(runtime, address))
}
