//! The pointers inside the structures and arrays that a hooked call's arguments point to.
//!
//! Each function takes every offset and length from the call's own row or guard, never from its
//! caller, so it cannot be made to follow a word that is not a pointer.

#![allow(unsafe_code)]

use utpx_common::api::{
    Check, Geometry, Guard, LaunchConfig, MAX_ATTRIBUTE_SIZE, Node, Op, Operand, Operations, Query,
};

use super::call::{Call, Words};
use super::memory::{Input, Output};

const WORD: usize = size_of::<u64>();

/// The attributes in a launch's configuration. The driver stores a result in one kind.
pub fn launch_attributes<'call>(call: &Call<'call>) -> Option<Output<'call>> {
    let Op::Launch { geometry: Geometry::Config(config), .. } = *call.op() else { return None };
    let config = call.input(config)?;
    let count = config.read::<u32>(LaunchConfig::ATTRIBUTE_COUNT) as usize;
    let len = count * LaunchConfig::ATTRIBUTE_SIZE;
    // SAFETY: these two fields of a `CUlaunchConfig` describe a mutable array of attributes.
    unsafe { Output::new(config.read(LaunchConfig::ATTRIBUTES), len) }
}

/// The array in a graph node that is a batch of memory operations, and its number of elements.
pub fn node_operations<'call>(call: &Call<'call>) -> Option<(Input<'call>, u32)> {
    let (params, at) = match *call.op() {
        Op::Uses { operands: &[Operand::Operations(params)], .. } => (call.input(params)?, 0),
        Op::GraphNode { node: Node::Tagged { operations, .. }, params } => {
            let params = call.input(params).filter(|it| Some(it.read(0)) == operations)?;
            (params, Node::TAGGED_BODY.into())
        }
        _ => return None,
    };
    let count = params.read::<u32>(at + Operations::COUNT);
    let (array, len) = (params.read(at + Operations::ARRAY), count as usize * Operations::STRIDE);
    // SAFETY: the row or the node's type says that these two fields describe such an array.
    Some((unsafe { Input::new(array, len) }?, count))
}

/// Where a query for several attributes stores the one at `index`.
pub fn attribute_output<'call>(call: &Call<'call>, index: usize) -> Option<Output<'call>> {
    let (outs, len) = match *call.op() {
        Op::Query { query: Query::Attributes { outs, .. }, .. } => {
            (outs, MAX_ATTRIBUTE_SIZE.into())
        }
        Op::Query { query: Query::RangeAttributes { outs, out_sizes, .. }, .. } => {
            (outs, call.input(out_sizes)?.read(index * WORD))
        }
        _ => return None,
    };
    // SAFETY: each element of `outs` points to the space for its attribute.
    unsafe { Output::new(call.input(outs)?.read(index * WORD), len) }
}

/// A call that is about to reach the library, and its guard.
#[derive(Clone, Copy)]
pub struct GuardedCall<'call> {
    guard: &'call Guard,
    passed: &'call Words,
    forwarded: &'call Words,
}

impl<'call> GuardedCall<'call> {
    /// # Safety
    ///
    /// `passed` must be valid arguments of the guard's function throughout `'call`.
    pub(super) unsafe fn new(
        guard: &'call Guard,
        passed: &'call Words,
        forwarded: &'call Words,
    ) -> GuardedCall<'call> {
        GuardedCall { guard, passed, forwarded }
    }

    pub fn name(self) -> &'static str {
        self.guard.name
    }

    /// Each check, with the addresses that it is about. Those are read as they are iterated.
    pub fn checks(self) -> impl Iterator<Item = (Check, impl Iterator<Item = u64>)> {
        /// More than there are options or attributes.
        const MAX_EACH: u32 = 256;
        let passed = move |arg| self.passed[usize::from(arg)];
        self.guard.checks.iter().map(move |&check| {
            let count = match check {
                Check::Each(_, count) => (passed(count) as u32).min(MAX_EACH),
                _ => 1,
            };
            let address = move |index: usize| {
                let (arg, offset) = match check {
                    Check::Inner(arg, offset) => (arg, offset.into()),
                    Check::Each(arg, _) => (arg, index * WORD),
                    _ => return Some(self.forwarded[usize::from(check.arg()?)]),
                };
                // SAFETY: the guard says that the function reads a pointer at this offset.
                Some(unsafe { Input::new(passed(arg), offset + WORD) }?.read(offset))
            };
            (check, (0..count as usize).filter_map(address))
        })
    }
}
