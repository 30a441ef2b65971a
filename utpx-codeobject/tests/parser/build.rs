//! Builds images byte by byte, for what no compiler here emits.

use std::ops::Range;

use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use serde_json::{Value, json};

pub const ELF_ABI_VERSION: usize = 8;
pub const ELF_FLAGS: Range<usize> = 48..52;
/// In a [`bundle`], the size field of the first GPU entry.
pub const FIRST_ENTRY_LEN: Range<usize> = 64 + HOST_ID.len()..72 + HOST_ID.len();

const HOST_ID: &str = "host-x86_64-unknown-linux-gnu-";

/// Little-endian integers, each given as its value and its width.
fn fields(fields: &[(usize, usize)]) -> Vec<u8> {
    fields.iter().flat_map(|&(value, width)| value.to_le_bytes().into_iter().take(width)).collect()
}

fn padded(mut bytes: Vec<u8>, alignment: usize) -> Vec<u8> {
    bytes.resize(bytes.len().next_multiple_of(alignment), 0);
    bytes
}

pub fn argument(offset: usize, size: usize, kind: &str) -> Value {
    json!({ ".offset": offset, ".size": size, ".value_kind": kind })
}

pub fn kernel(name: &str, size: usize, arguments: &[Value]) -> Value {
    let symbol = format!("{name}.kd");
    json!({ ".name": name, ".symbol": symbol, ".kernarg_segment_size": size, ".args": arguments })
}

pub fn metadata(kernels: &[Value]) -> Vec<u8> {
    rmp_serde::to_vec(&json!({ "amdhsa.kernels": kernels, "amdhsa.version": [1, 2] })).unwrap()
}

/// A version 5 code object for gfx90a, with a metadata note for each document.
pub fn code_object(documents: &[Vec<u8>]) -> Vec<u8> {
    let note = |body: &Vec<u8>| {
        let header = fields(&[(7, 4), (body.len(), 4), (32, 4)]);
        padded([&header[..], b"AMDGPU\0\0", body].concat(), 4)
    };
    let notes: Vec<_> = documents.iter().flat_map(note).collect();
    [
        b"\x7fELF\x02\x01\x01\x40\x03\0\0\0\0\0\0\0".to_vec(),
        // Type, machine, version, entry, program table, section table, flags.
        fields(&[(3, 2), (224, 2), (1, 4), (0, 8), (64, 8), (0, 8), (0x53f, 4)]),
        // The header's size, each table's row size and row count, and the index of the names.
        fields(&[(64, 2), (56, 2), (1, 2), (64, 2), (0, 2), (0, 2)]),
        // The note segment.
        fields(&[(4, 4), (4, 4), (120, 8), (0, 8), (0, 8), (notes.len(), 8), (0, 8), (4, 8)]),
        notes,
    ]
    .concat()
}

pub fn simple_object() -> Vec<u8> {
    let arguments = [argument(0, 8, "global_buffer"), argument(8, 4, "by_value")];
    code_object(&[metadata(&[kernel("scale", 12, &arguments)])])
}

/// A plain bundle of an empty host entry and the given targets with their contents.
pub fn bundle(entries: &[(&str, &[u8])]) -> Vec<u8> {
    let gpu = entries.iter().map(|&(id, bytes)| (format!("hip-amdgcn-amd-amdhsa--{id}"), bytes));
    let entries: Vec<_> = [(HOST_ID.to_owned(), &[][..])].into_iter().chain(gpu).collect();
    let mut offset = 32 + entries.iter().map(|(id, _)| 24 + id.len()).sum::<usize>();
    let mut image = b"__CLANG_OFFLOAD_BUNDLE__".to_vec();
    image.extend(fields(&[(entries.len(), 8)]));
    for (id, bytes) in &entries {
        image.extend(fields(&[(offset, 8), (bytes.len(), 8), (id.len(), 8)]));
        image.extend(id.bytes());
        offset += bytes.len();
    }
    image.extend(entries.iter().flat_map(|(_, bytes)| *bytes));
    image
}

pub fn simple_bundle() -> Vec<u8> {
    bundle(&[("gfx906", &simple_object()), ("gfx1100", &simple_object())])
}

#[derive(Clone, Copy, Debug)]
pub enum Method {
    Zlib = 0,
    Zstd = 1,
}

pub fn compressed(version: usize, method: Method, plain: &[u8]) -> Vec<u8> {
    let stream = match method {
        Method::Zlib => miniz_oxide::deflate::compress_to_vec_zlib(plain, 6),
        Method::Zstd => compress_to_vec(plain, CompressionLevel::Fastest),
    };
    ccob(version, method, plain.len(), &stream)
}

/// A compressed bundle which states that `stream` holds `plain_len` bytes.
pub fn ccob(version: usize, method: Method, plain_len: usize, stream: &[u8]) -> Vec<u8> {
    let sizes = match version {
        1 => fields(&[(plain_len, 4)]),
        2 => fields(&[(24 + stream.len(), 4), (plain_len, 4)]),
        _ => fields(&[(32 + stream.len(), 8), (plain_len, 8)]),
    };
    let kind = fields(&[(version, 2), (method as usize, 2)]);
    [b"CCOB", &kind[..], &sizes, &[0; 8], stream].concat()
}

/// A zstd frame that expands to `blocks` times 128 KiB of zeros, from four bytes a block.
pub fn zstd_zeros(window_log: usize, blocks: usize) -> Vec<u8> {
    let header = fields(&[(0xfd2f_b528, 4), (0, 1), ((window_log - 10) << 3, 1)]);
    let block = |n| fields(&[(128 << 10 << 3 | 1 << 1 | usize::from(n == blocks), 3), (0, 1)]);
    header.into_iter().chain((1..=blocks).flat_map(block)).collect()
}

/// Units as the linker lays them out.
pub fn section(units: &[Vec<u8>]) -> Vec<u8> {
    units.iter().flat_map(|unit| padded(unit.clone(), 4096)).collect()
}

#[derive(Clone, Copy)]
pub enum Host {
    Ordinary,
    /// The section count and the index of the names are in the first row, as in a huge file.
    ExtendedNumbering,
    /// `.hip_fatbin` is `SHT_NOBITS`.
    Emptied,
}

/// An x86-64 ELF file with `fatbin` as its `.hip_fatbin`, which is not aligned in the file.
pub fn host(kind: Host, fatbin: &[u8]) -> Vec<u8> {
    let names = b"\0.hip_fatbin\0.shstrtab\0";
    let row = |name, kind, offset, len, link| {
        let start = [(name, 4), (kind, 4), (0, 8), (0, 8), (offset, 8), (len, 8), (link, 4)];
        padded(fields(&start), 64)
    };
    let (count, names_index, first_row) = match kind {
        Host::ExtendedNumbering => (0, 0xffff, row(0, 0, 0, 3, 2)),
        _ => (3, 2, row(0, 0, 0, 0, 0)),
    };
    let fatbin_kind = if matches!(kind, Host::Emptied) { 8 } else { 1 };
    [
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec(),
        fields(&[(3, 2), (62, 2), (1, 4), (0, 8), (0, 8), (64, 8), (0, 4)]),
        fields(&[(64, 2), (56, 2), (0, 2), (64, 2), (count, 2), (names_index, 2)]),
        first_row,
        row(1, fatbin_kind, 256 + names.len(), fatbin.len(), 0),
        row(13, 3, 256, names.len(), 0),
        names.to_vec(),
        fatbin.to_vec(),
    ]
    .concat()
}
