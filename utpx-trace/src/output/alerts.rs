//! What the user is told at once, without waiting for the report.

use utpx_model::findings;
use utpx_model::journal::Alert;
use utpx_model::recorded::{FaultCause, ReturnFault};

use super::memory;

pub fn lines(alert: &Alert) -> Vec<String> {
    match alert {
        Alert::Shortage(shortage) => memory::shortage(shortage),
        Alert::ReturnFault { pid, name, fault } => {
            let ReturnFault { cause, .. } = fault;
            let remedy = match cause {
                FaultCause::Switched => "if its fibers move between threads, use --no-returns",
                _ => findings::WITHOUT_RETURNS,
            };
            vec![format!("pid {pid} ({name}): {}; {remedy}", findings::describe(fault))]
        }
    }
}
