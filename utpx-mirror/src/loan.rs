//! Pages lent to a host function.
//!
//! A host function runs inside the GPU's work, so its faults can wait neither for that work nor for
//! the gate. What came before it in its stream has finished, which is all that it may rely on. It
//! gets a copy of the device's pages, which stay Device in the records. When the loan is recalled,
//! only the bytes that changed go up: a kernel in another stream may have written beside them.

use super::fault::{survive, window};
use super::state::{Allocation, State};
use super::{Access, Device, Error, HostPages};
use crate::addr::{HostAddr, Span};

/// Beyond this many separate changes, those less than a word apart go up together. Otherwise, adding
/// one to each element of an array would cost a copy for each.
const MAX_EXACT_RUNS: usize = 1024;

/// The pages, and what they held when they were lent.
pub struct Loan(Span, Vec<u64>);

impl<D: Device, P: HostPages> State<D, P> {
    pub fn lend(&mut self, allocation: Allocation, page: Span) -> Result<(), Error> {
        if self.lent.overlaps(page) || self.dirty.overlaps(page) {
            return self.reopen(page, Access::Write);
        }
        // A copy that is queued behind the function reads the device's side of a Shared page.
        if let Some(run) = self.open.run_at(page.start) {
            let shared = self.dirty.gap_at(page.start, run);
            self.pages.close(shared)?;
            self.forget(shared);
        }
        self.status.faults.add(1);
        let closed = self.lent.gap_at(page.start, self.open.gap_at(page.start, allocation.pages()));
        let span = window(allocation.blocks(page), closed, &self.lent);
        if let Err(error) = self.download(&[span]) {
            survive(self.environment, error.into())?;
            self.pages.populate(span)?;
        }
        self.loans.push(Loan(span, self.words(span)));
        self.lent.insert(span);
        Ok(self.pages.open(span, Access::Write)?)
    }

    /// Closes every lent page, and uploads what changed.
    pub fn write_back(&mut self) -> Result<(), Error> {
        while let Some(Loan(span, before)) = self.loans.last() {
            let span = *span;
            self.pages.close(span)?;
            let changed = changes(span.start, before, &self.words(span));
            self.upload(&changed).or_else(|error| survive(self.environment, error.into()))?;
            self.loans.pop();
            self.lent.remove(span);
        }
        Ok(())
    }

    pub fn words(&self, span: Span) -> Vec<u64> {
        let mut words = vec![0; span.len() as usize / size_of::<u64>()];
        self.pages.read(span.start, &mut words);
        words
    }
}

/// The runs of bytes that differ.
fn changes(start: HostAddr, before: &[u64], after: &[u64]) -> Vec<Span> {
    let runs = |max_gap: u64, limit: usize| {
        let mut runs: Vec<Span> = Vec::new();
        let words = (0..).zip(before.iter().zip(after)).filter(|(_, (old, new))| old != new);
        for (index, (old, new)) in words {
            for (byte, _) in (0..).zip((old ^ new).to_ne_bytes()).filter(|(_, bits)| *bits != 0) {
                let at = start + (8 * index + byte);
                match runs.last_mut() {
                    Some(last) if at - last.end <= max_gap => last.end = at + 1,
                    _ => runs.push(Span::at(at, 1)),
                }
            }
            if runs.len() > limit {
                return None;
            }
        }
        Some(runs)
    };
    runs(0, MAX_EXACT_RUNS).or_else(|| runs(7, usize::MAX)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_changes_are_exact_to_the_byte() {
        let found = changes(HostAddr(100), &[0, 0, 5], &[0xff00_0000_0000_0100, 1, 5]);
        assert_eq!(found, [Span::at(HostAddr(101), 1), Span::at(HostAddr(107), 2)]);
    }

    #[test]
    fn a_change_to_each_element_is_one_run_that_stops_at_the_last() {
        let mut after = vec![1; 5000];
        after[4000..].fill(0);
        assert_eq!(changes(HostAddr(0), &[0; 5000], &after), [Span::at(HostAddr(0), 3999 * 8 + 1)]);
    }
}
