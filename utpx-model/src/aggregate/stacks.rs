//! Call stacks, and the calls made from each.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::rc::Rc;

use serde::{Serialize, Serializer};
use utpx_common::api::Vendor;

use super::seconds;
use crate::demangle;
use crate::recorded::{Call, Frame, Function};
use crate::text::Raw;

/// Libraries that only pass a call on. The calling library is the first that is none of them.
const GO_BETWEENS: [&[u8]; 3] = [b"libcudart", b"libutpx.so", b"libucm_cuda.so"];

/// The symbols of a static CUDA runtime's own functions.
const INTERNAL_PREFIXES: [&[u8]; 2] = [b"libcudart_static_", b"__cudart"];

pub fn is_runtime_library(library: &[u8]) -> bool {
    Vendor::of_file_name(library).is_some() || GO_BETWEENS.iter().any(|it| library.starts_with(it))
}

/// Innermost frame first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stack(pub Rc<[Frame]>);

impl Stack {
    /// The frame that called the vendor's runtime.
    pub fn caller(&self) -> Option<&Frame> {
        let is_outside = |frame: &&Frame| !frame.library.as_deref().is_some_and(is_runtime_library);
        self.0.iter().find(is_outside).or(self.0.last())
    }

    /// Without the innermost frames that are the runtime's own business, and have no name that a
    /// programmer would know.
    pub fn telling(&self) -> &[Frame] {
        let is_internal = |frame: &&Frame| match &frame.symbol {
            Some(symbol) => INTERNAL_PREFIXES.iter().any(|prefix| symbol.starts_with(prefix)),
            None => frame.library.as_deref().is_some_and(is_runtime_library),
        };
        &self.0[self.0.iter().take_while(is_internal).count()..]
    }

    pub fn has_names(&self) -> bool {
        self.0.iter().any(|frame| frame.symbol.is_some())
    }

    pub fn library(&self) -> Option<Raw> {
        self.caller()?.library.clone()
    }
}

impl Serialize for Stack {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Named<'a> {
            function: Option<String>,
            #[serde(flatten)]
            frame: &'a Frame,
        }
        let function = |frame: &Frame| frame.symbol.as_deref().map(demangle::readable);
        out.collect_seq(self.0.iter().map(|frame| Named { function: function(frame), frame }))
    }
}

/// The calls of one function from one stack.
#[derive(Clone, Debug, Serialize)]
pub struct StackCalls {
    pub function: Function,
    pub calls: u64,
    pub bytes: u64,
    pub seconds: f64,
    pub stack: Stack,
}

#[derive(Default)]
pub struct Stacks {
    defined: Vec<Stack>,
    calls: HashMap<(u32, &'static str), StackCalls>,
}

impl Stacks {
    pub fn define(&mut self, frames: Vec<Frame>) {
        self.defined.push(Stack(frames.into()));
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
        row.seconds += seconds(call.nanoseconds);
    }

    /// The busiest is first.
    pub fn totals(&self) -> Vec<StackCalls> {
        let mut rows: Vec<_> = self.calls.iter().collect();
        rows.sort_by_key(|(key, row)| (Reverse(row.calls), **key));
        rows.into_iter().map(|(_, row)| row.clone()).collect()
    }
}
