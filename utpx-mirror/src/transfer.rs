//! Moving pages between the two sides, through the alias.
//!
//! Pinning only makes a copy faster, so it is done where it pays and its failure is harmless.

use super::heap::SMALL;
use super::state::{Place, State};
use super::{Device, DeviceError, HostPages};
use crate::Event;
use crate::addr::{AliasAddr, DeviceAddr, HostAddr, PAGE, Span};

/// A call to pin costs as much as hundreds of small copies from unpinned pages save.
/// It is also more than any allocation in a slab has, whose pages go when it alone is freed.
const MIN_PIN: u64 = SMALL + PAGE;
/// Long ranges are pinned in pieces, so that each is copied while the next is being pinned.
const MAX_PIN: u64 = 64 << 20;

impl<D: Device, P: HostPages> State<D, P> {
    /// Each span is a part of one mirrored allocation.
    pub fn upload(&mut self, spans: &[Span]) -> Result<(), DeviceError> {
        let bytes =
            self.transfer(spans, |gpu, alias, device, len| gpu.upload(device, alias, len))?;
        self.status.bytes_up.add(bytes);
        Ok(())
    }

    pub fn download(&mut self, spans: &[Span]) -> Result<(), DeviceError> {
        let bytes = self.transfer(spans, D::download)?;
        self.status.bytes_down.add(bytes);
        self.check_download(spans);
        Ok(())
    }

    fn transfer(
        &mut self,
        spans: &[Span],
        copy: impl Fn(&D, AliasAddr, DeviceAddr, u64) -> Result<(), DeviceError>,
    ) -> Result<u64, DeviceError> {
        if spans.is_empty() {
            return Ok(0);
        }
        let pieces: Vec<_> = spans.iter().flat_map(|span| self.split_at_pins(*span)).collect();
        let queued = pieces.into_iter().try_for_each(|(piece, pinned)| {
            piece.pieces(MAX_PIN).try_for_each(|piece| {
                let whole_pages = (piece.start.0 | piece.end.0).is_multiple_of(PAGE);
                if !pinned && whole_pages && piece.len() >= MIN_PIN {
                    self.pin(piece);
                }
                let device = self.device_address(piece.start).expect("only mirrors are copied");
                copy(&self.device, self.pages.alias(piece.start), device, piece.len())
            })
        });
        // Also after a failure: no copy may outlive the caller's hold on the gate.
        queued.and(self.device.finish())?;
        Ok(spans.iter().map(|span| span.len()).sum())
    }

    fn pin(&mut self, span: Span) {
        match self.device.pin(self.pages.alias(span.start), span.len()) {
            Ok(()) => drop(self.pins.insert(span.start, span.end)),
            Err(error) => self.environment.report(Event::PinFailed(span, error)),
        }
    }

    pub fn unpin(&mut self, span: Span) -> Result<(), DeviceError> {
        let pins = self.pins.extract_if(span.start..span.end, |_, _| true);
        let results: Vec<_> =
            pins.map(|(start, _)| self.device.unpin(self.pages.alias(start))).collect();
        results.into_iter().collect()
    }

    /// `span` in pieces that each lie within one pinned range (true) or within none.
    pub fn split_at_pins(&self, span: Span) -> Vec<(Span, bool)> {
        let first = self.pins.range(..=span.start).next_back().map_or(HostAddr(0), |(at, _)| *at);
        let mut pieces = Vec::new();
        let mut next = span.start;
        for (&start, &end) in self.pins.range(first..span.end) {
            let pinned = Span { start, end }.clip(span);
            pieces.extend([(Span { start: next, end: pinned.start }, false), (pinned, true)]);
            next = pinned.end;
        }
        pieces.push((Span { start: next, end: span.end }, false));
        pieces.retain(|(piece, _)| !piece.is_empty());
        pieces
    }

    /// The pieces in which to read `span` through the alias, if the host has all of it.
    pub fn host_pieces(&self, span: Span) -> Option<Vec<Span>> {
        let allocation = self.allocation_at(span.start).filter(|found| found.span.covers(span))?;
        let on_host = match allocation.place {
            Place::Unexposed => true,
            Place::Mirrored(_) => self.open.covers(span),
            // The GPU knows those pages by their own address already.
            Place::Demoted => false,
        };
        on_host.then(|| self.split_at_pins(span).into_iter().map(|(piece, _)| piece).collect())
    }
}
