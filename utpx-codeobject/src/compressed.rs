//! Compressed bundles: a `CCOB` header, then a plain bundle as one zlib or zstd stream.
//!
//! | Version | After the magic number, version and method |
//! |---|---|
//! | 1 | decompressed size (4 bytes), hash (8) |
//! | 2 | total size (4), decompressed size (4), hash (8) |
//! | 3 | total size (8), decompressed size (8), hash (8) |
//!
//! The hash is not checked: a bundle that the runtime would load must be read here too.

use std::io::Read;

use ruzstd::decoding::StreamingDecoder;

use crate::Error;
use crate::format::COMPRESSED_MAGIC;
use crate::limits::{MAX_DECOMPRESSED_LEN, MAX_ZSTD_BLOCKS, within};
use crate::source::{Fields, Source};

const WHAT: &str = "the compressed bundle";
const HASH_LEN: usize = 8;

enum Method {
    Zlib,
    Zstd,
}

pub struct Header {
    method: Method,
    len: usize,
    /// With the header. Version 1 does not say.
    pub total_len: Option<usize>,
    decompressed_len: usize,
}

impl Header {
    pub fn read(source: &mut impl Source) -> Result<Self, Error> {
        let mut fields = Fields::new(source, COMPRESSED_MAGIC.len(), WHAT);
        let (version, method) = (fields.uint::<2>()?, fields.uint::<2>()?);
        let (total_len, decompressed_len) = match version {
            1 => (None, fields.uint::<4>()?),
            2 => (Some(fields.uint::<4>()?), fields.uint::<4>()?),
            3 => (Some(fields.uint::<8>()?), fields.uint::<8>()?),
            _ => return Err(Error::Unsupported(format!("compressed bundle version {version}"))),
        };
        let method = match method {
            0 => Method::Zlib,
            1 => Method::Zstd,
            _ => return Err(Error::Unsupported(format!("compression method {method}"))),
        };
        let len = fields.position().saturating_add(HASH_LEN);
        if total_len.is_some_and(|total_len| total_len < len) {
            return Err(Error::corrupt(WHAT, "it is shorter than its header"));
        }
        Ok(Self { method, len, total_len, decompressed_len })
    }

    pub fn decompressed_len(&self) -> Result<usize, Error> {
        within(MAX_DECOMPRESSED_LEN, "the decompressed size", self.decompressed_len)
    }

    /// The total length, from the stream itself where the header does not say.
    pub fn measure(&self, source: &mut impl Source) -> Result<usize, Error> {
        match (self.total_len, &self.method) {
            (Some(total_len), _) => Ok(total_len),
            (None, Method::Zstd) => zstd_frame_end(source, self.len),
            (None, Method::Zlib) => {
                Err(Error::Unsupported("measuring a version 1 zlib bundle in memory".into()))
            }
        }
    }

    /// The plain bundle inside `image`, which starts with this header. Memory grows with the
    /// output, and decoding stops soon after the stated size, so a false size wastes nothing.
    pub fn decompress(&self, mut image: &[u8]) -> Result<Vec<u8>, Error> {
        let expected = self.decompressed_len()?;
        let stream_len = self.total_len.unwrap_or(image.len()).saturating_sub(self.len);
        let stream = Source::read(&mut image, self.len, stream_len, WHAT)?;
        let plain = match self.method {
            Method::Zlib => {
                miniz_oxide::inflate::decompress_to_vec_zlib_with_limit(stream, expected)
                    .map_err(|error| Error::corrupt(WHAT, error))?
            }
            Method::Zstd => unzstd(stream, expected)?,
        };
        if plain.len() != expected {
            return Err(Error::corrupt(
                WHAT,
                format!("it does not hold the stated {expected} bytes"),
            ));
        }
        Ok(plain)
    }
}

/// Decodes at most one byte more than `expected`.
fn unzstd(stream: &[u8], expected: usize) -> Result<Vec<u8>, Error> {
    const SMALL_WINDOW: u64 = 256 << 10;
    let expected = expected as u64;
    // The decoder fills a whole window before it yields a byte, so that needs a bound too. A
    // compressor that knows the size picks no window beyond the next power of two.
    let window = expected.next_power_of_two().max(SMALL_WINDOW);
    let decoder = StreamingDecoder::new_with_max_window_size(stream, window);
    let mut decoder =
        decoder.map_err(|error| Error::corrupt(WHAT, error))?.take(expected.saturating_add(1));
    let mut plain = Vec::new();
    decoder.read_to_end(&mut plain).map_err(|error| Error::corrupt(WHAT, error))?;
    Ok(plain)
}

/// Steps over the zstd frame at `start` by its block headers (RFC 8878, section 3.1.1).
fn zstd_frame_end(source: &mut impl Source, start: usize) -> Result<usize, Error> {
    const MAGIC: usize = 0xfd2f_b528;
    const RUN_LENGTH_BLOCK: usize = 1;
    let mut fields = Fields::new(source, start, WHAT);
    if fields.uint::<4>()? != MAGIC {
        return Err(Error::corrupt(WHAT, "it holds no zstd frame"));
    }
    let descriptor = fields.uint::<1>()?;
    let single_segment = descriptor & 0x20 != 0;
    let window_len = usize::from(!single_segment);
    let dictionary_id_len = (1 << (descriptor & 3)) >> 1;
    let content_size_len = match descriptor >> 6 {
        0 => usize::from(single_segment),
        flag => 1 << flag,
    };
    let checksum_len = descriptor & 4;
    for len in [window_len, dictionary_id_len, content_size_len] {
        fields.skip(len);
    }
    for _ in 0..MAX_ZSTD_BLOCKS {
        let block = fields.uint::<3>()?;
        let (is_last, kind, size) = (block & 1 != 0, block >> 1 & 3, block >> 3);
        fields.skip(if kind == RUN_LENGTH_BLOCK { 1 } else { size });
        if is_last {
            fields.skip(checksum_len);
            return Ok(fields.position());
        }
    }
    Err(Error::TooLarge { what: "the number of zstd blocks", limit: MAX_ZSTD_BLOCKS })
}
