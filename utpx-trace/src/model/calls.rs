//! Calls, bytes and failures by function.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Outcome, Tally};

#[derive(Debug, Default, PartialEq, Eq, Serialize)]
pub struct Calls {
    pub count: u64,
    /// Of the calls that succeeded.
    pub bytes: u64,
    pub errors: u64,
    /// When false, `errors` is zero whatever happened.
    pub errors_watched: bool,
    /// How many calls failed with each status.
    pub error_codes: BTreeMap<i32, u64>,
}

pub fn by_symbol(
    tallies: &[Tally],
    batch_bytes: &BTreeMap<&'static str, u64>,
) -> BTreeMap<&'static str, Calls> {
    let mut table = BTreeMap::<_, Calls>::new();
    for &Tally { symbol, outcome, calls, bytes } in tallies {
        let row = table.entry(symbol.name).or_default();
        match outcome {
            Outcome::Entered { watched } => (row.count, row.errors_watched) = (calls, watched),
            Outcome::Returned { status: 0 } => {
                row.bytes = batch_bytes.get(symbol.name).copied().unwrap_or(bytes);
            }
            Outcome::Returned { status } => {
                row.errors += calls;
                row.error_codes.insert(status, calls);
            }
        }
    }
    table
}
