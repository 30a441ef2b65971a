//! Shadow copies: device pages as a host function (a stream callback) sees them.
//!
//! A host function runs inside the GPU's work, so its faults would deadlock if they waited for that
//! work or for the submission lock. What came before it in its stream has finished, which is all that
//! it may rely on. It gets a copy of the device's pages, whose state stays Device. The write-back
//! uploads only the bytes that changed: a kernel in another stream may have written beside them.

use super::dma::Dma;
use crate::addr::{HostAddr, Span};
use crate::backend::{Access, Backend};
use crate::error::Error;
use crate::heap::Heap;
use crate::spans::SpanSet;

/// Beyond this many separate changes, those less than 8 bytes apart are uploaded together.
/// Otherwise, adding one to each element of an array would cost a copy for each.
const MAX_EXACT_RUNS: usize = 1024;

#[derive(Default)]
pub struct ShadowCopies {
    /// The pages of each copy, and what they held when they were downloaded.
    originals: Vec<(Span, Vec<u64>)>,
    pages: SpanSet,
}

impl ShadowCopies {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.originals.is_empty()
    }

    pub fn pages(&self) -> &SpanSet {
        &self.pages
    }

    pub fn open(
        &mut self,
        backend: Backend<'_>,
        heap: &Heap,
        dma: &mut Dma,
        span: Span,
    ) -> Result<(), Error> {
        if let Err(error) = dma.download(backend, heap, &[span]) {
            backend.tolerate_crash(error)?;
            backend.pages.populate(span)?;
        }
        self.originals.push((span, backend.read_words(span)));
        self.pages.insert(span);
        Ok(backend.pages.open(span, Access::Write)?)
    }

    pub fn write_back(
        &mut self,
        backend: Backend<'_>,
        heap: &Heap,
        dma: &mut Dma,
    ) -> Result<(), Error> {
        while let Some((span, before)) = self.originals.last() {
            let span = *span;
            backend.pages.close(span)?;
            let changed = changes(span.start, before, &backend.read_words(span));
            dma.upload(backend, heap, &changed).or_else(|error| backend.tolerate_crash(error))?;
            self.originals.pop();
            self.pages.remove(span);
        }
        Ok(())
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
