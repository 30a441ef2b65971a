//! Calls, bytes, time and failures by function.

use std::collections::BTreeMap;

use serde::Serialize;
use utpx_common::api::{Op, Symbol};

use super::seconds;
use crate::recorded::{Outcome, Tally};

/// What both CUDA and HIP answer a poll with while the work goes on.
const NOT_READY: i32 = 600;

#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Calls {
    pub count: u64,
    /// Of the calls that succeeded.
    pub bytes: u64,
    /// Zero, like `errors`, unless `errors_watched`.
    pub seconds: f64,
    pub errors: u64,
    pub errors_watched: bool,
    /// How many calls failed with each status.
    pub error_codes: BTreeMap<i32, u64>,
}

pub fn is_failure(function: &Symbol, status: i32) -> bool {
    status != 0 && !(*function.op == Op::Poll && status == NOT_READY)
}

pub fn by_symbol(
    tallies: &[Tally],
    batch_bytes: &BTreeMap<&'static str, u64>,
) -> BTreeMap<&'static str, Calls> {
    let mut table = BTreeMap::<_, Calls>::new();
    for &Tally { function, outcome, calls, bytes, nanoseconds } in tallies {
        let row = table.entry(function.0.name).or_default();
        row.seconds += seconds(nanoseconds);
        match outcome {
            Outcome::Entered { watched } => (row.count, row.errors_watched) = (calls, watched),
            Outcome::Returned { status: 0 } => {
                row.bytes = batch_bytes.get(function.name).copied().unwrap_or(bytes);
            }
            Outcome::Returned { status } if is_failure(&function, status) => {
                row.errors = row.errors.saturating_add(calls);
                row.error_codes.insert(status, calls);
            }
            Outcome::Returned { .. } => {}
        }
    }
    table
}
