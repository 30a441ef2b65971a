//! The protocol between the injector and the agent that it loads.
//!
//! The injector writes a [`Request`] into its copy of the agent's file. In a running process the
//! two then exchange the list of patches through a [`Mailbox`].

use core::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::{Pod, Zeroable};

pub use crate::arch::JUMP_LEN;

/// The symbol of the agent's [`Request`].
pub const REQUEST_SYMBOL: &str = "utpx_request";
/// The agent's entry point for an injection into a running process. It takes a [`Mailbox`].
pub const ENTRY_SYMBOL: &str = "utpx_attach";
/// The environment entry that follows the `LD_PRELOAD` added by an injection at start-up.
pub const MARKER: &str = "UTPX_INJECTED=1";

/// Must change whenever a layout in this module does.
pub const MAGIC: u64 = u64::from_le_bytes(*b"utpxinj1");

/// `VARIABLE=value` entries, each NUL-terminated. There is room for the longest path.
pub type SettingsText = [u8; SETTINGS_LEN];
pub const SETTINGS_LEN: usize = 4608;

/// How the agent was loaded into a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    Preloaded,
    /// Injected before the program's first instruction.
    AtStart,
    /// Injected into a running program.
    Late,
}

impl Arrival {
    pub fn from_code(code: u32) -> Option<Self> {
        [Self::Preloaded, Self::AtStart, Self::Late].into_iter().find(|it| *it as u32 == code)
    }
}

/// The injector's parameters for the agent.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Request {
    pub magic: u64,
    /// An [`Arrival`].
    pub arrival: u32,
    /// At start-up: the descriptor that the agent was loaded from, for it to close.
    pub descriptor: i32,
    pub settings: SettingsText,
}

/// The values of [`Mailbox::state`], which starts as zero.
pub mod state {
    /// The agent waits for its sites to be patched.
    pub const OFFERED: u32 = 1;
    /// The injector has patched them, or given up.
    pub const ANSWERED: u32 = 2;
    pub const ACTIVE: u32 = 3;
    pub const ALREADY_ACTIVE: u32 = 4;
    /// [`super::Mailbox::message`] gives the reason.
    pub const FAILED: u32 = 5;
}

/// Lies in the target's memory. The agent accesses it directly, and the injector through
/// `/proc/PID/mem`.
#[repr(C)]
pub struct Mailbox {
    pub state: AtomicU32,
    pub site_count: AtomicU32,
    /// The address of the first [`Site`].
    pub sites: AtomicU64,
    pub message: [u8; MESSAGE_LEN],
    pub settings: SettingsText,
}

pub const MESSAGE_LEN: usize = 1024;

/// A jump to write over code that other threads may be running.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Site {
    pub at: u64,
    /// The instruction, in the low [`JUMP_LEN`] bytes.
    pub jump: u64,
    /// For a thread stopped 1, 2, 3 or 4 bytes past `at`: the address in the trampoline at which it
    /// must resume. Zero where no instruction starts.
    pub moves: [u64; JUMP_LEN - 1],
}
