//! Alerts as text. They are shown at once, without waiting for the report.

use utpx_model::findings;
use utpx_model::recorded::{FaultCause, ReturnFault};
use utpx_model::report::Alert;

use super::memory;

pub fn lines(alert: &Alert) -> Vec<String> {
    match alert {
        Alert::FailedAllocation(failure) => memory::failed_allocation(failure),
        Alert::ReturnFault { pid, name, fault } => {
            let ReturnFault { cause, .. } = fault;
            let remedy = match cause {
                FaultCause::Switched => "if its fibers move between threads, use --no-returns",
                _ => findings::NO_RETURNS_REMEDY,
            };
            vec![format!("pid {pid} ({name}): {}; {remedy}", findings::describe_fault(fault))]
        }
    }
}
