//! Limits on the time and memory that input can use. Exceeding one gives [`Error::TooLarge`].
//!
//! Within them, time and memory are linear in the size of the input after decompression.

use crate::Error;

/// The longest image that [`image_len`](crate::image_len) measures or reads into.
pub const MAX_IMAGE_LEN: usize = 4 << 30;
/// The most bytes in one bundle after decompression.
pub const MAX_DECOMPRESSED_LEN: usize = 1 << 30;
/// The most bytes of ELF notes, which hold the kernel metadata, in one code object.
pub const MAX_METADATA_LEN: usize = 128 << 20;
/// The most bytes that one [`code_objects`](crate::code_objects) walk decompresses and parses.
pub const MAX_WALK_LEN: usize = 8 << 30;
/// The most translation units in one [`code_objects`](crate::code_objects) walk.
pub const MAX_UNITS: usize = 1 << 16;
/// The most entries in one bundle.
pub const MAX_ENTRIES: usize = 256;
/// The longest id of a bundle entry.
pub const MAX_ENTRY_ID_LEN: usize = 256;
/// The most sections in one ELF file.
pub const MAX_SECTIONS: usize = 1 << 20;
/// The most blocks in a zstd frame that has to be measured block by block.
pub const MAX_ZSTD_BLOCKS: usize = 1 << 20;
/// The most bytes of arguments to one kernel. A caller may allocate that much.
pub const MAX_KERNARG_SIZE: usize = 1 << 20;

/// `value`, unless it is over `limit`.
pub(crate) fn within(limit: usize, what: &'static str, value: usize) -> Result<usize, Error> {
    if value <= limit { Ok(value) } else { Err(Error::TooLarge { what, limit }) }
}
