//! Checked access to input, whether it is a slice or is fetched piece by piece.

use crate::Error;

/// Bytes that can be read by offset. `what` names them in the error if they are missing.
pub trait Source {
    type Bytes: AsRef<[u8]>;

    /// Exactly `len` bytes.
    fn read(&mut self, at: usize, len: usize, what: &'static str) -> Result<Self::Bytes, Error>;

    fn array<const N: usize>(&mut self, at: usize, what: &'static str) -> Result<[u8; N], Error> {
        self.read(at, N, what)?.as_ref().try_into().map_err(|_| Error::Truncated(what))
    }
}

impl<'a> Source for &'a [u8] {
    type Bytes = &'a [u8];

    fn read(&mut self, at: usize, len: usize, what: &'static str) -> Result<&'a [u8], Error> {
        self.get(at..).and_then(|rest| rest.get(..len)).ok_or(Error::Truncated(what))
    }
}

/// A caller's `read(offset, len)`, which is never asked for a byte at or past `limit`.
pub struct Reader<F> {
    pub read: F,
    pub limit: usize,
}

impl<B: AsRef<[u8]>, F: FnMut(usize, usize) -> Option<B>> Source for Reader<F> {
    type Bytes = B;

    fn read(&mut self, at: usize, len: usize, what: &'static str) -> Result<B, Error> {
        crate::limits::within(self.limit, what, at.saturating_add(len))?;
        let bytes = (self.read)(at, len).filter(|bytes| bytes.as_ref().len() == len);
        bytes.ok_or(Error::Truncated(what))
    }
}

/// Reads the consecutive fields of one little-endian structure.
pub struct Fields<'s, S> {
    source: &'s mut S,
    position: usize,
    what: &'static str,
}

impl<'s, S: Source> Fields<'s, S> {
    pub fn new(source: &'s mut S, position: usize, what: &'static str) -> Self {
        Self { source, position, what }
    }

    pub fn position(&self) -> usize {
        self.position
    }

    pub fn skip(&mut self, len: usize) {
        self.position = self.position.saturating_add(len);
    }

    pub fn bytes(&mut self, len: usize) -> Result<S::Bytes, Error> {
        let bytes = self.source.read(self.position, len, self.what)?;
        self.skip(len);
        Ok(bytes)
    }

    /// An unsigned integer of `N` bytes.
    pub fn uint<const N: usize>(&mut self) -> Result<usize, Error> {
        let bytes: [u8; N] = self.source.array(self.position, self.what)?;
        self.skip(N);
        Ok(to_usize(bytes.iter().rfold(0, |high, &low| high << 8 | u64::from(low))))
    }
}

/// Saturates, as all arithmetic on sizes does here: no input is that long, so a read then fails.
pub fn to_usize(value: u64) -> usize {
    usize::try_from(value).unwrap_or(usize::MAX)
}
