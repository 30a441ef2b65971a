//! Call stacks, and the calls made from each.

use std::cmp::Reverse;
use std::collections::HashMap;

use crate::recorded::{Call, Frame};
use crate::report::{Stack, StackCalls};
use crate::units::to_seconds;

#[derive(Default)]
pub struct Stacks {
    defined: Vec<Stack>,
    calls: HashMap<(u32, &'static str), StackCalls>,
}

impl Stacks {
    pub fn define(&mut self, frames: Vec<Frame>) {
        self.defined.push(Stack::new(frames));
    }

    pub fn get(&self, number: Option<u32>) -> Option<&Stack> {
        self.defined.get(number? as usize)
    }

    pub fn count(&mut self, call: &Call) {
        let Some((number, stack)) = call.stack.zip(self.get(call.stack).cloned()) else { return };
        let function = call.function;
        let first = StackCalls { function, calls: 0, bytes: 0, seconds: 0.0, stack };
        let row = self.calls.entry((number, function.0.name)).or_insert(first);
        row.calls += 1;
        row.bytes =
            row.bytes.saturating_add(if call.succeeded() { call.action.bytes() } else { 0 });
        row.seconds += to_seconds(call.nanoseconds);
    }

    /// The stack with the most calls comes first.
    pub fn totals(&self) -> Vec<StackCalls> {
        let mut rows: Vec<_> = self.calls.iter().collect();
        rows.sort_by_key(|(key, row)| (Reverse(row.calls), **key));
        rows.into_iter().map(|(_, row)| row.clone()).collect()
    }
}
