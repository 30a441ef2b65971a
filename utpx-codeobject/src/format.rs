//! Tells the formats apart by their first bytes.

use crate::Error;
use crate::source::Source;

pub const BUNDLE_MAGIC: &[u8; 24] = b"__CLANG_OFFLOAD_BUNDLE__";
pub const COMPRESSED_MAGIC: &[u8; 4] = b"CCOB";
const EXTERNAL_MAGIC: &[u8; 4] = b"HIPK";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Elf,
    Bundle,
    Compressed,
}

impl Format {
    /// Reads four bytes, and more only if those start a longer magic number.
    pub fn of(source: &mut impl Source) -> Result<Self, Error> {
        const WHAT: &str = "the magic number";
        match &source.array(0, WHAT)? {
            goblin::elf::header::ELFMAG => Ok(Self::Elf),
            COMPRESSED_MAGIC => Ok(Self::Compressed),
            b"__CL" if &source.array(0, WHAT)? == BUNDLE_MAGIC => Ok(Self::Bundle),
            EXTERNAL_MAGIC => {
                Err(Error::Unsupported("GPU code kept in outside archives (HIPK)".into()))
            }
            b"BC\xc0\xde" | b"\xde\xc0\x17\x0b" => Err(Error::Unsupported("LLVM bitcode".into())),
            b"\x03\x02\x23\x07" => Err(Error::Unsupported("SPIR-V".into())),
            _ => Err(Error::Unrecognized),
        }
    }
}
