//! A managed array, beside a plain one that has what it should contain.

use std::ops::Range;

use anyhow::{Result, bail};

use crate::selftest::gpu::{Buffer, Gpu, Kind, Stream};

pub struct Array<'gpu> {
    pub buffer: Buffer<'gpu>,
    pub expected: Vec<u64>,
}

impl<'gpu> Array<'gpu> {
    /// Filled by the host. No value resembles an address, which `rewrite` would act on.
    pub fn new(gpu: &'gpu Gpu, words: usize, seed: u8) -> Result<Self> {
        let first = u64::from(seed) << 24;
        let expected: Vec<_> = (first..first + words as u64).collect();
        let buffer = gpu.allocate(Kind::Managed, words)?;
        buffer.write(0, &expected);
        Ok(Self { buffer, expected })
    }

    pub fn whole(&self) -> Range<usize> {
        0..self.expected.len()
    }

    /// Writes one word with the CPU.
    pub fn set(&mut self, index: usize, word: u64) {
        self.buffer.write(index, &[word]);
        self.expected[index] = word;
    }

    /// Queues a kernel that adds to these words.
    pub fn add(&mut self, stream: &Stream, range: Range<usize>, amount: u64) -> Result<()> {
        self.expect_added(range.clone(), amount);
        stream.add(self.buffer.words(range), amount)
    }

    /// Has a kernel add to every word, and waits for it.
    pub fn add_now(&mut self, gpu: &Gpu, amount: u64) -> Result<()> {
        self.add(&gpu.default_stream(), self.whole(), amount)?;
        gpu.synchronize()
    }

    pub fn expect_added(&mut self, range: Range<usize>, amount: u64) {
        for word in &mut self.expected[range] {
            *word = word.wrapping_add(amount);
        }
    }

    pub fn expected_bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.expected)
    }

    /// Reads every word with the CPU. `when` completes "wrong value ...".
    pub fn verify(&self, when: &str) -> Result<()> {
        compare(&self.buffer.read(self.whole()), &self.expected, 0, when)
    }
}

/// `first` is the index that both slices start at.
pub fn compare(found: &[u64], expected: &[u64], first: usize, when: &str) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    let mut wrong = (0..found.len()).filter(|index| found[*index] != expected[*index]);
    let index = wrong.next().expect("the slices have one length");
    bail!(
        "wrong value {when}: word {} is {:#x}, not {:#x}; {} of the {} compared are wrong",
        first + index,
        found[index],
        expected[index],
        1 + wrong.count(),
        found.len()
    )
}
