//! The length of an image that is known only by its address.

use crate::format::Format;
use crate::limits::{MAX_IMAGE_LEN, within};
use crate::source::Reader;
use crate::table::Table;
use crate::{Error, compressed, elf};

/// Measures a code object, a bundle or a compressed bundle, as `hipModuleLoadData` takes them.
/// `read(offset, len)` returns those bytes of the image, or `None` if it cannot.
///
/// Only headers are read, and only bytes that the earlier ones say exist, so a valid image is
/// never overrun. A corrupt one can point anywhere within [`MAX_IMAGE_LEN`], and so can the result.
pub fn image_len<B: AsRef<[u8]>>(
    read: impl FnMut(usize, usize) -> Option<B>,
) -> Result<usize, Error> {
    let source = &mut Reader { read, limit: MAX_IMAGE_LEN };
    let len = match Format::of(source)? {
        Format::Elf => {
            let header = elf::gpu_header(source)?;
            elf::len(source, &header)?
        }
        Format::Bundle => Table::read(source)?.bundle_len(),
        Format::Compressed => compressed::Header::read(source)?.measure(source)?,
    };
    within(MAX_IMAGE_LEN, "the length of the image", len)
}
