//! Looks through host pages for managed addresses, and for device addresses that kernels have stored.
//!
//! Each span is a part of one allocation, and the host has its newest copy.

use utpx_common::settings::Addressing;

use crate::addr::{BLOCK, DeviceAddr, HostAddr, PAGE, Span, WORD};
use crate::backend::{Backend, Event};
use crate::filter::AddressFilter;
use crate::heap::{Allocation, Heap};

pub fn managed_addresses(backend: Backend<'_>) -> AddressFilter {
    AddressFilter(backend.pages.arena(), backend.unmirrored.bounds())
}

/// The addresses in these pages that may be of managed memory.
pub fn pointers_in(backend: Backend<'_>, heap: &Heap, spans: &[Span]) -> Vec<HostAddr> {
    let filter = managed_addresses(backend);
    let mut found = Vec::new();
    // A linked structure holds millions of pointers into one allocation, and one is enough.
    let mut last = Span::EMPTY;
    for_each_block(backend, spans, filter, |start, words| {
        for (index, word) in filter.matches(words) {
            let (at, addr) = (start + index as u64 * WORD, HostAddr(word));
            if !last.contains(addr) && !is_header(backend, heap, at, addr) {
                last = heap.allocation_at(addr).map_or(last, |target| target.span);
                found.push(addr);
            }
        }
    });
    found
}

/// Whether the pointer stored `at` is an allocator's record of where its own block starts, which
/// no kernel follows. C++ stdpar keeps one, with the block's size after it, before every array.
fn is_header(backend: Backend<'_>, heap: &Heap, at: HostAddr, pointer: HostAddr) -> bool {
    let Some(Allocation { span, .. }) = heap.allocation_at(at) else { return false };
    if !(span.start..=at).contains(&pointer) {
        return false;
    }
    let mut size = [0];
    if (pointer == span.start || at - pointer < PAGE) && span.covers(Span::at(at, 2 * WORD)) {
        backend.pages.read(at + WORD, &mut size);
    }
    let block = Span::at(pointer, size[0]);
    block.contains(at + WORD) && span.covers(block)
}

/// Reports a device address in pages that were just downloaded.
pub fn check_download(backend: Backend<'_>, heap: &Heap, spans: &[Span]) {
    if holds_device_address(backend, heap, spans) {
        backend.report(Event::DeviceAddressStored);
    }
}

pub fn holds_device_address(backend: Backend<'_>, heap: &Heap, spans: &[Span]) -> bool {
    let mut is_found = false;
    let check = |_, words: &[u64]| is_found |= has_device_address(heap, words);
    for_each_block(backend, spans, device_addresses(heap), check);
    is_found
}

pub fn has_device_address(heap: &Heap, words: &[u64]) -> bool {
    let mut candidates = device_addresses(heap).matches(words);
    candidates.any(|(_, word)| heap.is_device_address(DeviceAddr(word)))
}

/// They are only compared, so it does no harm that these are not host addresses.
fn device_addresses(heap: &Heap) -> AddressFilter {
    let bounds = heap.device_bounds().map_or(Span::EMPTY, |(first, last)| Span {
        start: HostAddr(first.0),
        end: HostAddr(last.0 + 1),
    });
    AddressFilter(bounds, Span::EMPTY)
}

/// Visits at least the blocks in which a word passes `filter`. Does nothing under `same`, where
/// pointers in memory need no care.
fn for_each_block(
    backend: Backend<'_>,
    spans: &[Span],
    filter: AddressFilter,
    mut visit: impl FnMut(HostAddr, &[u64]),
) {
    if backend.addressing == Addressing::Rewrite {
        let mut words = Vec::new();
        for block in spans.iter().flat_map(|span| backend.pages.scan(*span, BLOCK, filter)) {
            words.resize((block.len() / WORD) as usize, 0);
            backend.pages.read(block.start, &mut words);
            visit(block.start, &words);
        }
    }
}
