//! Changes to the mappings of mirrored memory.
//!
//! The program expects that memory to be private and anonymous, so each call emulates its effect on
//! such memory. None reaches the arena unchanged: it would open closed pages, or keep bytes that
//! should be discarded.

#![allow(unsafe_code)]

use std::ffi::c_int;

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, PROT_READ, PROT_WRITE};
use nix::errno::Errno;
use utpx_mirror::addr::{HostAddr, PAGE, Span};

use super::entry::{Call, FAILED, fail};
use crate::boundary;
use crate::log::log_once;
use crate::runtime::MirrorEngine;
use crate::runtime::access::{self, Access, Reason};
use crate::runtime::failure::stop;

const READ_WRITE: c_int = PROT_READ | PROT_WRITE;
/// The bits of `mmap`'s flags that say whether a mapping is shared.
const MAP_TYPE: c_int = 0xf;
const NO_KEY: c_int = -1;
/// The advice values from `MADV_NORMAL` to this one, `MADV_COLLAPSE`, change no contents, except
/// for those that `advise` handles.
const LAST_HINT: c_int = 25;

/// Mirrored pages that the program names in a call.
struct MirroredRange {
    engine: &'static MirrorEngine,
    span: Span,
}

impl MirroredRange {
    /// `None` also for a range that the kernel refuses or ignores.
    fn new(start: u64, len: u64) -> Option<MirroredRange> {
        let engine = access::engine_of(start)?;
        let span = Span::at(HostAddr(start), len.checked_next_multiple_of(PAGE)?);
        let is_valid =
            start.is_multiple_of(PAGE) && len > 0 && engine.mirror().arena().covers(span);
        (is_valid && boundary::is_program()).then_some(MirroredRange { engine, span })
    }

    fn of(call: &Call) -> Option<MirroredRange> {
        MirroredRange::new(call.args()[0], call.args()[1])
    }

    fn permit(&self, protection: c_int) {
        let allowed = match protection {
            _ if protection & PROT_WRITE != 0 => Some(Access::Write),
            _ if protection & PROT_READ != 0 => Some(Access::Read),
            _ => None,
        };
        if allowed != Some(Access::Write) {
            self.engine.view().note_restriction();
        }
        let permit = || self.engine.mirror().permit(self.span, allowed);
        boundary::enter(|| permit().unwrap_or_else(|error| stop(&error)));
    }

    fn clear(&self) {
        if boundary::enter(access::in_host_function) {
            // SAFETY: the program asks for these bytes to be zeros. `Mirror::clear` would deadlock
            // waiting for the host function, whereas a fault is served.
            return unsafe {
                (self.span.start.0 as *mut u8).write_bytes(0, self.span.len() as usize)
            };
        }
        boundary::enter(|| {
            self.engine.mirror().clear(self.span).unwrap_or_else(|error| stop(&error))
        });
    }

    fn remapped(&self) -> Vec<Span> {
        boundary::enter(|| self.engine.mirror().remapped(self.span))
    }

    /// Forwards a call that maps other pages over the range.
    fn remap(&self, call: &Call) -> u64 {
        let (mut result, mut errno) = (FAILED, Errno::last());
        boundary::enter(|| {
            if access::in_host_function() {
                crate::log::stop(format_args!(
                    "a host function maps other pages over managed memory, which would wait for \
                     itself: do that on an ordinary thread, or run without the agent"
                ));
            }
            let change = || {
                errno.set();
                (result, errno) = (call.forward(), Errno::last());
                // The low half of a page-aligned address is never -1.
                result as i32 != -1
            };
            self.engine.mirror().remap(self.span, change).unwrap_or_else(|error| {
                crate::log::stop(format_args!(
                    "the program has mapped other pages over managed memory, and the GPU cannot be \
                     given them ({error}): read the file into it instead, or run without the agent"
                ))
            });
        });
        errno.set();
        result
    }

    fn demote(&self) {
        access::demote_or_warn(self.span.start.0, self.span.len(), Reason::Remapped);
    }
}

