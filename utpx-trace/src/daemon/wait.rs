//! A bounded wait for another thread, which may be stuck on a filesystem, a process or a pipe.

use std::thread;
use std::time::{Duration, Instant};

const TIME_LIMIT: Duration = Duration::from_secs(3);

/// Returns once `is_busy` is false, or after [`TIME_LIMIT`].
pub fn wait_while(is_busy: impl Fn() -> bool) {
    let start = Instant::now();
    while is_busy() && start.elapsed() < TIME_LIMIT {
        thread::sleep(Duration::from_millis(2));
    }
}
