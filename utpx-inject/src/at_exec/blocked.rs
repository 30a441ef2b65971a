//! A thread that the kernel blocks inside `execve`.

use std::fs::File;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use nix::sys::fanotify::{Fanotify, FanotifyEvent, FanotifyResponse, Response};

use crate::target;

const LIMIT: Duration = Duration::from_secs(2);

pub struct BlockedExec {
    pub tid: u32,
    group: Weak<Fanotify>,
    /// Until it is answered.
    event: Mutex<Option<FanotifyEvent>>,
    since: Instant,
    /// The injector's thread that is seizing this one, or 0.
    seizer: AtomicU32,
}

impl BlockedExec {
    pub fn new(group: &Arc<Fanotify>, event: FanotifyEvent) -> Self {
        Self {
            tid: event.pid().cast_unsigned(),
            group: Arc::downgrade(group),
            event: Mutex::new(Some(event)),
            since: Instant::now(),
            seizer: AtomicU32::new(0),
        }
    }

    /// The file that is being started. `None` once the thread is released.
    pub fn file(&self) -> Option<File> {
        Some(self.event().as_ref()?.fd()?.try_clone_to_owned().ok()?.into())
    }

    pub fn is_blocked(&self) -> bool {
        self.event().is_some()
    }

    /// The calling thread is about to seize the blocked one. Past a certain point of an `exec`, which
    /// a script's interpreter always is, that waits for the `exec`, so it has to be released first.
    pub fn expect_seizer(&self) {
        self.seizer.store(nix::unistd::gettid().as_raw().cast_unsigned(), Ordering::SeqCst);
    }

    /// Returns whether the thread is free.
    pub fn release_if_due(&self) -> bool {
        let seizer = self.seizer.load(Ordering::SeqCst);
        if self.since.elapsed() > LIMIT || (seizer != 0 && target::state(seizer) == Some('S')) {
            self.release();
        }
        !self.is_blocked()
    }

    pub fn release(&self) {
        let event = self.event().take();
        if let Some((fd, group)) = event.as_ref().and_then(|it| it.fd()).zip(self.group.upgrade()) {
            // This fails only if the process was killed while it waited.
            let _ = group.write_response(FanotifyResponse::new(fd, Response::FAN_ALLOW));
        }
    }

    fn event(&self) -> MutexGuard<'_, Option<FanotifyEvent>> {
        self.event.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
