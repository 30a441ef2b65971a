//! Time limits, on machines of any speed.

use std::time::{Duration, Instant};
use std::{env, thread};

/// Holds a number by which every time limit is multiplied.
pub const PATIENCE: &str = "E2E_PATIENCE";

pub fn scaled_timeout(limit: Duration) -> Duration {
    limit * env::var(PATIENCE).map_or(1, |factor| factor.parse().expect("it is a whole number"))
}

/// Whether `condition` becomes true within half a minute.
pub fn holds_in_time(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + scaled_timeout(Duration::from_secs(30));
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(Duration::from_millis(5));
    }
    true
}

#[track_caller]
pub fn eventually(condition: impl FnMut() -> bool) {
    assert!(holds_in_time(condition), "the condition never held");
}
