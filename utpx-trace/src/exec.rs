//! `execve`, with the SIGPIPE disposition that this process inherited.
//!
//! Rust's runtime ignores SIGPIPE before `main`, and resets it to the default for a new program,
//! whatever it was at first. systemd, for one, starts services with it ignored.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{mem, ptr};

use crate::failure;

static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = save_sigpipe_disposition;

extern "C" fn save_sigpipe_disposition() {
    // SAFETY: all zeros is a valid `sigaction`, and the call only fills it in.
    let action = unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGPIPE, ptr::null(), &raw mut action);
        action
    };
    SIGPIPE_WAS_IGNORED.store(action.sa_sigaction == libc::SIG_IGN, Ordering::Relaxed);
}

/// Returns only on failure.
pub fn exec(command: &mut Command) -> anyhow::Error {
    if SIGPIPE_WAS_IGNORED.load(Ordering::Relaxed) {
        // SAFETY: the closure makes one system call, which installs no handler.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGPIPE, libc::SIG_IGN);
                Ok(())
            })
        };
    }
    let error = command.exec();
    failure::cannot_execute(command.get_program(), &error)
}
