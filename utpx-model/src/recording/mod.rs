//! A trace's journal in a file.
//!
//! The file is [`MAGIC`], [`VERSION`], and a record for each entry: its length, its CRC-32, and the
//! entry in MessagePack. The three numbers are 32 bits, little-endian. A file that ends anywhere is
//! good up to its last whole record.
//!
//! Every release must read every earlier one's files. A structure is stored as an array of its
//! fields, and an enum by its variant's name. So nothing that an entry holds may be renamed, removed
//! or reordered; a variant may be added, and so may a last field with `#[serde(default)]`. Any other
//! change takes a new version, and a reader for the old one.

mod read;
mod recount;

pub use read::Recording;

pub const MAGIC: &[u8; 8] = b"UTPXREC\0";
pub const VERSION: u32 = 1;

/// No entry is nearly this long, so a greater length is damage.
const MAX_RECORD_LEN: u32 = 16 << 20;
