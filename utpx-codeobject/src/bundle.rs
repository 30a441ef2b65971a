//! An opened translation unit: its entries, listed but not yet parsed.

use std::borrow::Cow;

use crate::format::Format;
use crate::source::Source;
use crate::table::Table;
use crate::{CodeObject, Error, Target, compressed};

/// The GPU entries of one [`Unit`](crate::Unit). A bare code object counts as a bundle of one.
pub struct Bundle<'a> {
    unit: usize,
    bytes: Cow<'a, [u8]>,
    places: Vec<Place>,
}

struct Place {
    target: Option<Target>,
    offset: usize,
    len: usize,
}

impl<'a> Bundle<'a> {
    pub(crate) fn open(unit: usize, mut image: &'a [u8]) -> Result<Self, Error> {
        let bytes = match Format::of(&mut image)? {
            Format::Elf => {
                let places = vec![Place { target: None, offset: 0, len: image.len() }];
                return Ok(Self { unit, bytes: image.into(), places });
            }
            Format::Bundle => Cow::Borrowed(image),
            Format::Compressed => compressed::Header::read(&mut image)?.decompress(image)?.into(),
        };
        let mut plain: &[u8] = &bytes;
        if Format::of(&mut plain) != Ok(Format::Bundle) {
            return Err(Error::corrupt("the compressed bundle", "it holds no plain bundle"));
        }
        let places = Table::read(&mut plain)?
            .rows
            .into_iter()
            .filter(|row| !row.id.starts_with("host-"))
            .map(|row| Place {
                target: Target::from_entry_id(&row.id),
                offset: row.offset,
                len: row.len,
            })
            .collect();
        Ok(Self { unit, bytes, places })
    }

    pub(crate) fn entry(&self, index: usize) -> Option<Entry<'_>> {
        Some(Entry { unit: self.unit, bundle: &self.bytes, place: self.places.get(index)? })
    }
}

/// The code of one translation unit for one target.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    unit: usize,
    bundle: &'a [u8],
    place: &'a Place,
}

impl<'a> Entry<'a> {
    /// The target that the bundle names. A bare code object has none until it is parsed.
    pub fn target(&self) -> Option<&'a Target> {
        self.place.target.as_ref()
    }

    pub fn bytes(&self) -> Result<&'a [u8], Error> {
        { self.bundle }.read(self.place.offset, self.place.len, "the bundle entry")
    }

    pub fn parse(&self) -> Result<CodeObject, Error> {
        CodeObject::parse(self.bytes()?, self.unit, self.target())
    }
}
