//! The threads behind the faults. If serving fails, the process ends: it is never left hanging,
//! or reading stale pages.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::sleep;
use std::time::Duration;

use super::uffd::Userfaultfd;
use crate::log::log;
use crate::mirror::{Fault, PagesError};
use crate::{hook, sys};

/// A fault that takes between one and two of these draws a warning.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct FaultSource(pub(super) Arc<Userfaultfd>);

impl FaultSource {
    /// Calls `serve` on a new thread for each fault, and with any error in waiting for one.
    pub fn serve(
        self,
        serve: impl Fn(Result<Fault, PagesError>) + Send + 'static,
    ) -> io::Result<()> {
        let (uffd, kept) = (self.0.clone(), self.0);
        // Odd while a fault is being served.
        let progress = Arc::new(AtomicU64::new(0));
        let watched = progress.clone();

        sys::spawn(c"utpx-keeper", move || {
            if kept.keep_in_this_thread().is_ok() {
                sleep(Duration::MAX);
            }
        })?;
        sys::spawn(c"utpx-watchdog", move || warn_of_a_stall(&watched))?;
        sys::spawn(c"utpx-faults", move || {
            hook::shielded(|| {
                loop {
                    let fault = uffd.next_fault();
                    progress.fetch_add(1, Ordering::Relaxed);
                    serve(fault);
                    progress.fetch_add(1, Ordering::Relaxed);
                }
            });
        })
    }
}

fn warn_of_a_stall(progress: &AtomicU64) {
    loop {
        let before = progress.load(Ordering::Relaxed);
        sleep(PATIENCE);
        if before % 2 == 1 && before == progress.load(Ordering::Relaxed) {
            return log!(
                Warn,
                "the host has waited seconds to use managed memory, for GPU work that is still \
                 running; if that work is itself waiting for the host, neither will go on: run \
                 with UTPX_MODE=HOST"
            );
        }
    }
}
