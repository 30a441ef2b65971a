//! What the injector and the agent that it loads tell each other.

use core::sync::atomic::{AtomicU32, AtomicU64};

/// The agent's [`Request`], which the injector fills in in its copy of the file.
pub const REQUEST_SYMBOL: &str = "utpx_request";
/// The agent's function that takes a [`Mailbox`].
pub const ENTRY_SYMBOL: &str = "utpx_attach";
/// Follows the `LD_PRELOAD` that an injection at start-up adds to the environment.
pub const MARKER: &str = "UTPX_INJECTED=1";

/// Changes with any layout here.
pub const MAGIC: u64 = u64::from_le_bytes(*b"utpxinj1");

/// `VARIABLE=value` entries, each ended by a NUL. There is room for the longest path.
pub type SettingsText = [u8; SETTINGS_LEN];
pub const SETTINGS_LEN: usize = 4608;

/// How the agent came into a process.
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

#[derive(Clone, Copy)]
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
    /// The message says why.
    pub const FAILED: u32 = 5;
}

/// Lies in the target's memory.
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
pub const JUMP_LEN: usize = 5;

/// A jump to write over code that other threads may be running.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Site {
    pub at: u64,
    /// In its low [`JUMP_LEN`] bytes.
    pub jump: u64,
    /// Where a thread goes on that is 1, 2, 3 or 4 bytes past `at`; zero inside an instruction.
    pub moves: [u64; JUMP_LEN - 1],
}
