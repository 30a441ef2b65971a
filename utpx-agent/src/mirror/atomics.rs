//! Atomics from the host and the GPU at once.
//!
//! Where the device lacks native host atomics, its atomics on host memory are a read and a write,
//! between which the host's are lost. A mirror loses none, since the two sides take turns. So a
//! segment that the host updates atomically is never demoted just for speed.

use super::state::State;
use super::{Device, Fault, HostPages};

/// What a warning says of memory that goes to the host on such a device.
pub const LOST_ATOMICS: &str = "this GPU lacks native host atomics, so on host memory a kernel's \
    atomics can undo those that the host makes meanwhile (make the host wait for such kernels)";

impl<D: Device, P: HostPages> State<D, P> {
    /// Whether a fault on a page that another thread's work has closed may count towards a
    /// demotion. It is not served yet, and has `stalled` if the GPU is busy.
    pub fn may_demote_for(&mut self, fault: Fault, stalled: bool) -> bool {
        let Some(key) = self.segment_at(fault.addr).filter(|it| it.is_watched()) else {
            return false;
        };
        let key = key.span.start;
        let is_suspect = stalled || self.stalls.contains_key(&key) || self.churn.contains_key(&key);
        if !is_suspect || self.atomics.contains(&key) {
            return false;
        }
        if self.device.has_host_atomics() {
            return true;
        }
        let is_atomic = self.pages.is_atomic(fault);
        self.atomics.extend((is_atomic == Some(true)).then_some(key));
        is_atomic == Some(false)
    }
}
