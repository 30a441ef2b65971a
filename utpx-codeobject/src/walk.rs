//! One lazy pass over every code object in the input, within one budget.

use std::fmt;

use crate::limits::{MAX_UNITS, MAX_WALK_LEN, within};
use crate::{Bundle, CodeObject, Error, Target, Unit, Units, units};

/// The code objects in anything that [`units`] takes. A bad unit or entry gives a [`Skipped`], and
/// the walk continues, unless it exceeds [`MAX_WALK_LEN`] or [`MAX_UNITS`]. One unit is held in
/// memory at a time.
pub fn code_objects(input: &[u8]) -> Result<CodeObjects<'_>, Error> {
    Ok(CodeObjects { units: Some(units(input)?), open: None, spent: 0 })
}

/// See [`code_objects`].
pub struct CodeObjects<'a> {
    /// `None` once a limit has ended the walk.
    units: Option<Units<'a>>,
    open: Option<OpenUnit<'a>>,
    spent: usize,
}

struct OpenUnit<'a> {
    index: usize,
    bundle: Bundle<'a>,
    next_entry: usize,
}

/// A unit or entry that could not be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Skipped {
    pub unit: usize,
    /// The entry's target, where only one entry is affected and its bundle names it.
    pub target: Option<Target>,
    pub error: Error,
}

impl<'a> CodeObjects<'a> {
    fn open(&mut self, unit: Unit<'a>) -> Result<(), Error> {
        within(MAX_UNITS, "the number of translation units", unit.index.saturating_add(1))
            .and_then(|_| spend(&mut self.spent, unit.decompressed_len()))
            .inspect_err(|_| self.units = None)?;
        self.open = Some(OpenUnit { index: unit.index, bundle: unit.open()?, next_entry: 0 });
        Ok(())
    }

    /// Parses the next entry of the open unit.
    fn next_entry(&mut self) -> Option<Result<CodeObject, Skipped>> {
        let open = self.open.as_mut()?;
        let entry = open.bundle.entry(open.next_entry)?;
        open.next_entry = open.next_entry.saturating_add(1);
        // Entries may share their bytes, so the size of the input does not bound their sum.
        let parsed = spend(&mut self.spent, entry.bytes().map_or(0, <[u8]>::len))
            .inspect_err(|_| self.units = None)
            .and_then(|()| entry.parse());
        let skipped = |error| Skipped { unit: open.index, target: entry.target().cloned(), error };
        Some(parsed.map_err(skipped))
    }
}

impl Iterator for CodeObjects<'_> {
    type Item = Result<CodeObject, Skipped>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.units.is_some() {
            if let Some(parsed) = self.next_entry() {
                return Some(parsed);
            }
            self.open = None;
            let unit = self.units.as_mut()?.next()?;
            if let Err(error) = self.open(unit) {
                return Some(Err(Skipped { unit: unit.index, target: None, error }));
            }
        }
        None
    }
}

fn spend(spent: &mut usize, len: usize) -> Result<(), Error> {
    *spent = within(MAX_WALK_LEN, "the total size of the GPU code", spent.saturating_add(len))?;
    Ok(())
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "translation unit {}", self.unit)?;
        if let Some(target) = &self.target {
            write!(f, ", {target}")?;
        }
        write!(f, ": {}", self.error)
    }
}

impl std::error::Error for Skipped {}
