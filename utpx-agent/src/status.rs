//! The status block, and the memory file through which the tracer reads it.
//!
//! The block is a page of the agent's own data, over which the file is mapped. No descriptor stays
//! open: the tracer finds the file among the process's mappings.

#![allow(unsafe_code)]

use std::ffi::{CString, c_int, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, Once};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use utpx_common::settings::{Addressing, Choice, Faults};
use utpx_common::status::{Block, FILE_NAME, Status};

use crate::log::log;
use crate::pages::Arena;
use crate::{config, hook, injected, sys};

const LEN: usize = size_of::<Block>();
const WRITABLE: c_int = libc::PROT_READ | libc::PROT_WRITE;

static BLOCK: Block = Block::new();
pub static STATUS: &Status = &BLOCK.counters;

/// Whether this process has tried to share its block.
static SHARED: AtomicBool = AtomicBool::new(false);

/// The addressing in use, which may not be the one asked for.
pub fn note_addressing(addressing: Addressing) {
    BLOCK.addressing.store(addressing.code(), Ordering::Relaxed);
}

pub fn addressing() -> Addressing {
    Addressing::from_code(BLOCK.addressing.load(Ordering::Relaxed)).unwrap_or_default()
}

pub fn note_back_end(faults: Faults) {
    BLOCK.back_end.store(faults.code(), Ordering::Relaxed);
}

pub fn back_end() -> Option<Faults> {
    Faults::from_code(BLOCK.back_end.load(Ordering::Relaxed)).filter(|it| *it != Faults::Auto)
}

pub fn note_hooked(hooked: bool) {
    BLOCK.hooked.store(hooked.into(), Ordering::Release);
}

pub fn is_hooked() -> bool {
    BLOCK.hooked.load(Ordering::Acquire) == 1 && !hook::is_dormant()
}

pub fn note_active() {
    BLOCK.active.store(1, Ordering::Release);
}

pub fn note_stop() {
    BLOCK.stopped.store(1, Ordering::Release);
}

/// Shares the block, once. Nothing may be counted before this.
pub fn share() {
    static SHARING: Mutex<()> = Mutex::new(());
    static WATCH_FORKS: Once = Once::new();
    if SHARED.load(Ordering::Acquire) {
        return;
    }
    let _one_at_a_time = SHARING.lock();
    if SHARED.load(Ordering::Acquire) {
        return;
    }
    BLOCK.arrival.store(injected::arrival() as u32, Ordering::Relaxed);
    BLOCK.mode.store(config::get().mode.code(), Ordering::Relaxed);
    BLOCK.fallback.store(config::get().fallback.code(), Ordering::Relaxed);
    BLOCK.active.store((!hook::is_dormant()).into(), Ordering::Relaxed);
    WATCH_FORKS.call_once(|| sys::in_forked_child(make_private));
    if let Err(error) = map_file() {
        log!(Info, "the tracer cannot read the agent's counters: {error}");
    }
    SHARED.store(true, Ordering::Release);
}

fn map_file() -> nix::Result<()> {
    if Arena::max_len() < LEN as u64 {
        return Err(Errno::EFBIG);
    }
    let name = CString::new(FILE_NAME).expect("it has no NUL");
    // SAFETY: the name is a C string, and a successful call returns a new descriptor.
    let file = unsafe {
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        OwnedFd::from_raw_fd(Errno::result(libc::memfd_create(name.as_ptr(), flags))?)
    };
    nix::unistd::ftruncate(&file, LEN as i64)?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
    replace_page(libc::MAP_SHARED, file.as_raw_fd())?;
    // The kernel tells a tracer of executable mappings only, so one is made for a moment.
    if let Ok(at) = map(libc::PROT_READ | libc::PROT_EXEC, libc::MAP_PRIVATE, file.as_raw_fd()) {
        // SAFETY: nothing else knows of that mapping.
        unsafe { libc::munmap(at, LEN) };
    }
    Ok(())
}

/// A forked child must not write into its parent's block.
extern "C" fn make_private() {
    let errno = Errno::last_raw();
    if replace_page(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1).is_err() {
        hook::disable();
    }
    SHARED.store(false, Ordering::Release);
    Errno::set_raw(errno);
}

/// Puts a new page with the same contents in the block's place, in one step.
fn replace_page(flags: c_int, fd: c_int) -> nix::Result<()> {
    let (page, block) = (map(WRITABLE, flags, fd)?, (&raw const BLOCK).cast::<c_void>());
    // SAFETY: the block is a whole page of its own, and keeps its address and its contents.
    unsafe {
        ptr::copy_nonoverlapping(block, page, LEN);
        let moved = libc::mremap(page, LEN, LEN, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, block);
        Errno::result(moved).map(drop).inspect_err(|_| _ = libc::munmap(page, LEN))
    }
}

fn map(protection: c_int, flags: c_int, fd: c_int) -> nix::Result<*mut c_void> {
    // SAFETY: a new mapping, at an address of the kernel's choice.
    Errno::result(unsafe { libc::mmap(ptr::null_mut(), LEN, protection, flags, fd, 0) })
}