/// # Safety
/// The call must be `mmap`.
pub unsafe fn map(call: &Call) -> Option<u64> {
    let (protection, flags) = (call.int(2), call.int(3));
    let pages = MirroredRange::of(call)
        .filter(|_| flags & (MAP_FIXED | libc::MAP_FIXED_NOREPLACE) == MAP_FIXED)?;
    let is_plain = flags & (MAP_TYPE | MAP_ANONYMOUS) == MAP_PRIVATE | MAP_ANONYMOUS;
    if is_plain && pages.remapped().is_empty() {
        pages.permit(READ_WRITE);
        pages.clear();
    } else {
        // The GPU driver pins only writable pages, and a file that is open read-only can be mapped
        // writable only as a private copy.
        // SAFETY: this command takes no argument, and changes nothing.
        let mode = || unsafe { libc::fcntl(call.int(4), libc::F_GETFL) } & libc::O_ACCMODE;
        let is_read_only =
            flags & MAP_ANONYMOUS == 0 && protection & PROT_WRITE == 0 && mode() == libc::O_RDONLY;
        if is_read_only && flags & MAP_TYPE != MAP_PRIVATE {
            boundary::enter(|| {
                log_once!(
                    Warn,
                    "a read-only file that is mapped over managed memory becomes a private copy, \
                     which later changes to the file do not reach: open it for writing too"
                );
            });
        }
        let flags = if is_read_only { flags & !MAP_TYPE | MAP_PRIVATE } else { flags };
        // SAFETY: neither word is a pointer.
        let writable =
            unsafe { call.with(2, (protection | READ_WRITE) as u64).with(3, flags as u64) };
        if pages.remap(&writable) == FAILED {
            return Some(FAILED);
        }
    }
    pages.permit(protection);
    if protection & !READ_WRITE != 0 {
        // SAFETY: the program has just mapped this range with this protection.
        unsafe { libc::mprotect(call.args()[0] as _, call.args()[1] as usize, protection) };
    }
    Some(call.args()[0])
}

/// The addresses stay reserved, so that nothing else is mapped there before they are freed. They
/// also stay accessible: AMD's driver stops the GPU's queues for a registered range that is not.
///
/// # Safety
/// The call must be `munmap`.
pub unsafe fn unmap(call: &Call) -> Option<u64> {
    let pages = MirroredRange::of(call)?;
    pages.permit(READ_WRITE);
    pages.clear();
    Some(0)
}

pub fn remap(call: &Call) -> Option<u64> {
    if MirroredRange::new(call.args()[0], 1).is_some() {
        boundary::enter(|| {
            log_once!(
                Warn,
                "mremap fails on managed memory, whose pages the GPU would lose: allocate and copy"
            );
        });
        return Some(fail(Errno::EINVAL));
    }
    let target = (call.int(3) & libc::MREMAP_FIXED != 0).then_some(call.args()[4])?;
    Some(MirroredRange::new(target, call.args()[2])?.remap(call))
}

pub fn protect(call: &Call) -> Option<u64> {
    change_protection(call, false)
}

pub fn protect_with_key(call: &Call) -> Option<u64> {
    change_protection(call, call.int(3) != NO_KEY)
}

fn change_protection(call: &Call, has_key: bool) -> Option<u64> {
    let (pages, protection) = (MirroredRange::of(call)?, call.int(2));
    if protection & !(READ_WRITE | libc::PROT_EXEC) != 0 {
        return None;
    }
    // The mirror tracks only read and write access, so any other protection needs demotion first.
    let is_plain = !has_key && protection & libc::PROT_EXEC == 0;
    if !is_plain {
        pages.demote();
    }
    pages.permit(protection);
    is_plain.then_some(0)
}

/// # Safety
/// The call must be `madvise`.
pub unsafe fn advise(call: &Call) -> Option<u64> {
    let pages = MirroredRange::of(call)?;
    // SAFETY: with no length, the kernel only checks the advice.
    if unsafe { call.with(1, 0) }.forward() as i32 != 0 {
        return Some(FAILED);
    }
    match call.int(2) {
        libc::MADV_DONTNEED | libc::MADV_DONTNEED_LOCKED => {
            pages.clear();
            for span in pages.remapped() {
                // SAFETY: the range is a part of the one that the program named.
                let part = unsafe { call.with(0, span.start.0).with(1, span.len()) };
                if (MirroredRange { span, ..pages }).remap(&part) as i32 != 0 {
                    return Some(FAILED);
                }
            }
        }
        // It is for shared memory only.
        libc::MADV_REMOVE => return Some(fail(Errno::EINVAL)),
        advice @ (libc::MADV_WIPEONFORK | libc::MADV_KEEPONFORK) => {
            let wipes = advice == libc::MADV_WIPEONFORK;
            boundary::enter(|| pages.engine.mirror().wipe_on_fork(pages.span, wipes));
        }
        // A hint would split the VMA, and the agent gives its own hints.
        ..=LAST_HINT => {}
        _ => {
            pages.demote();
            return None;
        }
    }
    Some(0)
}

/// Locks or unlocks the same pages through the alias, where no page is closed.
///
/// # Safety
/// The call must be `mlock`, `mlock2` or `munlock`.
pub unsafe fn lock(call: &Call) -> Option<u64> {
    let offset = call.args()[0] % PAGE;
    let pages = MirroredRange::new(call.args()[0] - offset, call.args()[1].checked_add(offset)?)?;
    let alias = boundary::enter(|| pages.engine.mirror().alias(pages.span));
    // SAFETY: the alias is as long as the view, and locking changes no contents.
    Some(unsafe { call.with(0, alias.0 + offset) }.forward())
}
