//! What the user is told at once, without waiting for the report.

use super::memory;
use crate::findings;
use crate::journal::Alert;
use crate::model::{FaultCause, ReturnFault};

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
