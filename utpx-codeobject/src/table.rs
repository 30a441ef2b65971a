//! The table at the start of a plain offload bundle: a count, then each entry's range and id.

use crate::Error;
use crate::format::BUNDLE_MAGIC;
use crate::limits::{MAX_ENTRIES, MAX_ENTRY_ID_LEN, within};
use crate::source::{Fields, Source};

pub struct Table {
    pub rows: Vec<Row>,
    len: usize,
}

pub struct Row {
    /// Such as `hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-`.
    pub id: String,
    /// From the start of the bundle.
    pub offset: usize,
    pub len: usize,
}

impl Table {
    pub fn read(source: &mut impl Source) -> Result<Self, Error> {
        let mut fields = Fields::new(source, BUNDLE_MAGIC.len(), "the bundle's table");
        let count = within(MAX_ENTRIES, "the number of bundle entries", fields.uint::<8>()?)?;
        let mut row = || {
            let (offset, len) = (fields.uint::<8>()?, fields.uint::<8>()?);
            let id_len =
                within(MAX_ENTRY_ID_LEN, "the length of an entry id", fields.uint::<8>()?)?;
            let id = String::from_utf8_lossy(fields.bytes(id_len)?.as_ref()).into_owned();
            Ok(Row { id, offset, len })
        };
        let rows = (0..count).map(|_| row()).collect::<Result<_, Error>>()?;
        Ok(Self { rows, len: fields.position() })
    }

    /// The length of the whole bundle.
    pub fn bundle_len(&self) -> usize {
        self.bundle_len_within(usize::MAX)
    }

    /// The length of the bundle without the entries that end after `available` bytes.
    pub fn bundle_len_within(&self, available: usize) -> usize {
        let stored = self.rows.iter().filter(|row| row.len > 0);
        let ends = stored.map(|row| row.offset.saturating_add(row.len));
        ends.filter(|&end| end <= available).fold(self.len, usize::max)
    }
}
