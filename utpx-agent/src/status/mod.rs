//! The status block: the agent's settings, state and counters, which the tracer can read.

mod page;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, Once};

use nix::errno::Errno;
use utpx_common::settings::{Addressing, Choice, Faults};
use utpx_common::status::{Block, Status};

use crate::{config, injected, state, sys};

static BLOCK: Block = Block::new();
pub static STATUS: &Status = &BLOCK.counters;

/// Whether this process has tried to share its block.
static SHARED: AtomicBool = AtomicBool::new(false);

/// The addressing in use, which may not be the one asked for.
pub fn set_addressing(addressing: Addressing) {
    BLOCK.addressing.store(addressing.code(), Ordering::Relaxed);
}

pub fn addressing() -> Addressing {
    Addressing::from_code(BLOCK.addressing.load(Ordering::Relaxed)).unwrap_or_default()
}

pub fn set_back_end(faults: Faults) {
    BLOCK.back_end.store(faults.code(), Ordering::Relaxed);
}

pub fn back_end() -> Option<Faults> {
    Faults::from_code(BLOCK.back_end.load(Ordering::Relaxed)).filter(|it| *it != Faults::Auto)
}

pub fn set_hooked(hooked: bool) {
    BLOCK.hooked.store(hooked.into(), Ordering::Release);
}

pub fn is_hooked() -> bool {
    BLOCK.hooked.load(Ordering::Acquire) == 1 && !state::is_dormant()
}

pub fn set_active() {
    BLOCK.active.store(1, Ordering::Release);
}

pub fn set_stopped() {
    BLOCK.stopped.store(1, Ordering::Release);
}

/// Shares the block, once. Nothing may be counted before this.
pub fn share() -> nix::Result<()> {
    static SHARING: Mutex<()> = Mutex::new(());
    static WATCH_FORKS: Once = Once::new();
    if SHARED.load(Ordering::Acquire) {
        return Ok(());
    }
    let _one_at_a_time = SHARING.lock();
    if SHARED.load(Ordering::Acquire) {
        return Ok(());
    }
    BLOCK.arrival.store(injected::arrival() as u32, Ordering::Relaxed);
    BLOCK.mode.store(config::get().mode.code(), Ordering::Relaxed);
    BLOCK.fallback.store(config::get().fallback.code(), Ordering::Relaxed);
    BLOCK.active.store((!state::is_dormant()).into(), Ordering::Relaxed);
    WATCH_FORKS.call_once(|| sys::in_forked_child(leave_parent));
    let mapped = page::map_file();
    SHARED.store(true, Ordering::Release);
    mapped
}

/// A forked child must not write into its parent's block.
extern "C" fn leave_parent() {
    let errno = Errno::last_raw();
    if page::make_private().is_err() {
        state::disable();
    }
    SHARED.store(false, Ordering::Release);
    Errno::set_raw(errno);
}
