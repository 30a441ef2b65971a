//! Splits input into translation units, from their headers alone.
//!
//! The linker puts the units' bundles one after another, each on a page boundary, with zeros
//! between. A unit whose length is unknown extends up to the next bundle on such a boundary, so
//! corruption in one hides no other; opening it reports the corruption.

use goblin::elf::header::EM_AMDGPU;

use crate::format::Format;
use crate::source::Source;
use crate::table::Table;
use crate::{Bundle, Error, compressed, elf, host};

const ALIGNMENT: usize = 4096;

/// The GPU code of one translation unit, for all its targets.
#[derive(Clone, Copy)]
pub struct Unit<'a> {
    /// Counted from 0, in link order.
    pub index: usize,
    /// From the start of the input.
    pub offset: usize,
    pub bytes: &'a [u8],
}

impl<'a> Unit<'a> {
    pub fn is_compressed(&self) -> bool {
        Format::of(&mut { self.bytes }) == Ok(Format::Compressed)
    }

    /// Reads the list of entries, after decompressing the unit if need be.
    pub fn open(&self) -> Result<Bundle<'a>, Error> {
        Bundle::open(self.index, self.bytes)
    }

    /// How many bytes [`Self::open`] may decompress.
    pub(crate) fn decompressed_len(&self) -> usize {
        let stated = || compressed::Header::read(&mut { self.bytes })?.decompressed_len();
        if self.is_compressed() { stated().unwrap_or(0) } else { 0 }
    }
}

/// The units in a host ELF, the contents of its `.hip_fatbin`, a bundle or a bare code object.
pub fn units(mut input: &[u8]) -> Result<Units<'_>, Error> {
    if Format::of(&mut input)? != Format::Elf || elf::header(&mut input)?.e_machine == EM_AMDGPU {
        return Ok(Units { rest: input, origin: 0, consumed: 0, index: 0 });
    }
    let section = host::find_fatbin(&mut input)?;
    let rest = input.read(section.offset, section.len, "the .hip_fatbin section")?;
    Ok(Units { rest, origin: section.offset, consumed: 0, index: 0 })
}

/// See [`units`].
#[derive(Clone)]
pub struct Units<'a> {
    rest: &'a [u8],
    /// Where in the input the first unit is. Alignment is counted from there.
    origin: usize,
    consumed: usize,
    index: usize,
}

impl<'a> Iterator for Units<'a> {
    type Item = Unit<'a>;

    fn next(&mut self) -> Option<Unit<'a>> {
        let padding = self.rest.iter().position(|&byte| byte != 0)?;
        self.consume(padding)?;
        let (index, offset) = (self.index, self.origin.saturating_add(self.consumed));
        let bytes = self.consume(self.unit_len())?;
        self.index = index.saturating_add(1);
        Some(Unit { index, offset, bytes })
    }
}

impl<'a> Units<'a> {
    fn consume(&mut self, len: usize) -> Option<&'a [u8]> {
        self.consumed = self.consumed.saturating_add(len);
        self.rest.split_off(..len)
    }

    /// The length of the unit that starts `rest`: at least 1, and no more than there is.
    fn unit_len(&self) -> usize {
        let mut rest = self.rest;
        let available = rest.len();
        let stated = match Format::of(&mut rest) {
            Ok(Format::Elf) if self.index == 0 => Some(available),
            Ok(Format::Bundle) => match Table::read(&mut rest) {
                Ok(table) if table.bundle_len() > available => {
                    return self.next_bundle(table.bundle_len_within(available));
                }
                table => table.ok().map(|table| table.bundle_len()),
            },
            Ok(Format::Compressed) => {
                compressed::Header::read(&mut rest).ok().and_then(|header| header.total_len)
            }
            Ok(Format::Elf) | Err(_) => None,
        };
        stated.filter(|&len| len <= available).unwrap_or_else(|| self.next_bundle(1))
    }

    /// The first aligned bundle in `rest` at or after `from`, or else the end.
    fn next_bundle(&self, from: usize) -> usize {
        let aligned = self.consumed.saturating_add(from).next_multiple_of(ALIGNMENT);
        let is_bundle =
            |mut bytes| matches!(Format::of(&mut bytes), Ok(Format::Bundle | Format::Compressed));
        (aligned.saturating_sub(self.consumed)..self.rest.len())
            .step_by(ALIGNMENT)
            .find(|&offset| self.rest.get(offset..).is_some_and(is_bundle))
            .unwrap_or(self.rest.len())
    }
}
