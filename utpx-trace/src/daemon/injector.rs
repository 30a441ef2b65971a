//! Injects running processes, each on a thread of its own, so that the session never waits for one.

use std::sync::Arc;
use std::thread;

use utpx_inject::{Outcome, Settings};
use utpx_linux::process::ProcessHandle;

use super::engine::{Approval, PolicyEngine};
use super::log::Log;
use super::wait::wait_while;

const MAX_IN_FLIGHT: usize = 16;

pub struct Injector {
    engine: Arc<PolicyEngine>,
    log: Arc<Log>,
    /// Each injection in flight owns a clone.
    in_flight: Arc<()>,
}

impl Injector {
    pub fn new(engine: Arc<PolicyEngine>, log: Arc<Log>) -> Self {
        Self { engine, log, in_flight: Arc::default() }
    }

    pub fn is_full(&self) -> bool {
        self.in_flight() >= MAX_IN_FLIGHT
    }

    /// Returns at once. The thread gives the outcome to the engine.
    pub fn start(&self, process: ProcessHandle, settings: Settings, approval: Approval) {
        let pidfd = process.pidfd();
        let (engine, slot) = (self.engine.clone(), self.in_flight.clone());
        let spawned = thread::Builder::new().spawn(move || {
            match utpx_inject::into_running(&process, crate::agent::image, &settings) {
                Ok(Outcome::AlreadyThere) => {}
                outcome => engine.record_outcome(approval, pidfd, outcome.map(drop)),
            }
            drop(slot);
        });
        if let Err(error) = spawned {
            self.log.note(&format!(
                "cannot start a thread to inject pid {}: {error}; raise the limit on threads",
                process.pid
            ));
        }
    }

    /// Waits, for a limited time, until no injection is in flight.
    pub fn wait(&self) {
        wait_while(|| self.in_flight() != 0);
    }

    fn in_flight(&self) -> usize {
        Arc::strong_count(&self.in_flight) - 1
    }
}
