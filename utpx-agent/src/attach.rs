//! The last step of a late injection, on a thread of its own. The injector writes the patches that
//! the agent offers, and the hooks stay dormant until all of them are applied.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::{Duration, Instant};

use utpx_common::injection::{MESSAGE_LEN, Mailbox, state as progress};

use crate::injected::REQUEST;
use crate::libraries::{self, Preexisting};
use crate::{boundary, loader, state, status};

/// Longer than the injector takes, if it is alive.
const INJECTOR_TIMEOUT: Duration = Duration::from_secs(10);

/// # Safety
///
/// `mailbox` must stay valid, and only the injector may use it meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn utpx_attach(mailbox: *mut Mailbox) {
    boundary::enter(|| {
        // SAFETY: the caller's promise.
        let outcome = attach(unsafe { &*mailbox });
        // SAFETY: the same. The message stays ended by a NUL.
        unsafe {
            let state = outcome.unwrap_or_else(|why| {
                let message = (&raw mut (*mailbox).message).cast::<u8>();
                message.copy_from(why.as_ptr(), why.len().min(MESSAGE_LEN - 1));
                progress::FAILED
            });
            (*mailbox).state.store(state, Ordering::Release);
        }
    });
}

fn attach(mailbox: &Mailbox) -> Result<u32, &'static str> {
    let Some(preexisting) = libraries::preexisting().filter(|_| state::is_dormant()) else {
        return Ok(progress::ALREADY_ACTIVE);
    };
    let Preexisting { hooks, sites } = preexisting.as_ref().map_err(String::as_str)?;
    if mailbox.settings != REQUEST.settings {
        return Err("an unfinished injection has loaded it with other settings; use those");
    }
    if hooks.is_empty() && !loader::receives_gmon_start() {
        return Err("it cannot see a GPU library being loaded into a program built with -pg; \
                    inject once the library is loaded");
    }
    let are_applied = || hooks.iter().all(|hooks| hooks.are_all_applied());
    if !are_applied() {
        mailbox.sites.store(sites.as_ptr() as u64, Ordering::Relaxed);
        mailbox.site_count.store(sites.len() as u32, Ordering::Relaxed);
        mailbox.state.store(progress::OFFERED, Ordering::Release);
        let start = Instant::now();
        while mailbox.state.load(Ordering::Acquire) == progress::OFFERED
            && start.elapsed() < INJECTOR_TIMEOUT
        {
            sleep(Duration::from_millis(1));
        }
        if !are_applied() {
            return Err("its hooks were not put in; inject again");
        }
    }
    state::set_dormant(false);
    status::set_active();
    Ok(progress::ACTIVE)
}
