//! The file format of a recording. It holds a trace's entries, so a replay gives the same report.
//!
//! A file is `MAGIC`, `VERSION`, and a record for each entry: its length, its CRC-32, and the entry
//! in MessagePack. The three numbers are 32 bits, little-endian. A file that is truncated anywhere
//! can be read up to its last whole record. [`crate::recorded`] says how the entries may change.
//!
//! The caller owns the file: this module fills a buffer, and reads from whatever it is given.

mod counters;
mod read;

pub use read::{OpenError, Recording};

use crate::recorded::Entry;

const MAGIC: &[u8; 8] = b"UTPXREC\0";
const VERSION: u32 = 1;

/// A record's length and checksum.
const RECORD_HEADER_LEN: u32 = 8;
/// No entry is nearly this long, so a greater length means corruption.
const MAX_RECORD_LEN: u32 = 16 << 20;

/// The bytes that come before the first record.
pub fn file_header() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes()].concat()
}

pub fn append_record(buffer: &mut Vec<u8>, entry: &Entry) {
    let start = buffer.len();
    buffer.extend([0; RECORD_HEADER_LEN as usize]);
    rmp_serde::encode::write(buffer, entry).expect("an entry can be serialised");
    let (header, payload) = buffer[start..].split_at_mut(RECORD_HEADER_LEN as usize);
    let numbers = [payload.len() as u32, crc32fast::hash(payload)];
    header.copy_from_slice(numbers.map(u32::to_le_bytes).as_flattened());
}

#[cfg(test)]
mod tests;
