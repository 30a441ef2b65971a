//! The twins of the kernels in `utpx-trace selftest`, which as a shipped program brings none.
//!
//! They follow `utpx-trace/src/selftest/gpu/kernels.hip`, where every parameter has 8 bytes.

use std::ffi::CString;

use crate::twin::Run;
use crate::{Param, Twin};

const WORD: usize = size_of::<u64>();
/// How many words are loaded at a time.
const CHUNK: usize = 4096;

impl Twin {
    pub fn builtin(name: &str) -> Option<Self> {
        let (count, body): (usize, fn(&mut Run)) = match name {
            "utpx_selftest_add" => (3, add),
            "utpx_selftest_add_through" => (3, add_through),
            "utpx_selftest_triad" => (5, triad),
            _ => return None,
        };
        let params = (0..count).map(|index| Param { offset: index * WORD, size: WORD });
        Some(Self::in_rust(CString::new(name).ok()?, params.collect(), body))
    }

    /// The twins of a PTX module, if it has kernels and all of them are built in.
    pub fn of_ptx(text: &str) -> Option<Vec<Self>> {
        let names = text.split(".entry").skip(1).filter_map(|rest| rest.split('(').next());
        let twins: Option<Vec<_>> = names.map(|name| Self::builtin(name.trim())).collect();
        twins.filter(|twins| !twins.is_empty())
    }
}

fn add(run: &mut Run) {
    let [array, count, amount] = run.arguments();
    add_to(run, array, count, amount);
}

fn add_through(run: &mut Run) {
    let [pointer, count, amount] = run.arguments();
    let array = run.load(pointer, 1)[0];
    add_to(run, array, count, amount);
}

// These loops are `while` loops because the tests' builds do not optimise iterators away.
fn add_to(run: &mut Run, array: u64, count: u64, amount: u64) {
    for (offset, len) in chunks(count) {
        let (words, mut i) = (&mut run.load(array + offset, len)[..], 0);
        while i < len {
            words[i] = words[i].wrapping_add(amount);
            i += 1;
        }
        run.store(array + offset, words);
    }
}

fn triad(run: &mut Run) {
    let [a, b, c, count, scalar] = run.arguments();
    let scalar = f64::from_bits(scalar);
    for (offset, len) in chunks(count) {
        let (sums, factors) = (&mut run.load(b + offset, len)[..], &run.load(c + offset, len)[..]);
        let mut i = 0;
        while i < len {
            sums[i] = (f64::from_bits(sums[i]) + scalar * f64::from_bits(factors[i])).to_bits();
            i += 1;
        }
        run.store(a + offset, sums);
    }
}

/// Each chunk's offset in bytes, and its length in words.
fn chunks(count: u64) -> impl Iterator<Item = (u64, usize)> {
    let count = count as usize;
    (0..count).step_by(CHUNK).map(move |at| ((at * WORD) as u64, CHUNK.min(count - at)))
}
